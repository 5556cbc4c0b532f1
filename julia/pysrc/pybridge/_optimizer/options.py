"""A group's options: which of them the rule gets, and what is refused or remarked on."""

import itertools
import math
import numbers
import sys
import traceback
import warnings
from collections.abc import Mapping
from typing import Any

import numpy
import torch

# The options, those that the rule must take, and whether it gets the negated gradient.
ForRule = tuple[dict[str, Any], tuple[str, ...], bool]

# With the words of torch's own errors.
_NOT_NEGATIVE = {
    "lr": "learning rate",
    "eps": "epsilon value",
    "weight_decay": "weight_decay value",
    "momentum": "momentum value",
}
_NUMERIC = {*_NOT_NEGATIVE, "betas"}

# The options of torch's optimisers, which a rule may not ignore. A switch does nothing while it is
# off. Any other key of a group may be the user's own, as it may in torch.
_SWITCHES = frozenset(
    """weight_decay momentum dampening nesterov amsgrad centered decoupled_weight_decay lr_decay
    initial_accumulator_value line_search_fn adjust_lr_fn""".split()  # noqa: SIM905
)
_OF_TORCH = _SWITCHES.union(
    """lr betas eps momentum_decay beta2_decay etas step_sizes lambd ns_steps ns_coefficients
    max_iter max_eval history_size tolerance_grad tolerance_change""".split()  # noqa: SIM905
)
# These are torch's too, but wrappers such as SAM and Lookahead keep their own under the same names.
_AMBIGUOUS = ("alpha", "rho", "d", "t0")

_IMPOSSIBLE = {
    "capturable": "a step calls Julia, which a replayed graph would not do",
    "differentiable": "autograd cannot see the rule's arithmetic",
}
# The optimiser's business and not the rule's. The last two only choose among torch's kernels.
_FLAGS = {"maximize", *_IMPOSSIBLE, "foreach", "fused"}


def required_of(keywords: Mapping[str, Any]) -> tuple[str, ...]:
    """Those of the constructor's keywords that the rule must take."""
    return tuple(k for k, value in keywords.items() if k not in _FLAGS and not _is_off(k, value))


def _is_off(name: str, value: Any) -> bool:
    return name in _SWITCHES and isinstance(value, numbers.Real | numpy.bool_ | None) and not value


def check_keywords(keywords: Mapping[str, Any], own: Mapping[str, Any]) -> None:
    """The ranges that torch checks. As there, a group or a scheduler is free to leave them."""
    given = {name: _as_numbers(value) for name, value in keywords.items()}
    for name, words in _NOT_NEGATIVE.items():
        if isinstance(value := given.get(name), numbers.Real) and not float(value) >= 0:
            raise ValueError(f"Invalid {words}: {value}. Give `{name}` a value of 0 or more.")
    for index, beta in enumerate(_items(given.get("betas"))):
        if isinstance(beta, numbers.Real) and not 0 <= float(beta) < 1:
            raise ValueError(
                f"Invalid beta parameter at index {index}: {beta}. "
                "Give `betas` values of 0 or more, and below 1."
            )
    rho = given.get("rho")
    if "rho" in own and isinstance(rho, numbers.Real) and not 0 <= float(rho) <= 1:
        raise ValueError(f"Invalid rho value: {rho}. Give `rho` a value from 0 to 1.")


def _items(value: Any) -> Any:
    if isinstance(value, tuple | list):
        return value
    return value.tolist() if getattr(value, "ndim", 0) else (value,)


def _as_numbers(value: Any, read: dict[int, Any] | None = None) -> Any:
    """torch allows a tensor of one element, of any rank, where it takes a number.

    `read` has the numbers of those that have been read, by their id. Groups often share one.
    """
    read = {} if read is None else read
    if isinstance(value, torch.Tensor) and value.numel() == 1:
        if id(value) not in read:
            read[id(value)] = value, value.item()
        return read[id(value)][1]
    if type(value) in (tuple, list):
        return type(value)(_as_numbers(item, read) for item in value)
    return value


class _GroupWithNoRate(dict[str, Any]):
    """Tells a scheduler's user what to do, where a dict would raise a bare KeyError.

    torch keeps the very dict that it was given, so later changes to that one are taken in too.
    """

    def __init__(self, given: dict[str, Any], hint: str) -> None:
        super().__init__(given)
        self._given, self._seen, self._hint = given, dict(given), hint

    def __missing__(self, key: str) -> Any:
        raise KeyError(self._hint if key == "lr" else key)

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)  # so that stored files name nothing private

    def take_in_changes(self) -> None:
        for key, value in self._given.items():
            if key not in self._seen or self._seen[key] is not value:
                self[key] = self._seen[key] = value


class Options:
    """What one rule makes of options. The arguments are from `update_rule` in `optimizer.jl`.

    Attributes:
        own: The options that the rule has values for.
    """

    def __init__(self, own: dict[str, Any], names: list[str], remarks: list[Any]) -> None:
        self.own, self._names = own, set(names)
        self._takes_any = any(name.endswith("...") for name in names)
        self._remarks = list(remarks)  # those that are still to be made
        if not self._takes_any:
            known = self._names | {name for name, *_ in remarks}
            reason = "the rule has no option of that name."
            self._remarks += [(name, "unused", reason) for name in _AMBIGUOUS if name not in known]
        self._last: dict[tuple[int, str], Any] = {}  # by group and name, at the last step

    def names(self, name: str) -> bool:
        return name in self._names

    def takes(self, name: str) -> bool:
        return self._takes_any or name in self._names

    def with_hint(self, group: dict[str, Any]) -> dict[str, Any]:
        """`group`, made to explain itself if it has no rate."""
        if "lr" in group or isinstance(group, _GroupWithNoRate):
            return group
        if self.takes("lr"):
            cure = "Pass one, as in JuliaOptimizer(params, rule, lr=1e-3)"
        elif self.own:
            cure = "Use a rule that has one eta"
        else:
            cure = (
                "Give the rule the keyword lr, and pass one: JuliaOptimizer(params, rule, lr=1e-3)"
            )
        return _GroupWithNoRate(
            group, f"this JuliaOptimizer has no lr, which schedulers need. {cure}."
        )

    def check(self, group: Mapping[str, Any]) -> None:
        """Refuse what no step could follow."""
        for name, reason in _IMPOSSIBLE.items():
            if name not in self._names and group.get(name):
                raise ValueError(
                    f"a JuliaOptimizer cannot be `{name}`: {reason}. "
                    "Leave it out, or use one of torch's optimisers."
                )
        for name, value in group.items():
            if name in self.own:
                _check_kind(name, _as_numbers(value), self.own[name])
            if name in _NUMERIC and _has_nan(_as_numbers(value)):
                words = _NOT_NEGATIVE.get(name, "betas")
                raise ValueError(f"Invalid {words}: {value}. Give `{name}` a number.")

    def for_rule(self, group: Mapping[str, Any], read: dict[int, Any] | None = None) -> ForRule:
        """`read` is as for `_as_numbers`."""
        if isinstance(group, _GroupWithNoRate):
            group.take_in_changes()
        options = {}
        for name, value in group.items():
            if name == "param_names" and not self.takes(name):
                continue  # which would cross again for each parameter of an in_backward step
            if name in _NUMERIC or name in self.own or getattr(value, "ndim", None) == 0:
                value = _as_numbers(value, read)
            options[name] = value
        del options["params"]
        self.check(options)
        required = tuple(k for k, v in options.items() if k in _OF_TORCH and not _is_off(k, v))
        negated = "maximize" not in self._names and bool(options.get("maximize"))
        if negated:  # A rule that takes any keyword may or may not heed this one.
            options["maximize"] = False
        return options, required, negated

    def heeded(self, group: ForRule) -> Any:
        """What in `group` bears on a step, in a form that can be compared later."""
        options, _, negated = group
        taken = options.keys() if self._takes_any else options.keys() & self._names
        return negated, {name: list(_items(options[name])) for name in taken}

    def remark_on(self, given: Mapping[str, Any]) -> None:
        """Warn, once for each, of what in `given` will not do what it does in torch."""
        for remark in tuple(self._remarks):
            name, occasion, _ = remark
            if occasion == "complex":
                if any(parameter.is_complex() for parameter in given.get("params", ())):
                    self._warn(remark)
            elif name in given and occasion != "changed" and not _is_off(name, given[name]):
                self._warn(remark)

    def follow(self, group: int, options: Mapping[str, Any]) -> None:
        """The same at a step, for what has been set since, as by a scheduler."""
        for remark in tuple(self._remarks):
            name, occasion, _ = remark
            if name not in options or _is_off(name, options[name]):
                continue
            if occasion == "unused":
                self._warn(remark)
                continue
            value = tuple(_items(options[name]))
            usual = value if occasion == "changed" else tuple(_items(self.own[name]))
            if value != self._last.setdefault((group, name), usual):
                self._warn(remark)

    def start_anew(self) -> None:
        """The next step does not follow on the last one."""
        self._last.clear()

    def _warn(self, remark: tuple[str, str, str]) -> None:
        name, occasion, text = remark
        self._remarks.remove(remark)
        what = {
            "set": f"`{name}` does not mean here what it means in torch",
            "changed": f"`{name}` has changed between steps, which acts otherwise in torch",
            "unused": f"`{name}` has no effect on this rule",
            "complex": "a complex parameter is not updated as in torch",
        }[occasion]
        stack = traceback.walk_stack(sys._getframe())
        modules = (frame.f_globals.get("__name__", "") for frame, _ in stack)
        inside = itertools.takewhile(lambda m: m.split(".")[0] in ("pybridge", "torch"), modules)
        warnings.warn(f"{what}: {text}", stacklevel=1 + len(list(inside)))


def _has_nan(value: Any) -> bool:
    if isinstance(value, tuple | list):
        return any(map(_has_nan, value))
    return isinstance(value, float | numpy.floating) and math.isnan(value)


def _check_kind(name: str, value: Any, own: Any) -> None:
    """A field of an Optimisers.jl rule is one number, or a fixed number of them."""
    if not isinstance(own, tuple) and isinstance(value, torch.Tensor):
        raise ValueError(f"Tensor {name} must be 1-element for this rule, not {value.numel()}.")
    items = _items(value)
    if len(items) != len(_items(own)) or any(isinstance(x, str | None) for x in items):
        raise ValueError(f"`{name}` cannot be {value!r}. Give it a value like the rule's, {own}.")
