"""Going on from a checkpoint of torch's own optimisers."""

import copy
import functools

import pytest
import torch
from small_runs import distance, in_every_mode, take_steps, through_a_file, values_of, weights
from test_on_device import adamw, optimisers
from torch.optim import SGD, Adam, AdamW, RMSprop

from pybridge import JuliaOptimizer, seval

SHAPES = [(3, 4), (5,)]

WITH_TORCHS_KEYS = """
function (x, dx, state; lr, weight_decay)
    m, v = (get!(() -> zero(x), state, key) for key in ("exp_avg", "exp_avg_sq"))
    t = state["step"] = get(state, "step", 0) + 1
    @. m = 0.9 * m + 0.1 * dx
    @. v = 0.999 * v + 0.001 * dx^2
    @. x -= lr * (weight_decay * x + m / (1 - 0.9^t) / (sqrt(v / (1 - 0.999^t)) + 1e-8))
    return nothing
end
"""


def begun(kind, **options):
    a, b = weights(SHAPES)
    theirs = kind([{"params": [a]}, {"params": [b], "lr": 0.03}], lr=0.01, **options)
    take_steps(theirs, range(4))
    return theirs


def resumed(theirs, rule, device="cpu", **options):
    parameters = (
        group["params"][0].detach().to(device, copy=True) for group in theirs.param_groups
    )
    ours = JuliaOptimizer([{"params": [p.requires_grad_()]} for p in parameters], rule, **options)
    ours.load_state_dict(through_a_file(theirs.state_dict()))
    return ours


def assert_go_on_alike(ours, theirs):
    torch.testing.assert_close(take_steps(ours, range(4, 9)), take_steps(theirs, range(4, 9)))


@pytest.mark.ecosystem
@pytest.mark.parametrize("on_device", [False, True])
@pytest.mark.parametrize(
    ("kind", "options", "rule"),
    [
        (Adam, {"betas": (0.8, 0.9), "eps": 1e-3, "maximize": True}, "O.Adam()"),
        (Adam, {}, "O.AdamW(lambda = 0.5)"),
        (Adam, {"weight_decay": 0.1}, "O.OptimiserChain(O.WeightDecay(), O.Adam())"),
        (AdamW, {"weight_decay": 0.1, "fused": True}, "O.AdamW()"),
        (AdamW, {}, "O.OptimiserChain(O.ClipGrad(99), O.AdamW())"),
        (AdamW, {"weight_decay": 0}, "O.Adam()"),
        (SGD, {}, "O.Descent()"),
        (SGD, {"momentum": 0.8}, "O.Momentum()"),
        (SGD, {"momentum": 0.8, "nesterov": True}, "O.Nesterov()"),
        (
            SGD,
            {"momentum": 0.8, "weight_decay": 0.1},
            "O.OptimiserChain(O.WeightDecay(), O.Momentum())",
        ),
    ],
)
def test_a_twin_goes_on_as_torch_would(device, on_device, kind, options, rule):
    theirs = begun(kind, **options)
    assert_go_on_alike(resumed(theirs, optimisers(rule), device, on_device=on_device), theirs)


@pytest.mark.ecosystem
@pytest.mark.parametrize(
    ("kind", "options", "rule", "cure"),
    [
        (AdamW, {}, "O.Adam()", "with AdamW"),
        (AdamW, {}, "O.AdamW(couple = false)", "couple = true"),
        (AdamW, {}, "O.RAdam()", "with AdamW"),
        (Adam, {"weight_decay": 0.1}, "O.AdamW()", r"OptimiserChain\(WeightDecay\(\), Adam"),
        (Adam, {"amsgrad": True}, "O.AMSGrad()", "as a function"),
        (SGD, {"momentum": 0.9}, "O.Descent()", "with Momentum"),
        (SGD, {"momentum": 0.9, "nesterov": True}, "O.Momentum()", "with Nesterov"),
        (SGD, {"momentum": 0.9, "dampening": 0.1}, "O.Momentum()", "as a function"),
        (RMSprop, {}, "O.RMSProp()", "only the model's weights"),
    ],
)
def test_another_formula_is_refused(kind, options, rule, cure):
    with pytest.raises(ValueError, match=cure):
        resumed(begun(kind, **options), optimisers(rule))


@in_every_mode
def test_a_function_gets_torchs_keys(device, mode):
    theirs = begun(AdamW)
    assert_go_on_alike(resumed(theirs, seval(WITH_TORCHS_KEYS), device, **mode), theirs)


def test_the_state_becomes_compact():
    theirs = begun(AdamW)
    ours, start = resumed(theirs, seval(WITH_TORCHS_KEYS), state_bits=8), take_steps(theirs, [])
    assert {state["exp_avg"].dtype for state in ours.state.values()} == {torch.int8}
    assert distance(take_steps(ours, range(4, 9)), take_steps(theirs, range(4, 9)), start) < 0.05


@in_every_mode
@pytest.mark.parametrize("between", ["nothing", "a copy", "a checkpoint"])
def test_a_function_that_leaves_them_unread_fails_before_any_change(device, mode, between):
    theirs = begun(AdamW)
    ours = resumed(theirs, adamw(), device, **mode)
    if between == "a copy":
        ours = copy.deepcopy(ours)
    elif between == "a checkpoint":
        ours.load_state_dict(through_a_file(ours.state_dict()))
    with pytest.raises(RuntimeError, match=r'does not read state\["exp_avg"\]'):
        take_steps(ours, [4])
    parameters = [group["params"][0] for group in ours.param_groups]
    torch.testing.assert_close(values_of(parameters), take_steps(theirs, []), rtol=0, atol=0)
    for state in ours.state.values():
        state.update(
            mean=state.pop("exp_avg"), square=state.pop("exp_avg_sq"), steps=state.pop("step")
        )
    assert_go_on_alike(ours, theirs)


def test_an_option_that_a_function_would_ignore_is_refused():
    with pytest.raises(ValueError, match="no option `betas`"):
        resumed(begun(functools.partial(AdamW, betas=(0.5, 0.9))), seval(WITH_TORCHS_KEYS))


def test_another_models_checkpoint_is_refused():
    ours = JuliaOptimizer(
        [{"params": [p]} for p in weights([(4, 3), (5,)])], seval(WITH_TORCHS_KEYS)
    )
    with pytest.raises(ValueError, match="of parameter 0 has not its shape"):
        ours.load_state_dict(begun(AdamW).state_dict())
