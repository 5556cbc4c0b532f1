"""A torch optimiser whose update runs in Julia."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.optim.optimizer import ParamsT

from pybridge._calls import JuliaValue
from pybridge._hosts.signals import Postponed
from pybridge._kernels import shards
from pybridge._optimizer import checkpoints, from_torch, loading, numpy_options
from pybridge._optimizer.in_backward import Hooks
from pybridge._optimizer.modes import MODE, Switch
from pybridge._optimizer.offload import Offload
from pybridge._optimizer.options import Options, check_keywords, required_of
from pybridge._optimizer.spent import Spent
from pybridge._optimizer.states import Bits
from pybridge._optimizer.stepper import PATIENCE, Step, Stepper


class JuliaOptimizer(torch.optim.Optimizer):
    """A ``torch.optim.Optimizer`` whose update rule is written in Julia.

    Args:
        params: Parameters or parameter groups, as for any torch optimiser.
        rule: An Optimisers.jl rule, or a function that updates one parameter in place:
            ``rule(x, dx; options...)`` or ``rule(x, dx, state; options...)``. `state` is a
            ``Dict{String,Any}`` of arrays, numbers, and tuples and vectors of those, that lasts
            from step to step.
        on_device: Whether the rule gets ``TorchArray``s, so that it runs as torch's kernels and
            its state lives where the parameters are. DTensors are always updated that way.
        in_backward: Whether each parameter is updated, and its gradient dropped, as soon as
            backward has that gradient. Then every backward pass is a step, and a loop that clips,
            scales or accumulates gradients raises RuntimeError in its first one.
        master_bits: 24 or 32. Each half-precision weight gets 8 or 16 more bits in the state, so
            that small steps add up. The model's weight stays the high part.
        state_bits: 8 or 16. State arrays of their parameter's size are stored in that many bits,
            with a scale for each 64 elements. The rule sees Float32.
        together: Whether the rule is ``rule(xs, dxs, states, shared; options...)``, called once
            for each group. `shared` is one state for the whole optimiser.
        switch: A function ``f(x, state; training, options...)``, which `train` and `eval` call for
            each parameter on a change of mode.
        **options: Defaults for the groups. A function gets those that it declares as keywords.
            An Optimisers.jl rule has its own fields as options, with torch's names for ``eta``
            (``lr``), ``beta`` (``betas``), ``epsilon`` (``eps``) and ``lambda``
            (``weight_decay``). They keep Optimisers.jl's meaning, and a warning says where that
            is not torch's. ``maximize`` works with every rule, ``foreach`` and ``fused`` change
            nothing, and ``capturable`` and ``differentiable`` are refused. A NumPy scalar keeps
            its type, also through a checkpoint.

    The state lives in torch tensors. Without `on_device`, parameters that Julia cannot reach are
    copied to the host and back at each step, and their state stays on the host. A rule gets
    float16 and bfloat16 parameters as Float32, so state that it makes like them is in float32.

    Ctrl-C waits for the end of a step. Any other error has a note that says which parameters took
    the step.
    """

    __module__ = "pybridge"

    def __init__(
        self,
        params: ParamsT,
        rule: Any,
        *,
        on_device: bool = False,
        in_backward: bool = False,
        master_bits: int | None = None,
        state_bits: int | None = None,
        together: bool = False,
        switch: Any = None,
        **options: Any,
    ) -> None:
        _check_julia("rule", rule)
        if switch is not None:
            _check_julia("switch", switch)
        if not all(isinstance(flag, bool) for flag in (on_device, in_backward, together)):
            raise TypeError("on_device, in_backward and together are each True or False.")
        if together and in_backward:
            raise ValueError(
                "a rule that takes its parameters together needs all their gradients, and "
                "in_backward drops each as it arrives. Leave out in_backward."
            )
        (bits := Bits(master_bits, state_bits)).check()
        self._take_rules(rule, switch, together, bits, required_of(options))
        self._on_device, self._is_from_torch = on_device, False
        self._hooks: Hooks | None = None
        check_keywords(options, self._options.own)
        self._options.remark_on(options)
        super().__init__(params, self._own_options() | options)
        if in_backward:
            self._hook_parameters()

    def _take_rules(
        self, rule: Any, switch: Any, together: bool, bits: Bits, required: tuple[str, ...] = ()
    ) -> None:
        self._switch = None if switch is None else Switch(Stepper(self, switch, (), "switch", bits))
        if self._switch:
            required = tuple(x for x in required if not self._switch.stepper.options.names(x))
        self._stepper = Stepper(self, rule, required, "together" if together else "each", bits)

    def _own_options(self) -> dict[str, Any]:
        return self._options.own | ({MODE: True} if self._switch else {})

    @property
    def _options(self) -> Options:
        return self._stepper.options

    def _hook_parameters(self) -> None:
        self._hooks = Hooks(self._stepper)
        for number, group in enumerate(self.param_groups):
            self._hooks.add(number, group["params"])

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Add a group of parameters, as in torch. Its options are checked against the rule."""
        if isinstance(param_group, dict):  # or torch refuses it
            self._options.check(self.defaults | param_group)
            given = list(param_group)  # before torch adds the defaults
        super().add_param_group(param_group)
        self.param_groups[-1] = self._options.with_hint(param_group)
        self._on_device |= any(map(shards.is_dtensor, param_group["params"]))
        if self._hooks:
            self._hooks.add(len(self.param_groups) - 1, param_group["params"])
        self._options.remark_on({name: param_group[name] for name in given})

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update every parameter that has a gradient, after calling `closure` if it is given."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        self._step_in_julia()
        return loss

    def train(self) -> None:
        """Have `switch` give the model the weights to train. With no `switch`, do nothing."""
        if self._switch:
            self._switch.set_mode(True)

    def eval(self) -> None:
        """Have `switch` give the model the weights to evaluate and save. `train` undoes it."""
        if self._switch:
            self._switch.set_mode(False)

    def _check_ready(self, signals: Postponed) -> None:
        if self._switch:
            self._switch.check_training()
        if self._is_from_torch:
            from_torch.check_read(self._stepper, signals)
            self._is_from_torch = False

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _step_in_julia(self) -> None:
        signals = Postponed(PATIENCE)
        step = Step(self._stepper, signals, in_backward=False)
        if self._hooks:
            self._hooks.check_step(step)
        members = {
            number: [p for p in group["params"] if p.grad is not None]
            for number, group in enumerate(self.param_groups)
        }
        if any(type(p.grad) is Spent for some in members.values() for p in some):
            raise RuntimeError(
                "another optimiser, with in_backward=True, has already used these gradients. "
                "Delete it, and run backward again."
            )
        with signals:
            self._check_ready(signals)
            with step, Offload() as offload:
                offload.start(step, members)
                offload.update(step, members)
            for some in members.values() if self._hooks else ():
                for parameter in some:
                    parameter.grad = None  # or the next backward pass would use it again

    def _parameters(self) -> list[torch.Tensor]:
        return [parameter for group in self.param_groups for parameter in group["params"]]

    def state_dict(self) -> dict[str, Any]:
        """Return torch's usual entries, with ``format_version`` and others that name the rule.

        It holds only tensors and plain values, so it loads with ``weights_only=True``.
        """
        ours = {
            "format_version": checkpoints.format_of(self.state.values(), bool(self._switch)),
            "rule": self._stepper.name,
            "identity": self._stepper.identity,
            "dtypes": [checkpoints.dtypes_of(self.state.get(p, {})) for p in self._parameters()],
            "shapes": [list(parameter.shape) for parameter in self._parameters()],
        } | ({"from_torch": True} if self._is_from_torch else {})

        def complete(_: Any, saved: dict[str, Any]) -> dict[str, Any]:
            ours.update(numpy_options.stored(saved))
            return dict(ours)

        # As the first of the hooks, so that the user's see all of it.
        with self.register_state_dict_post_hook(complete, prepend=True):
            result: dict[str, Any] = checkpoints.with_origin(super().state_dict(), ours)
        return result

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Continue from a `state_dict` of the same rule, or of torch's SGD, Adam or AdamW.

        If the checkpoint is refused, the optimiser is left as it was.
        """
        if not isinstance(state_dict, Mapping):
            checkpoints.check_origin(state_dict, self._stepper.name, self._stepper.identity)
        loaded: dict[Any, Any] = {}

        # torch would cast the state to the parameter's dtype and share the caller's tensors. So it
        # is taken out after the user's last pre-hook, and put in before the first post-hook.
        def take_out(_: Any, saved: Any) -> dict[str, Any]:
            saved = checkpoints.with_origin(saved, state_dict)
            groups, state = loading.checked(self, saved)
            loaded.update(state)
            is_function = self._stepper.name == "function"
            self._is_from_torch = is_function and (
                from_torch.is_torchs(saved) or "from_torch" in saved
            )
            # An option that the checkpoint lacks had the rule's own value.
            return {"state": {}, "param_groups": [self._own_options() | g for g in groups]}

        def put_in(_: Any) -> None:
            self.state.update(loaded)
            self._options.start_anew()
            if self._hooks:
                self._hooks.reset()
            if self._switch:
                self._switch.forget_failure()

        before = self.state, self.param_groups, self._is_from_torch
        try:
            with (
                self.register_load_state_dict_pre_hook(take_out),
                self.register_load_state_dict_post_hook(put_in, prepend=True),
            ):
                super().load_state_dict(dict(state_dict))
        except BaseException:
            self.state, self.param_groups, self._is_from_torch = before
            raise

    def __getstate__(self) -> dict[str, Any]:
        """As with torch's optimisers, a copy has none of the hooks that were registered."""
        return super().__getstate__() | {
            "rule": self._stepper.rule,
            "on_device": self._on_device,
            "in_backward": self._hooks is not None,
            "bits": tuple(self._stepper.bits),
            "together": self._stepper.role == "together",
            "switch": self._switch and self._switch.stepper.rule,
            "from_torch": self._is_from_torch,
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        state, is_copy = dict(state), "rule" in state  # or it is torch's load_state_dict that calls
        if is_copy:
            rules = state.pop("rule"), state.pop("switch", None)
            self._take_rules(*rules, state.pop("together", False), Bits(*state.pop("bits", ())))
            self._on_device, self._hooks = state.pop("on_device"), None
            self._is_from_torch = state.pop("from_torch", False)
        in_backward = state.pop("in_backward", False)
        super().__setstate__(state)
        self.param_groups[:] = map(self._options.with_hint, self.param_groups)
        if in_backward:
            self._hook_parameters()


def _check_julia(name: str, value: Any) -> None:
    if isinstance(value, torch.Tensor) or not (callable(value) or isinstance(value, JuliaValue)):
        raise TypeError(
            f"the {name} must be a Julia value, not a {type(value).__name__}. Make one with "
            'pybridge.seval, as in seval("using Optimisers; Adam()").'
        )
