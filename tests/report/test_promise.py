"""Doing what a row says frees what the row says."""

import ctypes
import json
import sys
import textwrap

import pytest
from children import ROOT, need_saved_tensors, run_warm, slow

pytestmark = pytest.mark.skipif(
    sys.platform != "linux" or not hasattr(ctypes.CDLL(None), "mallinfo2"),
    reason="needs glibc's count of allocated bytes",
)
IMPORT = f"import json, sys; sys.path.insert(0, {str(ROOT / 'tests/support')!r}); import heaps\n"
COUNTED_REPORT = """
def counted_report():
    count = __import__("itertools").count()
    def trace(*_):
        next(count)
        return trace
    sys.settrace(trace)
    report = pybridge.report()
    sys.settrace(None)
    return report, next(count)
"""


def check_heaps(seeds, *, julia):
    need_saved_tensors()
    code = f"{IMPORT}print(json.dumps(heaps.run({seeds!r}, julia={julia})))"
    shares = json.loads(run_warm(code, timeout=1500).stdout)
    assert sum(map(bool, shares)) >= 0.95 * len(seeds)
    assert min(share for heap in shares for share in heap) >= 0.9


@pytest.mark.no_julia
@pytest.mark.parametrize("seeds", [range(30), slow(range(30, 280)), slow(range(280, 530))], ids=str)
def test_generated_heaps(seeds):
    check_heaps(seeds, julia=False)


@pytest.mark.parametrize("seeds", [range(3), slow(range(3, 23))], ids=str)
def test_generated_heaps_in_both_languages(seeds):
    check_heaps(seeds, julia=True)


TRAINING = """
model = nn.Linear(1024, 1024)
optimizer = stepped(torch.optim.Adam(model.parameters()))
scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
"""
# A heap, a row of it, and that row's steps before the `reclaim`.
CURES = {
    "a scheduler": (TRAINING, "optimizer.state", "del optimizer, scheduler"),
    "a trainer that has only the scheduler": (
        TRAINING + "trainer = Box(scheduler=scheduler, batch=block(1))",
        "optimizer.state",
        "del optimizer, scheduler, trainer.scheduler",
    ),
    "a trainer that has them all": (
        TRAINING + "trainer = Box(model=model, optimizer=optimizer, scheduler=scheduler)",
        "model",
        "del model, optimizer, scheduler, trainer",
    ),
    "an attribute, whoever has its object": (
        "log = Box(kept=block(4)); alias = log",
        "log.kept",
        "del log.kept",
    ),
    "a frozen dataclass": ("one = other = Frozen(block(4))", "one", "del one, other"),
    "a helper that goes with its model": (
        "model = nn.Linear(1024, 1024); model.average = Box(weights=list(model.parameters()))",
        "model",
        "del model",
    ),
    "another module and a class": (
        "x = json.x = Log.x = block(4)",
        "x",
        "del x, json.x, Log.x",
    ),
    "a graph's node in an object": (
        "x = block(4); log = Box(node=(x * leaf()).grad_fn)",
        "x",
        "del x, log.node",
    ),
    "the NumPy array behind a tensor": (
        "array = np.zeros(2**20, 'f4'); x = torch.from_numpy(array)",
        "x",
        "del x, array",
    ),
    "an optimiser in each weight's hook": (
        """
        model = nn.Linear(1024, 1024, bias=False)
        model.weight.register_post_accumulate_grad_hook(
            close_over(torch.optim.SGD([model.weight])))
        """,
        "model",
        "remove() the hooks in model.weight._post_accumulate_grad_hooks; del model",
    ),
    "gradients with graphs": (
        "model = nn.Linear(1024, 1024)\n"
        "model(torch.ones(1024)).square().sum().backward(create_graph=True)",
        "model",
        "set model.*.grad to None; del model",
    ),
    "a loop's variable": (
        "model = net(4)\nfor layer in model: pass",
        "model",
        "del model, layer",
    ),
    "a spent graph": ("total = spent(20)", "total", "del total"),
}


@pytest.mark.no_julia
@pytest.mark.parametrize("kind", CURES)
def test_a_cure_names_the_holders_and_no_others(kind):
    need_saved_tensors()
    heap, name, steps = CURES[kind]
    code = f"""{IMPORT}heaps.run([])\n{textwrap.dedent(heap)}
before = heaps.allocated()
row = next(row for row in pybridge.report().holders if row.name == {name!r})
print(json.dumps([row.cure, heaps.cure(row, before, heaps.random.Random(0))]))
"""
    cure, share = json.loads(run_warm(code).stdout)
    assert cure.partition("; then call reclaim()")[0] == steps
    assert share >= 0.9
    assert kind != "a spent graph" or (share < 1.5 and "x.item()" in cure)


@pytest.mark.no_julia
def test_a_report_leaves_no_holder_for_the_next_to_name():
    code = """
    import json, torch, pybridge
    def fit(losses):
        for _ in range(3):
            losses.append(model(model(torch.ones(4, 512))).sum())
            with torch.no_grad():
                model.weight.add_(1)  # so that a saved view of it gets a new grad_fn
            print(next(x.cure for x in pybridge.report().holders if x.name == "model"))
    def main():
        weight = model.weight
        fit([])
    model = torch.nn.Linear(512, 512)
    main()
    """
    cure = "del model; in fit(), del losses; in main(), del weight; then call reclaim()"
    assert run_warm(code).stdout.splitlines() == [cure] * 3


@pytest.mark.no_julia
@pytest.mark.parametrize(
    "heap",
    [
        "kept = [torch.ones(1) for _ in range(n)]; others = [list(kept) for _ in range(3)]",
        "kept = [torch.ones(1) for _ in range(n)]; log = Box(**{f'x{i}': kept for i in range(n)})",
        "kept = [torch.ones(1) for _ in range(n)]; log = Box(**{f'x{i}': x for i, x in "
        "enumerate(kept)})",
        "kept = None\nfor _ in range(n): kept = Box(x=torch.ones(1), rest=kept)",
        "kept = [leaf()]\nfor _ in range(n): kept.append(kept[-1].tanh())",
    ],
    ids=["shared items", "many holders", "a holder each", "a linked list", "a chain of graphs"],
)
def test_the_work_is_linear(heap):
    """Counted in lines of Python, which unlike times are the same on a busy machine."""
    code = f"""{IMPORT}{COUNTED_REPORT}heaps.run([])
def lines_for(n):
    globals()["n"] = n
    exec({heap!r}, globals())
    return counted_report()[1]
print(json.dumps([lines_for(n) for n in (0, 1000, 4000)]))
"""
    none, few, many = json.loads(run_warm(code).stdout)
    assert 3 < (many - none) / (few - none) < 5


@pytest.mark.no_julia
def test_a_long_way_back_to_a_module_costs_no_walk_of_the_whole_heap():
    code = f"""{IMPORT}{COUNTED_REPORT}heaps.run([])
def lines_for(depth):
    json.kept = torch.ones(2**20)
    for _ in range(depth):
        json.kept = [json.kept]
    report, lines = counted_report()
    return report.holders[0].name, lines
print(json.dumps([lines_for(depth) for depth in (1, 100)]))
"""
    (near, few), (far, many) = json.loads(run_warm(code).stdout)
    assert near.startswith("json.kept") and far.startswith("json.kept")
    assert many < 1.05 * few
