"""`master_bits` and `state_bits`, around any rule and in every mode."""

import copy
import itertools
from unittest import mock

import pytest
import torch
import torch.distributed.checkpoint as dcp
from every_mode import compiling
from small_runs import (
    assert_resumes,
    distance,
    in_either_place,
    in_every_mode,
    take_steps,
    through_a_file,
    values_of,
    weights,
)
from test_on_device import MUON, adamw, optimisers

import pybridge
from pybridge import JuliaError, JuliaOptimizer, seval
from pybridge._memory import idle_rings, pipeline
from pybridge._optimizer import stepper

SHAPES = [(5, 64), (7, 19), (65,), (3,), (), (0, 2), (2, 3, 4, 5)]
COMPACT = {"master_bits": 24, "state_bits": 8}

# Each operation has one right result, so every mode must give the same bits.
EXACT = """
function (x, dx, state; lr)
    m, v = get!(() -> (zero(x), zero(x)), state, "moments")
    m .= 0.9f0 .* m .+ dx
    v .= 0.99f0 .* v .+ dx .* dx
    x .-= Float32(lr) .* m ./ (v .+ 1)
    return nothing
end
"""


def compact(rule, device="cpu", shapes=SHAPES, dtype=torch.bfloat16, **options):
    return JuliaOptimizer(
        weights(shapes, device, dtype), rule, **({"lr": 0.01} | COMPACT | options)
    )


def stored(optimizer):
    state = dict(sorted(optimizer.state_dict()["state"].items()))
    parts = [{k: v for k, v in x.items() if k != "moments"} for x in state.values()]
    return [x.get("moments") for x in state.values()], parts


def bytes_in(state):
    leaves = torch.utils._pytree.tree_leaves(state)
    return sum(x.nbytes for x in leaves if isinstance(x, torch.Tensor))


@in_every_mode
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_32_master_bits_train_as_float32_does(device, mode, dtype):
    ours = compact(
        seval(EXACT), device, dtype=dtype, master_bits=32, state_bits=None, lr=1e-4, **mode
    )
    theirs = JuliaOptimizer(weights(SHAPES), seval(EXACT), lr=1e-4)
    found, expected = take_steps(ours, range(20)), take_steps(theirs, range(20))
    torch.testing.assert_close(found, [x.to(dtype).float() for x in expected], rtol=0, atol=0)


@in_every_mode
@pytest.mark.parametrize("bits", [8, 16])
def test_every_mode_stores_the_same_bits(device, mode, bits):
    ours = compact(seval(EXACT), device, state_bits=bits, **mode)
    theirs = compact(seval(EXACT), state_bits=bits)
    for optimizer in (ours, theirs):  # Blocks follow the indices, and not the memory.
        last = optimizer.param_groups[0]["params"][-1]
        last.data = last.data.contiguous(memory_format=torch.channels_last)
    found, expected = take_steps(ours, range(4)), take_steps(theirs, range(4))
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
    torch.testing.assert_close(stored(ours), stored(theirs), rtol=0, atol=0, check_device=False)


@pytest.mark.slow
def test_a_compiled_step_is_one_kernel_and_stores_the_same_bits():
    shapes = [(70, 64), (4101,), (3,), (5, 5)]
    ours, theirs = (compact(seval(EXACT), shapes=shapes, on_device=x) for x in (True, False))
    with compiling(False):
        expected = take_steps(theirs, range(4))
        take_steps(ours, [0])
    with compiling(True) as ran:
        found = take_steps(ours, range(1, 4))
    assert len(ran) == 1
    torch.testing.assert_close((found, stored(ours)), (expected, stored(theirs)), rtol=0, atol=0)


@in_either_place
@pytest.mark.parametrize("rule", ["adamw", "muon", "Adam", "Rprop", "Descent", "clipped"])
def test_any_rule_stays_near_float32(device, mode, rule):
    rule = {
        "adamw": adamw,
        "muon": lambda: seval(MUON),
        "clipped": lambda: optimisers("O.OptimiserChain(O.WeightDecay(), O.ClipNorm(1), O.Adam())"),
    }.get(rule, lambda: optimisers(f"O.{rule}()"))()
    shapes = SHAPES[:3]
    expected = take_steps(JuliaOptimizer(weights(shapes), rule, lr=0.02), range(12))
    found = take_steps(compact(rule, device, shapes, torch.float32, lr=0.02, **mode), range(12))
    assert distance(found, expected, values_of(weights(shapes))) < 0.05


@in_every_mode
def test_steps_too_small_for_the_model_add_up(device, mode):
    def trained(**options):
        x = torch.ones(3, dtype=torch.bfloat16, device=device, requires_grad=True)
        optimizer = JuliaOptimizer([x], seval("(x, dx) -> (x .-= dx ./ 2^11)"), **mode, **options)
        for _ in range(64):
            optimizer.zero_grad()
            x.sum().backward()
            optimizer.step()
        return x.tolist()

    assert trained() == [1] * 3
    assert trained(master_bits=24) == [1 - 2**-5] * 3


@in_either_place
def test_torchs_writes_to_a_weight_count(device, mode):
    optimizer = compact(adamw(), device, [(100,)], weight_decay=0, **mode)
    take_steps(optimizer, range(3))
    written = torch.linspace(-1, 1, 100).bfloat16().where(torch.arange(100) % 2 == 0, 0)
    optimizer.param_groups[0]["params"][0].data.copy_(written)
    optimizer.param_groups[0]["lr"] = 0
    assert torch.equal(take_steps(optimizer, [3])[0], written.float())


@in_either_place
def test_only_floats_of_the_parameters_size_are_compact(mode):
    rule = seval("""
    function (x, dx, state; lr)
        haskey(state, "wide") && (state["seen"] = string(eltype(state["wide"]), eltype(x)))
        state["wide"], state["rows"], state["signs"] = Float64.(dx), sum(dx; dims = 1), dx .> 0
        return nothing
    end""")
    optimizer = compact(rule, shapes=[(3, 64)], **mode)
    take_steps(optimizer, range(2))
    [state] = optimizer.state.values()
    assert {key: getattr(value, "dtype", value) for key, value in state.items()} == {
        "wide": torch.int8,
        "rows": torch.float32,
        "signs": torch.bool,
        "seen": "Float32Float32",
        "pybridge:scales8:wide": torch.float32,
        "pybridge:low": torch.int8,
        "pybridge:steps": 2,
    }


@in_every_mode
def test_the_checkpoint_is_as_small_and_resumes_to_the_same_bits(device, mode):
    shapes = [(64, 64), (1001,)]
    first, second = assert_resumes(lambda: compact(adamw(), device, shapes, **mode))
    saved = first.state_dict()
    assert saved["format_version"] == 2
    assert bytes_in(saved) / (64 * 64 + 1001) == pytest.approx(3.125, abs=0.01)
    torch.testing.assert_close(second.state_dict()["state"], saved["state"], rtol=0, atol=0)


def test_a_checkpoint_loads_into_other_bits():
    settings = [(None, None), (24, 8), (32, 16)]
    for (master, state), other in itertools.permutations(settings, 2):
        first = compact(adamw(), master_bits=master, state_bits=state)
        start = take_steps(first, range(5))
        second, fresh = (compact(adamw(), master_bits=other[0], state_bits=other[1]) for _ in "ab")
        torch._foreach_copy_([p.data for p in second.param_groups[0]["params"]], start)
        second.load_state_dict(through_a_file(first.state_dict()))
        take_steps(fresh, [0])
        assert bytes_in(second.state_dict()) == bytes_in(fresh.state_dict())
        assert (
            distance(take_steps(second, range(5, 25)), take_steps(first, range(5, 25)), start) < 0.3
        )


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize(("saved", "loaded"), [(8, None), (8, 16), (None, 8)])
def test_a_distributed_checkpoint_of_other_bits_is_refused(tmp_path, saved, loaded):
    first, second = (compact(adamw(), shapes=[(2, 64)], state_bits=x) for x in (saved, loaded))
    for optimizer in (first, second):
        take_steps(optimizer, [0])
    dcp.save(first.state_dict()["state"], checkpoint_id=tmp_path, no_dist=True)
    dcp.load(first.state_dict()["state"], checkpoint_id=tmp_path, no_dist=True)
    with pytest.raises(dcp.CheckpointException, match=r"Size mismatch|Missing key"):
        dcp.load(second.state_dict()["state"], checkpoint_id=tmp_path, no_dist=True)


def test_a_copy_goes_on_alike():
    first = compact(adamw())
    take_steps(first, range(2))
    second = copy.deepcopy(first)
    torch.testing.assert_close(take_steps(second, [2]), take_steps(first, [2]), rtol=0, atol=0)
    assert bytes_in(second.state_dict()) == bytes_in(first.state_dict())


@pytest.mark.parametrize("key", ["pybridge:scales8:mean", "pybridge:low", "mean"])
@pytest.mark.parametrize("damage", [lambda x: x[:1], lambda x: x.double(), None])
def test_a_damaged_checkpoint_is_refused(key, damage):
    optimizer = compact(adamw(), shapes=[(5, 64)])
    take_steps(optimizer, [0])
    saved = through_a_file(optimizer.state_dict())
    state = saved["state"][0]
    state[key] = damage(state[key]) if damage else None
    with pytest.raises(ValueError, match="damaged"):
        optimizer.load_state_dict(saved)


def test_a_checkpoint_whose_scales_are_gone_is_refused():
    optimizer = compact(adamw(), shapes=[(5, 64)])
    take_steps(optimizer, [0])
    saved = through_a_file(optimizer.state_dict())
    del saved["state"][0]["pybridge:scales8:mean"]
    with pytest.raises(ValueError, match="damaged"):
        optimizer.load_state_dict(saved)


@in_either_place
def test_a_failed_step_leaves_the_compact_state_as_it_was(device, mode):
    rule = seval(EXACT.replace("return nothing", 'lr > 1 && error("too fast"); nothing'))
    optimizer = compact(rule, device, **mode)
    before = take_steps(optimizer, range(2)), copy.deepcopy(stored(optimizer))
    optimizer.param_groups[0]["lr"] = 2
    with pytest.raises(JuliaError, match="too fast"):
        take_steps(optimizer, [2])
    after = values_of(optimizer.param_groups[0]["params"]), stored(optimizer)
    torch.testing.assert_close(after, before, rtol=0, atol=0)


@pytest.mark.parametrize("trace_from", [0, 2**40])
@pytest.mark.parametrize("rule", ["O.Adam()", "O.Descent()"])
def test_a_tensor_may_go_through_the_host_in_pieces(accelerator, rule, trace_from):
    shapes = [(301, 307), (70001,), (9, 64)]
    idle_rings.clear()
    with (
        mock.patch.object(pipeline, "BUCKET_BYTES", 2**18),
        mock.patch.object(stepper, "TRACE_FROM", trace_from),
        mock.patch.object(stepper, "COMPILE_FROM", 0),
        compiling(False),
    ):
        ours, theirs = (compact(optimisers(rule), x, shapes) for x in (accelerator, "cpu"))
        found, expected = take_steps(ours, range(3)), take_steps(theirs, range(3))
    idle_rings.clear()
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
    torch.testing.assert_close(stored(ours), stored(theirs), rtol=0, atol=0)


@pytest.mark.simulated
@pytest.mark.parametrize(("in_backward", "most"), [(False, 7.3), (True, 5.3)])
def test_the_devices_peak_in_bytes_for_each_parameter(simulated, in_backward, most):
    pybridge.reclaim()
    layers = (torch.nn.Linear(256, 256, bias=False, dtype=torch.bfloat16) for _ in range(100))
    model, module = torch.nn.Sequential(*layers), torch.get_device_module(simulated.DEVICE)
    x, before = torch.ones(1, 256).to(simulated.DEVICE, torch.bfloat16), module.memory_allocated()
    module.reset_peak_memory_stats()
    parameters = model.to(simulated.DEVICE).parameters()
    optimizer = JuliaOptimizer(
        parameters, adamw(), on_device=True, in_backward=in_backward, **COMPACT
    )
    for _ in range(2):
        optimizer.zero_grad()
        model(x).sum().backward()
        optimizer.step()
    assert (module.max_memory_allocated() - before) / (100 * 256**2) <= most


@in_every_mode
def test_arrays_that_replace_each_other_are_stored_as_on_the_host(device, mode):
    rule = seval("""
    function (x, dx, state; lr)
        a, b = get!(() -> zero(x), state, "a"), get!(() -> fill!(similar(x), 1), state, "b")
        state["a"] = dx .+ 1
        x .-= sum(dx .> 0) .* b ./ 1024
        state["b"] = a
        state["c"] = Float64.(a) .* dx
        return nothing
    end""")
    ours, theirs = compact(rule, device, SHAPES[:4], **mode), compact(rule, "cpu", SHAPES[:4])
    torch.testing.assert_close(
        take_steps(ours, range(4)), take_steps(theirs, range(4)), rtol=0, atol=0
    )
    torch.testing.assert_close(stored(ours), stored(theirs), rtol=0, atol=0, check_device=False)


@pytest.mark.parametrize("bad", [{"master_bits": 16}, {"state_bits": 4}, {"state_bits": True}])
def test_other_bits_are_refused(bad):
    with pytest.raises(ValueError, match=f"{next(iter(bad))} cannot be"):
        compact(adamw(), **bad)


def test_a_rule_that_cannot_take_float32_is_refused():
    with pytest.raises(ValueError, match="has no method"):
        compact(seval("(x::AbstractArray{Float16}, dx; lr) -> nothing"), dtype=torch.float16)
