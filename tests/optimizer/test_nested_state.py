"""State that nests tuples and vectors, or that a rule makes in Julia's own memory."""

import pytest
import torch
from small_runs import assert_resumes, in_every_mode, take_steps, weights
from test_on_device import optimisers

from pybridge import JuliaError, JuliaOptimizer, seval

SHAMPOO = """
using LinearAlgebra
function (x, dx, state)
    L, R = get!(() -> [Matrix{Float32}(I, n, n) for n in size(x)], state, "factors")
    log = get!(() -> (steps = 0, last = [], sums = (zeros(size(x)), nothing, "a")), state, "log")
    L .+= dx * dx'
    mul!(R, dx', dx, true, true)
    log.sums[1] .+= dx
    pushfirst!(log.last, copy(dx))
    length(log.last) > 2 && pop!(log.last)
    state["log"] = (; log..., steps = log.steps + 1)
    x .-= L * sum(log.last) * R ./ 1000 .+ log.sums[1] ./ (log.steps + 1)
    return nothing
end
"""


@in_every_mode
def test_the_state_nests_as_torchs_does(device, mode):
    [x], left, right, seen = weights([(3, 2)]), torch.eye(3), torch.eye(2), []
    x = x.detach()
    for step in range(4):
        seen.append(torch.randn(3, 2, generator=torch.Generator().manual_seed(1 + step)))
        g = seen[-1] = seen[-1].bfloat16().float()
        left, right = left + g @ g.T, right + g.T @ g
        x -= left @ sum(seen[-2:]) @ right / 1000 + sum(seen) / (step + 1)
    optimizer = JuliaOptimizer(weights([(3, 2)], device), seval(SHAMPOO), **mode)
    torch.testing.assert_close(take_steps(optimizer, range(4)), [x])
    [state] = optimizer.state.values()
    assert (type(state["factors"]), type(state["log"]["sums"])) == (list, tuple)
    assert (state["log"]["steps"], state["log"]["sums"][1:]) == (4, (None, "a"))
    found = state["factors"], state["log"]["last"]
    torch.testing.assert_close(found, ([right, left], seen[:1:-1]), check_device=False)
    assert state["factors"][0].device.type == (device if mode.get("on_device") else "cpu")


@in_every_mode
@pytest.mark.parametrize("bits", [{}, {"state_bits": 8}])
def test_it_resumes(device, mode, bits):
    rule = seval(SHAMPOO)
    first, _ = assert_resumes(
        lambda: JuliaOptimizer(weights([(3, 2)], device), rule, **mode, **bits)
    )
    assert first.state_dict()["format_version"] == 2


@pytest.mark.ecosystem
@in_every_mode
def test_an_optimisers_rule_may_keep_a_vector_of_arrays(mode):
    optimisers("O")
    rule = seval("""
    struct AxisSums <: Optimisers.AbstractRule end
    Optimisers.init(::AxisSums, x::AbstractArray) = [zeros(Float32, n, n) for n in size(x)]
    function Optimisers.apply!(::AxisSums, sums, x, dx)
        sums[1] .+= dx * dx'
        return sums, sums[1] * dx
    end
    AxisSums()""")
    first, _ = assert_resumes(lambda: JuliaOptimizer(weights([(3, 2)]), rule, **mode))
    assert [x.shape for x in next(iter(first.state.values()))["state"]] == [(2, 2), (3, 3)]


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ('state["a"] = [(1, sin)]', '"a" holds a typeof'),
        ('state["a"] = (list = []; push!(list, list))', "contains itself"),
        ('state["pybridge:low"] = 1', "keeps for its own"),
    ],
)
def test_what_no_checkpoint_could_hold_is_refused(line, words):
    optimizer = JuliaOptimizer(weights([(2,)]), seval(f"(x, dx, state) -> ({line}; nothing)"))
    with pytest.raises(JuliaError, match=words):
        take_steps(optimizer, [0])
    assert not optimizer.state
