"""`switch`, `train()` and `eval()`."""

import copy

import pytest
import torch
from small_runs import in_every_mode, take_steps, through_a_file, values_of, weights

from pybridge import JuliaError, JuliaOptimizer, seval

SHAPES = [(3, 4), (5,), (2,)]

RULE = '(x, dx, state; lr) -> (x .-= lr .* dx; get!(() -> zero(x), state, "sum") .+= x; nothing)'

# It swaps the weights with the state.
SWITCH = """
function (x, state; training, fails = 0)
    length(x) == fails && error("not this one")
    haskey(state, "sum") || return nothing
    old = copy(x)
    x .= state["sum"]
    state["sum"] .= old
    state["modes"] = get(state, "modes", "") * (training ? "t" : "e")
    return nothing
end
"""


def swapping(device="cpu", dtype=torch.float32, **options):
    parameters = weights(SHAPES, device, dtype)
    return JuliaOptimizer(parameters, seval(RULE), switch=seval(SWITCH), lr=0.1, **options)


def weights_of(optimizer):
    return values_of(optimizer.param_groups[0]["params"])


def modes_of(optimizer):
    return [state.get("modes") for state in optimizer.state.values()]


@in_every_mode
def test_it_runs_once_for_each_change_of_mode(device, mode):
    optimizer = swapping(device, **mode)
    optimizer.eval()
    optimizer.train()
    assert not optimizer.state
    first, second = take_steps(optimizer, [0]), take_steps(optimizer, [1])
    optimizer.train()
    for _ in range(2):
        optimizer.eval()
        torch.testing.assert_close(weights_of(optimizer), list(map(torch.add, first, second)))
    optimizer.train()
    torch.testing.assert_close(weights_of(optimizer), second, rtol=0, atol=0)
    assert modes_of(optimizer) == ["et"] * 3


@in_every_mode
def test_the_master_bits_survive_it(device, mode):
    runs = [swapping(device, torch.bfloat16, master_bits=32, **mode) for _ in range(2)]
    for optimizer in runs:
        take_steps(optimizer, range(2))
    runs[0].eval()
    runs[0].train()
    lows = [[state["pybridge:low"] for state in run.state.values()] for run in runs]
    torch.testing.assert_close(*lows)
    assert lows[0][0].any()


@in_every_mode
def test_a_step_in_eval_mode_is_refused(mode):
    optimizer = swapping(**mode)
    take_steps(optimizer, [0])
    optimizer.eval()
    before = weights_of(optimizer)
    with pytest.raises(RuntimeError, match=r"Call optimizer.train\(\)"):
        take_steps(optimizer, [1])
    torch.testing.assert_close(weights_of(optimizer), before, rtol=0, atol=0)


def test_checkpoints_and_copies_keep_the_mode():
    first, second = swapping(), swapping()
    trained = take_steps(first, range(2))
    first.eval()
    second.load_state_dict(through_a_file(first.state_dict()))
    for optimizer in (second, copy.deepcopy(first)):
        optimizer.train()
        torch.testing.assert_close(weights_of(optimizer), trained, rtol=0, atol=0)
    with pytest.raises(ValueError, match="needs the option `switch`"):
        JuliaOptimizer(weights(SHAPES), seval(RULE), lr=0.1).load_state_dict(first.state_dict())


@pytest.mark.parametrize(("then", "expected"), [("eval", ["e"] * 3), ("train", ["et", None, None])])
def test_after_a_failure_no_parameter_is_switched_twice(then, expected):
    optimizer = swapping(fails=5)
    take_steps(optimizer, [0])
    with pytest.raises(JuliaError, match="not this one"):
        optimizer.eval()
    with pytest.raises(RuntimeError, match="eval mode"):
        optimizer.step()
    optimizer.param_groups[0]["fails"] = 0
    getattr(optimizer, then)()
    assert modes_of(optimizer) == expected


def test_with_no_switch_they_do_nothing():
    optimizer, other = (JuliaOptimizer(weights(SHAPES), seval(RULE), lr=0.1) for _ in range(2))
    optimizer.eval()
    torch.testing.assert_close(take_steps(optimizer, [0]), take_steps(other, [0]))
    assert optimizer.state_dict()["format_version"] == 1


def test_a_switch_of_another_form_is_refused():
    with pytest.raises(JuliaError, match="training, options"):
        JuliaOptimizer(weights(SHAPES), seval(RULE), switch=seval("(x, state) -> nothing"), lr=0.1)
    with pytest.raises(TypeError, match="the switch must be a Julia value"):
        JuliaOptimizer(weights(SHAPES), seval(RULE), switch=1000, lr=0.1)
