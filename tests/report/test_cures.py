"""Leaks that programs have: the report names each, and its cure gives the memory back."""

import json
import sys
import textwrap
from typing import NamedTuple

import pytest
from children import (
    JULIA_HOSTS,
    need_saved_tensors,
    project_with,
    run_julia_tests,
    run_warm,
    slow,
)

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's resident size")

MIB = 2**20

# Each leak is ten blocks. With this threshold, the resident size shows a free at once.
PROGRAM = """
import collections, ctypes, functools, gc, json, sys, threading, types
import psutil, torch, pybridge
from torch import nn
from torch.utils.checkpoint import checkpoint
gc.disable()
torch.set_num_threads(1)
block = lambda: torch.ones(2**14, 64)
weight, layer = torch.ones(1, requires_grad=True), nn.Linear(64, 1)
TEN = range(10)
{leak}
def measure():
    holders = pybridge.report().holders
    return holders[0]._asdict(), sum(x.nbytes for x in holders), psutil.Process().memory_info().rss
before = measure()
{cure}
print(json.dumps([before, psutil.Process().memory_info().rss]))
"""


class Leak(NamedTuple):
    code: str
    name: str
    advice: str  # a part of the cure that the report gives
    cure: str  # that advice, taken


FUNCTION = """
class Masked(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        {}
    @staticmethod
    def backward(ctx, dy):
        return dy
"""
# The first checkpoint imports dynamo, which leaves that call's frame in a cycle.
CHECKPOINTS = "import torch._dynamo; losses = [checkpoint({}).sum() for _ in TEN]"
DETACH = "losses = [x.detach() for x in losses]"
COLLECTING_HOOK = """
def watch(module):
    seen = []
    return module.register_forward_hook(lambda _m, inputs, _y: seen.append(inputs[0]))
"""

IN_GRAPHS = {
    "saved inputs": "losses = [layer(block()).sum() for _ in TEN]",
    "a ctx's attributes": FUNCTION.format("ctx.more = {'mask': [block()]}; return x * 2")
    + "losses = [Masked.apply(weight).exp() for _ in TEN]",
    "a checkpoint": CHECKPOINTS.format("layer, block(), use_reentrant=False"),
    "a checkpoint's keywords": CHECKPOINTS.format(
        "lambda w, x: (w * x).sum(), weight, x=block(), use_reentrant=False"
    ),
    "a reentrant checkpoint": CHECKPOINTS.format(
        "layer, block().requires_grad_(), use_reentrant=True"
    ),
    "save_on_cpu": "with torch.autograd.graph.save_on_cpu():\n"
    "    losses = [layer(block()).sum() for _ in TEN]",
    "a packing hook": "with torch.autograd.graph.saved_tensors_hooks(\n"
    "    lambda x: types.SimpleNamespace(array=x.detach().numpy()), print):\n"
    "    losses = [layer(block()).sum() for _ in TEN]",
    "gradients of inputs": "losses = [layer(block().requires_grad_()).sum() for _ in range(5)]\n"
    "[x.backward() for x in losses]",
}

LEAKS = {
    **{kind: Leak(code, "losses", "detach", DETACH) for kind, code in IN_GRAPHS.items()},
    "to_host": Leak(
        IN_GRAPHS["saved inputs"], "losses", "to_host", "losses = pybridge.to_host(losses)"
    ),
    "a list": Leak("kept = [block() for _ in TEN]", "kept", "del kept", "del kept"),
    "storages": Leak("kept = [block().untyped_storage() for _ in TEN]", "kept", "del", "del kept"),
    "views": Leak(
        "rows = [block()[0] for _ in TEN]", "rows", "clone", "rows = [x.clone() for x in rows]"
    ),
    "NumPy's views": Leak(
        "json.rows = {i: (block().numpy()[0][:3],) for i in TEN}",
        "json.rows",
        "copy",
        "json.rows = [x.copy() for x, in json.rows.values()]",
    ),
    "a closure": Leak(
        "f = (lambda kept: lambda: kept)([block() for _ in TEN])", "f", "del f", "del f"
    ),
    "a generator": Leak(
        "def batches():\n    kept = [block() for _ in TEN]\n    yield\ng = batches(); next(g)",
        "g",
        "del g",
        "del g",
    ),
    "another thread's frame": Leak(
        """
        ready, done = threading.Event(), threading.Event()
        def work():
            array = torch.ones(10 * 2**20).numpy()
            ready.set(); done.wait()
            del array
        thread = threading.Thread(target=work); thread.start(); ready.wait()
        """,
        "work(): array.base",
        "in work(), del array",
        "done.set(); thread.join()",
    ),
    "a model": Leak(
        "model = nn.Linear(2560, 2048); model.weight.grad = torch.ones(2048, 2560)\n"
        "optimizer = torch.optim.SGD(model.parameters())",
        "model",
        "del model, optimizer",
        "del model, optimizer; gc.collect()",
    ),
    "a scripted model": Leak(
        "model = torch.jit.script(nn.Sequential(nn.Linear(5120, 2048)))",
        "model",
        "del model",
        "del model; pybridge.reclaim()",
    ),
    "an optimizer": Leak(
        """
        model = nn.Linear(2560, 2048); optimizer = torch.optim.Adam(model.parameters())
        model(torch.ones(2560)).sum().backward(); optimizer.step(); optimizer.zero_grad()
        holders = pybridge.report().holders
        pybridge.release(model)
        """,
        "optimizer.state",
        "del optimizer",
        "del optimizer; pybridge.reclaim()",
    ),
    "a module's list": Leak(
        "model = nn.Sequential(nn.Tanh()); model[0].values = [layer(block()).sum() for _ in TEN]",
        "model[0].values",
        "set model[0].values to None",
        "model[0].values = None",
    ),
    "each layer's last input": Leak(
        "model = nn.Sequential(*(nn.Tanh() for _ in TEN))\nfor i in TEN: model[i].last = block()",
        "model.*.last",
        "set model.*.last to None",
        "for part in model: part.last = None",
    ),
    "a forward hook": Leak(
        COLLECTING_HOOK + "handle = watch(layer); [layer(block()).sum().item() for _ in TEN]",
        "layer._forward_hooks",
        "remove()",
        "handle.remove()",
    ),
    "a tensor's hook": Leak(
        "handle = weight.register_hook(functools.partial(print, [block() for _ in TEN]))",
        "weight._backward_hooks",
        "remove()",
        "handle.remove()",
    ),
    "a cached function": Leak(
        "mask = functools.cache(lambda n: block()); [mask(n).shape for n in TEN]",
        "mask",
        "cache_clear()",
        "mask.cache_clear()",
    ),
    "a cached method": Leak(
        """
        class Net(nn.Linear):
            @functools.lru_cache
            def mask(self): ...
        Net(5120, 2048).mask()
        """,
        "Net.mask",
        "cache_clear()",
        "Net.mask.cache_clear()",
    ),
    "a class's list": Leak(
        "def make():\n    class Log:\n        kept = [block() for _ in TEN]\n    return Log()\n"
        "log = make()",
        "make.<locals>.Log.kept",
        "del make.<locals>.Log.kept",
        "del type(log).kept",
    ),
    "a stored traceback": Leak(
        """
        def fail(kept): 1 / 0
        try: fail([block() for _ in TEN])
        except ZeroDivisionError as error: sys.last_value = error
        """,
        "sys.last_value",
        "to None",
        "sys.last_traceback = sys.last_value = sys.last_exc = None",
    ),
    "a cycle with graphs": Leak(
        "cycle = [layer(block()).sum() for _ in TEN]; cycle.append(cycle); del cycle",
        "unreachable cycles",
        "reclaim()",
        "pybridge.reclaim()",
    ),
    "a hook on its own tensor's grad_fn": Leak(
        """
        def step():
            hidden = weight + block()
            return hidden.grad_fn.register_hook(lambda *_: hidden.shape)
        handles = [step() for _ in TEN]
        pybridge.reclaim()
        """,
        "a hook on a grad_fn",
        "remove()",
        "[handle.remove() for handle in handles]",
    ),
    "a dropped model whose gradients have graphs": Leak(
        "model = nn.Linear(2560, 2048)\n"
        "model(torch.ones(2560)).square().sum().backward(create_graph=True); del model",
        "a gradient with a graph",
        "set .grad to None on each tensor in gc.get_objects()",
        "pybridge.reclaim()\nfor x in gc.get_objects():\n"
        "    if type(x) is nn.Parameter: x.grad = None\ndel x; pybridge.reclaim()",
    ),
    "from_numpy of a slice": Leak(
        "crops = [torch.from_numpy(block().numpy()[:4]) for _ in TEN]",
        "crops",
        "del crops; then",
        "del crops",
    ),
    "compiled code": Leak(
        "capsules = [torch.utils.dlpack.to_dlpack(block()) for _ in TEN]",
        "a reference from outside Python",
        "del the compiled object that has it",
        "del capsules",
    ),
}

IN_JULIA = {
    "a global": Leak(
        'pybridge.seval("moments = [ones(Float32, 2^16) for _ in 1:160]; nothing")',
        "Julia's Main.moments",
        "set Main.moments to nothing",
        'pybridge.seval("moments = nothing"); pybridge.reclaim()',
    ),
    "a closure's state": Leak(
        'json.step = pybridge.seval("let state = ones(Float32, 10 * 2^20); () -> state[1] end")',
        "json.step",
        "del json.step",
        "del json.step; pybridge.reclaim()",
    ),
    "dropped handles": Leak(
        'drop = pybridge.seval("GC.enable(false); x -> (keep(x); nothing)")\n'
        "[drop(block()) for _ in TEN]",
        "Julia's garbage",
        "reclaim()",
        'pybridge.seval("GC.enable(true)"); pybridge.reclaim()',
    ),
    "the queue": Leak(
        'lent = pybridge.seval("ones(Float32, 10 * 2^20)"); del lent',
        "the release queue",
        "reclaim()",
        "pybridge.reclaim()",
    ),
}


def check(leak):
    program = PROGRAM.format(leak=textwrap.dedent(leak.code), cure=leak.cure)
    env = {"MALLOC_MMAP_THRESHOLD_": 65536, "PYBRIDGE_GOVERNOR": "off"}
    (top, total, before), after = json.loads(run_warm(program, env=env).stdout)
    assert (top["name"], top["nbytes"]) == (leak.name, pytest.approx(40 * MIB, rel=0.01)), top
    assert top["nbytes"] >= 0.95 * total
    assert leak.advice in top["cure"]
    assert before - after >= 0.9 * top["nbytes"]
    return top


@pytest.mark.no_julia
@pytest.mark.parametrize("kind", LEAKS)
def test_a_leak_in_python(kind):
    need_saved_tensors()
    assert "Julia" not in check(LEAKS[kind])["cure"]


@pytest.mark.parametrize("kind", [*list(IN_JULIA)[:2], *map(slow, list(IN_JULIA)[2:])])
def test_a_leak_in_julia(kind):
    check(IN_JULIA[kind])


@pytest.mark.slow
@pytest.mark.parametrize("host", JULIA_HOSTS)
def test_holders_in_a_julia_program(host):
    env = project_with("DLPack", "Optimisers") if host == "pythoncall" else {}
    env["MALLOC_MMAP_THRESHOLD_"] = 65536
    run_julia_tests("holders.jl", host, host=host, env=env)


@pytest.mark.no_julia
@pytest.mark.slow
@pytest.mark.parametrize("form", ["model", "torch.compile(model, backend='aot_eager')"])
def test_nearly_all_that_a_language_model_allocates_has_a_name(form):
    need_saved_tensors()
    pytest.importorskip("transformers")
    code = f"""
    import json, torch, transformers, pybridge
    from pybridge._governor.readings import host_use

    def train():
        config = transformers.GPT2Config(n_layer=2, n_head=4, n_embd=256)
        model = transformers.GPT2LMHeadModel(config)
        optimizer, forward = torch.optim.AdamW(model.parameters()), {form}
        tokens = torch.randint(1000, (4, 128))
        forward(tokens, labels=tokens).loss.backward()
        optimizer.step()
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
        return model, scheduler, [forward(tokens, labels=tokens, use_cache=True) for _ in range(2)]

    kept = train()
    pybridge.reclaim()
    named = sum(x.nbytes for x in pybridge.report().holders if x.name.startswith("kept"))
    before = host_use(0)[0]
    pybridge.release(*kept)
    pybridge.reclaim()
    print(json.dumps([named, before - host_use(0)[0]]))
    """
    named, freed = json.loads(run_warm(code).stdout)
    assert named == pytest.approx(freed, rel=0.05) and freed > 400 * MIB
