"""A rule that is given a whole group, and a state that all share."""

import copy

import pytest
import torch
from every_mode import compiling
from small_runs import assert_resumes, distance, in_either_place, take_steps, values_of, weights

from pybridge import JuliaError, JuliaOptimizer, seval

SHAPES = [(3, 4), (5,), (3, 4), (2,)]

CLIPPED = """
using LinearAlgebra: norm
function (xs, dxs, states, shared; lr)
    total = sqrt(sum(dx -> norm(dx)^2, dxs))
    shared["calls"] = get(shared, "calls", 0) + 1
    get!(() -> zeros(Float32, 2), shared, "sums") .+= (total, length(xs))
    for (x, dx, state) in zip(xs, dxs, states)
        velocity = get!(() -> zero(x), state, "velocity")
        @. velocity = 0.9f0 * velocity + dx * min(1, 2 / (total + 1f-6))
        @. x -= lr * velocity
    end
    lr > 1 && error("too fast")
    return nothing
end
"""


def in_groups(device="cpu", dtype=torch.float32):
    a, b, c, d = weights(SHAPES, device, dtype)
    return [{"params": [a, b, c]}, {"params": [d], "lr": 0.2}]


def clipped(*args, **options):
    return JuliaOptimizer(in_groups(*args), seval(CLIPPED), together=True, lr=0.1, **options)


def shared_state(optimizer):
    [shared] = [x["pybridge:shared"] for x in optimizer.state.values() if "pybridge:shared" in x]
    return shared


@in_either_place
@pytest.mark.parametrize("maximize", [False, True])
def test_clipping_by_each_groups_norm_equals_torchs(device, mode, maximize):
    def clip(optimizer, *_):
        for group in optimizer.param_groups:
            torch.nn.utils.clip_grad_norm_(group["params"], 2)

    theirs = torch.optim.SGD(in_groups(), lr=0.1, momentum=0.9, maximize=maximize)
    theirs.register_step_pre_hook(clip)
    ours = clipped(device, maximize=maximize, **mode)
    torch.testing.assert_close(take_steps(ours, range(4)), take_steps(theirs, range(4)))
    assert shared_state(ours)["calls"] == 8
    assert shared_state(ours)["sums"][1] == 16


@in_either_place
@pytest.mark.parametrize("bits", [{}, {"master_bits": 24, "state_bits": 8}])
def test_the_shared_state_is_in_checkpoints_and_copies(device, mode, bits):
    first, second = assert_resumes(lambda: clipped(device, torch.bfloat16, **mode, **bits))
    third = copy.deepcopy(first)
    for other in (second, third):
        torch.testing.assert_close(shared_state(other), shared_state(first), rtol=0, atol=0)
    expected = take_steps(clipped(), range(7))
    assert distance(take_steps(third, [6]), expected, values_of(weights(SHAPES))) < 0.03


@in_either_place
def test_a_parameter_with_no_gradient_is_left_out(mode):
    optimizer = clipped(**mode)
    first, second, _ = optimizer.param_groups[0]["params"]
    optimizer.step()
    for parameter in (second, first):
        optimizer.zero_grad()
        parameter.sum().backward()
        optimizer.step()
    assert shared_state(optimizer)["calls"] == shared_state(optimizer)["sums"][1] == 2


def test_a_failure_says_which_groups_took_the_step():
    optimizer = clipped()
    optimizer.param_groups[1]["lr"] = 2
    with pytest.raises(JuliaError, match="too fast") as raised:
        take_steps(optimizer, [0])
    assert "0 to 2 took this step, with their state; parameter 3 may" in raised.value.__notes__[0]


def test_one_program_serves_any_number_of_equal_tensors():
    programs = []
    for count in (2, 5):
        parameters = weights([(4, 4)] * count)
        optimizer = JuliaOptimizer(
            parameters, seval(CLIPPED), together=True, on_device=True, lr=0.1
        )
        take_steps(optimizer, [0])
        with compiling(True) as ran:
            take_steps(optimizer, [1])
        programs.append(ran)
    assert programs[0] == programs[1] != set()


@pytest.mark.simulated
def test_a_compact_group_is_never_whole_in_float32(simulated):
    parameters = weights([(128, 128)] * 50, simulated.DEVICE, torch.bfloat16)
    bits = {"master_bits": 24, "state_bits": 8}
    optimizer = JuliaOptimizer(
        parameters, seval(CLIPPED), together=True, on_device=True, lr=0.1, **bits
    )
    take_steps(optimizer, range(2))
    with simulated.room_for(2 * 50 * 128**2):
        optimizer.step()
    assert shared_state(optimizer)["calls"] == 3


def test_what_cannot_work_is_refused():
    with pytest.raises(ValueError, match="Leave out in_backward"):
        clipped(in_backward=True)
    with pytest.raises(JuliaError, match="xs, dxs, states, shared"):
        JuliaOptimizer(in_groups(), seval("(x, dx) -> nothing"), together=True)
    lost = JuliaOptimizer(
        in_groups(), seval("(xs, dxs, states, shared; lr = 1) -> xs .- dxs"), together=True
    )
    with pytest.raises(JuliaError, match="would be lost"):
        take_steps(lost, [0])
