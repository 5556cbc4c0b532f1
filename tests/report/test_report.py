"""The report. Most cases have a process to themselves, whose heap holds only what they make."""

import functools
import gc
import json
import sys
import textwrap
import weakref

import pytest
import torch
from children import (
    JULIA_HOSTS,
    ROOT,
    UNOPTIMISED,
    need_saved_tensors,
    run,
    run_julia_tests,
    run_warm,
    slow,
    slow_after_first,
)

import pybridge
from pybridge import JuliaError, seval

MIB = 2**20


def report_of(code, **options):
    """The holders by name, the host's row, and what `code` left in `measured`."""
    ending = "print(json.dumps([pybridge.report().to_dict(), globals().get('measured')]))"
    script = f"import json, sys, torch, pybridge\n{textwrap.dedent(code)}\n{ending}"
    data, measured = json.loads(run_warm(script, **options).stdout)
    return {holder["name"]: holder for holder in data["holders"]}, data["devices"][0], measured


@pytest.mark.no_julia
def test_bytes_agree_with_the_resident_size_for_a_model_an_optimizer_and_an_output():
    need_saved_tensors()
    code = """
    import psutil
    torch.set_num_threads(1)
    def build():
        return torch.nn.Sequential(torch.nn.Linear(2048, 2048), torch.nn.Tanh(),
                                   torch.nn.Linear(2048, 2048), torch.nn.Tanh())
    resident = lambda: psutil.Process().memory_info().rss
    model = build()
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.ones(8, 2048)).sum().backward()
    optimizer.step()
    output = model(torch.ones(2048, 2048)).sum()
    holders = pybridge.report().to_dict()["holders"]
    pybridge.reclaim()
    sizes = [resident()]
    del output; sizes.append(resident())
    del optimizer; pybridge.reclaim(); sizes.append(resident())
    del model; pybridge.reclaim(); sizes.append(resident())
    measured = [{h["name"]: h["nbytes"] for h in holders}, sizes]
    """
    env = {"MALLOC_MMAP_THRESHOLD_": 65536}  # so that a free shows at once
    _, _, (reported, sizes) = report_of(code, env=env)
    for index, name in enumerate(["output", "optimizer.state", "model"]):
        assert reported[name] == pytest.approx(sizes[index] - sizes[index + 1], rel=0.05)


@pytest.mark.no_julia
def test_undetached_outputs_name_the_list_the_graph_and_the_cure():
    need_saved_tensors()
    holders, _, _ = report_of("""
    model = torch.nn.Sequential(torch.nn.Tanh(), torch.nn.Linear(1024, 1))
    outputs = []
    for rows in (256, 256, 256, 512):
        outputs.append(model(torch.ones(rows, 1024)).to("cpu"))
    """)
    outputs = holders["outputs"]
    assert (outputs["graph_bytes"], outputs["largest"]) == (5 * MIB, "outputs[3]")
    assert "detach" in outputs["cure"]


@pytest.mark.no_julia
def test_del_model_while_the_optimizer_lives():
    holders, _, measured = report_of("""
    model = torch.nn.Linear(512, 512, bias=False)
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.ones(512)).sum().backward()
    optimizer.step()
    before = pybridge.report().holders
    del model
    measured = [[(h.name, h.also_held_by) for h in x] for x in (before, pybridge.report().holders)]
    pybridge.release(optimizer)
    """)
    before, after = map(dict, measured)
    assert before["model"] == ["optimizer"]
    assert after and all(name.startswith("optimizer.") for name in after)
    assert holders == {}


@pytest.mark.no_julia
def test_each_byte_is_counted_once_and_views_show_what_they_pin():
    holders, host, _ = report_of("""
    a = torch.ones(2**18)
    same, part = a, a[:10]
    overlapping = torch.from_numpy(a.numpy()[5:])
    sliver = torch.ones(2**18)[:1]
    array = torch.ones(2**18).numpy()
    sparse = torch.ones(2**10).to_sparse()
    shapeless = torch.ones(2**30, device="meta")
    """)
    assert host["in_use"] == 3 * MIB + 12 * 2**10
    assert {"same", "part"} <= set(holders["a"]["also_held_by"])
    assert holders["sliver"]["base_bytes"] == MIB - 4 and "clone" in holders["sliver"]["cure"]
    assert holders["array.base"]["nbytes"] == MIB


@pytest.mark.no_julia
def test_what_tracing_leaves_behind_has_no_memory():
    _, host, _ = report_of("""
    from torch.fx.experimental.proxy_tensor import make_fx
    real, traced = torch.ones(2**18), []
    def f(x):
        traced.extend([x, x.untyped_storage()])
        return x + 1
    for mode in ("fake", "symbolic"):
        make_fx(f, tracing_mode=mode)(real)
    functional = torch._to_functional_tensor(real).untyped_storage()
    """)
    assert host["in_use"] == pytest.approx(MIB, abs=2**14)


@pytest.mark.no_julia
def test_an_objectives_flat_buffers_are_not_counted_twice():
    _, host, _ = report_of("obj = pybridge.Objective(torch.nn.Linear(512, 512, bias=False), print)")
    assert host["in_use"] == pytest.approx(2 * MIB, abs=64)


@pytest.mark.no_julia
def test_holders_that_have_no_variable():
    holders, _, _ = report_of("""
    import ctypes, gc
    gc.disable()
    def fail():
        local = torch.ones(1000)
        raise ValueError
    try:
        fail()
    except ValueError as error:
        sys.last_traceback = error.__traceback__
    json.cache = {"key": torch.ones(2000)}
    ctypes.pythonapi.Py_IncRef(ctypes.py_object([torch.ones(3000)]))
    cycle = [torch.ones(4000)]
    cycle.append(cycle)
    del cycle
    """)
    assert {name: holder["nbytes"] for name, holder in holders.items()} == {
        "sys.last_traceback": 4000,
        "json.cache": 8000,
        "a reference from outside Python": 12000,
        "unreachable cycles": 16000,
    }
    assert holders["sys.last_traceback"]["largest"].endswith("local in fail()")


def test_julias_holds_and_the_queue():
    holders, host, measured = report_of("""
    pybridge.trace()
    pybridge.seval("x -> (global kept = keep(x); nothing)")(torch.ones(1000))
    box = pybridge.seval("x -> Ref(keep(x))")(torch.ones(2000))
    lent = pybridge.seval("ones(UInt8, 500)")
    del lent
    measured = pybridge.report().devices[0].queued
    """)
    assert (host["held_by_julia"], host["queued"], measured) == (12000, 500, 500)
    assert holders["Julia's Main.kept"]["nbytes"] == 4000
    assert (holders["box"]["nbytes"], holders["box"]["made_at"]) == (8000, "<string>:5")


@pytest.mark.parametrize("host", slow_after_first(JULIA_HOSTS))
def test_from_julia(host):
    run_julia_tests("report.jl", host, flags=[UNOPTIMISED], host=host, env={"PYBRIDGE_TRACE": 1})


def test_tracing_names_pythons_lines():
    pybridge.trace()
    try:
        late = seval("x -> () -> x[1]")(torch.ones(1))
    finally:
        pybridge.trace(False)
    with pytest.raises(JuliaError, match=r"made at .*test_report\.py:\d+ and released at"):
        late()


@pytest.fixture
def whole_heap():
    """A walk also sees what conftest.py has frozen."""
    gc.unfreeze()
    yield
    pybridge.reclaim()
    gc.freeze()


# A deep stray makes the walk take in every object.
@pytest.mark.parametrize("depth", [0, slow(100)])
def test_taking_a_report_pins_and_changes_nothing(depth, monkeypatch, request):
    if depth:
        request.getfixturevalue("whole_heap")

    class Hostile:
        def __getattribute__(self, name):
            touched.append(name)
            raise RuntimeError

    stray = functools.reduce(lambda inner, _: [inner], range(depth), torch.ones(1))
    monkeypatch.setattr(json, "stray", stray, raising=False)
    del stray, monkeypatch
    touched, hostile = [], Hostile()
    weight = torch.ones(1000, requires_grad=True)
    with torch.autograd.graph.saved_tensors_hooks(lambda x: x.detach(), touched.append):
        output = weight.exp()
    watch = weakref.ref(output)
    gc.disable()
    try:
        taken = pybridge.report()
        assert any(holder.name.endswith("(): output") for holder in taken.holders)
        del output
        assert (watch(), touched, gc.isenabled()) == (None, [], False)
    finally:
        gc.enable()
    del hostile


@pytest.mark.no_julia
def test_many_tensors_and_a_deep_graph():
    need_saved_tensors()
    holders, _, _ = report_of("""
    many = [torch.ones(1) for _ in range(100_000)]
    deep = torch.ones(1, requires_grad=True)
    for _ in range(100_000):
        deep = deep.tanh()
    """)
    saved, nodes = 4 * 100_000, 580 * 100_000 + 500
    assert (holders["many"]["nbytes"], holders["deep"]["graph_bytes"]) == (400_000, saved + nodes)


def test_users_names_are_escaped_and_kept():
    data = {"<b>[red]": torch.ones(10**7)}
    taken = pybridge.report()
    assert "&lt;b&gt;[red]" in taken._repr_html_() and "<b>" not in taken._repr_html_()
    assert "<b>[red]" in "".join(str(taken).split())
    del data


def test_the_recorder_marks_collections(tmp_path):
    # Not here, where the heap that other tests left decides what grows and what is collected.
    code = """
    import sys, pytest, torch, pybridge
    from pybridge import seval
    seval("1")
    pybridge.reclaim()
    recorder = pybridge.Recorder()
    with pytest.raises(ValueError, match="Call step"):
        recorder.plot()
    recorder.step()
    held = torch.ones(20 * 2**20)
    seval("GC.gc(false)")
    recorder.step()
    first, second = recorder.memory["host resident"].values()
    assert second - first > held.nbytes / 2
    pybridge.reclaim()
    recorder.step()
    assert 2 in recorder.collections["julia"] and recorder.collections["julia_full"] == [3]
    figure = recorder.plot(sys.argv[1])
    assert "Julia collection" in [text.get_text() for text in figure.legends[0].texts]
    """
    run_warm(code, tmp_path / "memory.png")
    assert (tmp_path / "memory.png").stat().st_size > 0


def test_a_device_row(accelerator):
    pybridge.reclaim()
    held = torch.ones(MIB, device=accelerator)
    taken = pybridge.report()
    row = next(use for use in taken.devices if use.device == str(held.device))
    assert row.in_use == torch.get_device_module(accelerator).memory_allocated()
    assert (row.rest > 0) == (accelerator == "cuda")  # whose context takes memory too
    assert any(holder.device == row.device for holder in taken.holders)


def test_the_benchmark_runs():
    done = run([sys.executable, "-m", "benchmarks.report", "--counts", 100], cwd=ROOT)
    assert "100 tensors" in done.stdout


def test_a_report_after_a_thread_that_called_julia_has_ended():
    code = """
    import os, threading, time, torch, pybridge
    keep = pybridge.seval("x -> (global kept = keep(x); nothing)")
    thread = threading.Thread(target=lambda: keep(torch.ones(2**20)))
    thread.start()
    thread.join()
    while os.path.exists(f"/proc/self/task/{thread.native_id}"):  # it outlasts `join`
        time.sleep(0.01)
    print(pybridge.report().holders[0].name)
    """
    assert run_warm(code).stdout.strip() == "Julia's Main.kept"


def test_del_frees_an_outer_functions_variable_after_a_search_of_the_whole_heap():
    chain = [torch.ones(1000)]
    for _ in range(200):  # too deep to search a level at a time
        chain = [chain]
    tensor = torch.ones(1000)
    reference = weakref.ref(tensor)
    (lambda: str(pybridge.report()))()
    del tensor
    assert reference() is None
