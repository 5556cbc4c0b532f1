"""A step is whole: Ctrl-C waits, state is made first, and a failure says what it left."""

import signal

import pytest
import torch
from children import run_julia
from test_on_device import optimisers
from test_random_rules import MODES

import pybridge
from pybridge import JuliaError, JuliaOptimizer, _optimizer, seval

each_mode = pytest.mark.parametrize(
    "mode", MODES, ids=lambda mode: "-".join(filter(mode.get, mode))
)

# It calls `visit` in the middle of each update, which makes the writes before it land.
COUNTING = """
visit -> function (x, dx, state)
    state["steps"] = get(state, "steps", 0) + 1
    total = get!(() -> zero(x), state, "total")
    total .+= dx
    visit(length(x))
    x .-= dx
    return nothing
end
"""


def zeros(device, *sizes):
    return [torch.zeros(size, device=device, requires_grad=True) for size in sizes]


def step(optimizer):
    optimizer.zero_grad()
    sum(p.sum() for p in optimizer.param_groups[0]["params"]).backward()
    optimizer.step()


def counts(optimizer, weight):
    """How many steps the weights, the state's array and the state's number have each taken."""
    state = optimizer.state.get(weight) or {"total": torch.zeros(1), "steps": 0}
    return -weight.unique().item(), state["total"].unique().item(), state["steps"]


def counting(visit):
    return seval(f"visit -> ({COUNTING})(keep(visit))")(visit)


@each_mode
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGALRM])
def test_a_signal_waits_for_the_end_of_the_step(device, mode, number):
    weights, former = zeros(device, 1, 2, 3), signal.signal(number, signal.default_int_handler)
    try:
        rule = counting(lambda length: signal.raise_signal(number) if length == 2 else None)
        optimizer = JuliaOptimizer(weights, rule, **mode)
        for steps in (1, 2):
            with pytest.raises(KeyboardInterrupt):
                step(optimizer)
            assert [counts(optimizer, weight) for weight in weights] == [(steps,) * 3] * 3
        assert signal.getsignal(number) is signal.default_int_handler
    finally:
        signal.signal(number, former)


def test_a_second_ctrl_c_ends_a_step_that_takes_too_long(monkeypatch):
    def press_twice(length):
        for _ in range(2 * (length == 2)):
            signal.raise_signal(signal.SIGUSR1)

    monkeypatch.setattr(_optimizer, "PATIENCE", 0)
    weights, former = (
        zeros("cpu", 1, 2, 3),
        signal.signal(signal.SIGUSR1, signal.default_int_handler),
    )
    try:
        with pytest.raises(KeyboardInterrupt, match="parameter 0 took this step"):
            step(JuliaOptimizer(weights, counting(press_twice)))
    finally:
        signal.signal(signal.SIGUSR1, former)
    assert [weight.sum().item() for weight in weights] == [-1, 0, 0]


@pytest.mark.slow
def test_julias_own_ctrl_c_waits_too():
    code = """
    using PyBridge
    Base.exit_on_sigint(false)
    torch, pybridge = PyBridge.pyimport.(("torch", "pybridge"))
    function rule(x, dx)
        if length(x) == 2
            ccall(:kill, Cint, (Cint, Cint), getpid(), 2)
            Libc.systemsleep(0.5)
            GC.safepoint()
        end
        x .-= dx
    end
    for in_backward in (false, true)
        weights = [torch.zeros(n; requires_grad = true) for n in 1:3]
        optimizer = pybridge.JuliaOptimizer(Any[weights...], rule; in_backward)
        loss = torch.cat(Any[weights...]).sum()
        try
            loss.backward()
            optimizer.step()
        catch err
            println(typeof(err), [w.sum().item() for w in weights])
        end
        sleep(2) # or Julia takes the next press as an order to force its way out
    end
    """
    assert run_julia("-O0", "-e", code).stdout == "InterruptException[-1.0, -2.0, -3.0]\n" * 2


@each_mode
def test_a_rule_that_throws_leaves_the_others_whole_and_says_which(device, mode):
    failing = set()
    rule = counting(lambda length: 1 / (length not in failing))
    weights = zeros(device, 1, 2, 3, 4)
    optimizer = JuliaOptimizer(zip("abcd", weights, strict=True), rule, **mode)
    step(optimizer)
    failing.add(2)
    with pytest.raises(ZeroDivisionError) as caught:
        step(optimizer)
    after = "parameters 'c' to 'd'" if mode["in_backward"] else "parameter 'a'"
    note = f"{after} took this step, with their state; parameter 'b' may have taken a part of it"
    assert note in caught.value.__notes__[-1]
    for name, weight in zip("acd", weights[:1] + weights[2:], strict=True):
        assert counts(optimizer, weight) == (1 + (f"'{name}'" in after),) * 3


def test_an_update_that_had_begun_is_finished_when_a_later_one_throws(device):
    rule = seval("""
    function (x, dx, state)
        length(x) == 3 && haskey(state, "steps") && error("no good")
        state["steps"] = get(state, "steps", 0) + 1
        total = get!(() -> zero(x), state, "total")
        total .+= dx
        x .= -maximum(total)
    end""")
    weights = zeros(device, 1, 2, 3)
    optimizer = JuliaOptimizer(weights, rule, on_device=True)
    step(optimizer)
    with pytest.raises(JuliaError, match="0 to 1 took this step, with their state; the others"):
        step(optimizer)
    assert [counts(optimizer, weight) for weight in weights] == [(2,) * 3, (2,) * 3, (1,) * 3]


MOMENTS = """
function (x, dx, state)
    m, v = (get!(() -> zero(x), state, key) for key in ("m", "v"))
    m .= 0.9 .* m .+ dx
    v .= 0.9 .* v .+ dx .^ 2
    x .-= %s
    return nothing
end
"""


@pytest.mark.simulated
@pytest.mark.parametrize(
    ("rule", "in_backward"),
    [
        pytest.param(lambda: seval(MOMENTS % "m ./ sqrt.(v)"), False, id="elementwise"),
        pytest.param(lambda: seval(MOMENTS % "m ./ maximum(v)"), False, id="reducing"),
        pytest.param(lambda: seval(MOMENTS % "m ./ (GC.gc(false); maximum(v))"), False, id="aged"),
        pytest.param(lambda: optimisers("O.Adam()"), True, id="Adam", marks=pytest.mark.ecosystem),
    ],
)
def test_a_first_step_with_any_room_is_taken_by_all_or_by_none(simulated, rule, in_backward):
    rule, outcomes = rule(), set()
    for room in range(7, 33):
        weights = zeros("sim", 5000, *[2**17] * 4)
        optimizer = JuliaOptimizer(weights, rule, on_device=True, in_backward=in_backward)
        gradients = [torch.ones_like(weight) for weight in weights]
        if not in_backward:
            torch.autograd.backward(weights, gradients)
        if in_backward and room > 15:  # The state fits, and backward's own needs are not ours.
            room = 100
        pybridge.reclaim()
        before = torch.accelerator.memory_allocated()
        try:
            with simulated.room_for(room * 2**18):
                if in_backward:
                    torch.autograd.backward(weights, gradients)
                optimizer.step()
        except torch.OutOfMemoryError as error:
            assert "changed no weight and no state" in error.__notes__[-1]
            assert not any(weight.any() for weight in weights) and not optimizer.state
            outcomes.add("none")
        else:
            assert all(weight.all() for weight in weights)
            outcomes.add("all")
            continue
        assert torch.accelerator.memory_allocated() <= before + 2**19  # a gradient, in backward
    assert outcomes == {"all", "none"}


@pytest.mark.ecosystem
@each_mode
def test_an_optimisers_rule_makes_all_its_state_before_any_step(device, mode):
    optimisers("nothing")
    rule = seval("""
    struct Greedy <: Optimisers.AbstractRule end
    Optimisers.init(::Greedy, x) = length(x) == 2 ? throw(OutOfMemoryError()) : zero(x)
    Optimisers.apply!(::Greedy, state, x, dx) = state, dx
    Greedy()""")
    weights = zeros(device, 1, 2, 3)
    optimizer = JuliaOptimizer(weights, rule, **mode)
    with pytest.raises(JuliaError, match="changed no weight and no state"):
        step(optimizer)
    assert not any(weight.any() for weight in weights) and not optimizer.state
