"""Random heaps, on which each cure of the report is carried out as written, and measured.

    python tests/support/heaps.py 0:500 [--julia]

A heap is a script of top-level statements. Memory is read from malloc, and not from pybridge.
"""

import argparse
import ctypes
import gc
import random
import re
import sys

import torch

import pybridge

LEAST_ROW = 2**18  # bytes; a smaller one is lost in malloc's noise
ROWS = 3  # that are cured in each heap, the largest each time

PRELUDE = """
import collections, dataclasses, functools, json, sys, types
import numpy as np, torch, pybridge
from torch import nn
from torch.utils.checkpoint import checkpoint
from pybridge import seval

def block(n): return torch.zeros(n * 2**10, 256)
def net(n): return nn.Sequential(nn.Linear(256, 256 * n), nn.Tanh(), nn.Linear(256 * n, 256))
def loss_of(model, x): return model(x.reshape(-1, 256)[:16].detach()).sum()
def stepped(optimizer):
    for p in optimizer.param_groups[0]["params"]: p.grad = torch.zeros_like(p)
    optimizer.step()
    return optimizer
def spent(n):
    total, x = 0, torch.ones(1, requires_grad=True)
    for _ in range(200 * n):
        loss = (x * x).tanh().sum()
        loss.backward()
        total += loss
    return total
def close_over(kept): return lambda *_: None if kept is None else None
def suspended(kept):
    def run(kept): yield
    generator = run(kept); next(generator)
    return generator
def failure(kept):
    try: 1 / 0
    except ZeroDivisionError as error: return error
def cached(kept):
    function = functools.lru_cache(lambda: waiting.pop())
    waiting.append(kept); function()
    return function
waiting = []
class Box:
    def __init__(self, **parts): vars(self).update(parts)
    def method(self): ...
class Slots:
    __slots__ = ("kept",)
    def __init__(self, kept): self.kept = kept
@dataclasses.dataclass(frozen=True, eq=False)
class Frozen:
    kept: object
class Keeping(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, kept):
        ctx.kept = kept
        return x * 2
    @staticmethod
    def backward(ctx, dy): return dy, None
def leaf(): return torch.ones(1, requires_grad=True)
"""

# The type of a new variable, and its value. `{tensor}` is an earlier variable of that type,
# `{any}` is any, `{n}` is a size, and `{name}` is a new name.
VALUES = [
    ("tensor", "block({n})"),
    ("tensor", "block({n})[:16]"),
    ("tensor", "{tensor}[:16]"),
    ("tensor", "{tensor}.detach()"),
    ("tensor", "torch.from_dlpack({tensor}[:16])"),
    ("tensor", "torch.from_numpy({array})"),
    ("tensor", "torch.from_numpy({array}[:16])"),
    ("tensor", "torch.from_numpy(block({n}).numpy()[16:32])"),
    ("array", "{tensor}.numpy()"),
    ("array", "block({n}).numpy()[:32]"),
    ("array", "np.zeros(({n} * 2**10, 256), 'f4')"),
    ("array", "{array}[:]"),
    ("other", "{tensor}.untyped_storage()"),
    ("model", "net({n})"),
    ("model", "nn.Sequential({model}, net({n}))"),
    ("optimizer", "stepped(torch.optim.Adam({model}.parameters()))"),
    ("other", "torch.optim.lr_scheduler.StepLR({optimizer}, 1)"),
    ("box", "Box(model={model}, optimizer={optimizer})"),
    ("graph", "loss_of({model}, {tensor})"),
    ("graph", "(leaf() * block({n})).tanh().sum()"),
    ("graph", "(leaf() * {tensor}).sum()"),
    ("graph", "({graph} + {graph}).sum()"),
    ("graph", "(leaf() * block({n})).exp()[0, :1]"),
    ("graph", "spent({n})"),
    ("graph", "Keeping.apply(leaf(), [{any}])"),
    ("graph", "checkpoint(torch.mul, leaf(), {tensor}, use_reentrant=False).sum()"),
    ("other", "{graph}.grad_fn"),
    ("objective", "pybridge.Objective(net({n}), loss_of)"),
    ("other", "{objective}.hessian({tensor})"),
    ("tensor", "{objective}.gradient"),
    ("other", "{any}"),
    ("list", "[{any}, {any}]"),
    ("list", "[block(1) for _ in range({n})]"),
    ("list", "collections.deque([{any}])"),
    ("other", "({any},)"),
    ("other", "dict(a={any}, b=[{any}])"),
    ("other", "collections.OrderedDict(a={any})"),
    ("other", "set([{tensor}, {box}])"),
    ("box", "Box(a={any}, b=block({n}))"),
    ("box", "Box(inner=Box(a={any}))"),
    ("other", "types.SimpleNamespace(a={any}, b={any})"),
    ("other", "Slots({any})"),
    ("other", "Frozen({any})"),
    ("other", "{box}.method"),
    ("other", "close_over({any})"),
    ("other", "functools.partial(print, {any})"),
    ("other", "lambda kept={any}: kept"),
    ("other", "suspended({any})"),
    ("other", "failure({any})"),
    ("other", "cached({any})"),
]
STATEMENTS = [
    "{list}.append({any})",
    "{box}.{name} = {any}",
    "{box}.{name} = {box}",
    "{model}.{name} = [{any}]",
    "{model}[0].last = {graph}",
    "{model}[0].last = {model}[-1].last = block({n})",
    "{model}.register_forward_hook(close_over({any}))",
    "next({model}.parameters()).register_hook(close_over({any}))",
    "loss_of({model}, {tensor}).square().backward(create_graph=True)",
    "json.{name} = {any}",
    "json.{name} = ({array},)",
    "Log.{name} = {any}",
    "sys.last_value = failure({any})",
]
JULIA_VALUES = [
    ("optimizer", "stepped(pybridge.JuliaOptimizer({model}.parameters(), seval('rule'), lr=1))"),
    ("other", "seval('x -> Ref(keep(x))')({tensor})"),
    ("other", "seval('x -> (kept = keep(x); () -> kept)')({box})"),
    ("other", "seval('n -> Ref(zeros(Float32, n * 2^18))')({n})"),
    ("tensor", "seval('n -> zeros(Float32, 256, n * 2^10)')({n})"),
    ("tensor", "seval('n -> global g1 = zeros(Float32, 256, n * 2^10)')({n})"),
]
JULIA_STATEMENTS = [
    "seval('x -> (global g1 = keep(x); nothing)')({tensor})",
    "seval('x -> (global g2 = Dict(1 => view(keep(x), 1:2)); nothing)')({tensor})",
    "seval('x -> (global g3 = (; kept = keep(x)); nothing)')({box})",
    "seval('x -> (global g3 = [keep(x)]; nothing)')({graph})",
    "seval('x -> (push!(KEPT, keep(x)); nothing)')({tensor})",
    "seval('x -> (global g2 = keep(x); nothing)')({objective})",
    "seval('g2 = [g1, g3]; nothing')",
    "seval('g3 = [zeros(Float32, 2^18) for _ in 1:{n}]; nothing')",
]
JULIA_RESET = "g1 = g2 = g3 = nothing; empty!(KEPT); nothing"


def script(seed, *, julia):
    """Statements that build a heap, and then drop some of its variables."""
    rng, kinds, lines = random.Random(seed), {}, []
    values = VALUES + JULIA_VALUES * (2 * julia)
    choices = [*values, *((None, x) for x in STATEMENTS + JULIA_STATEMENTS * (2 * julia))]

    def fill(match):
        if match[1] == "n":
            return str(rng.randint(2, 6))
        if match[1] == "name":
            return f"part{len(lines)}"
        fitting = [name for name, kind in kinds.items() if match[1] in (kind, "any")]
        if fitting and rng.random() < 0.85:
            return rng.choice(fitting)
        return add(*next((x for x in values if x[0] == match[1]), values[0]))

    def add(kind, template):
        code = re.sub(r"{(\w+)}", fill, template)
        name = f"v{len(lines)}"
        lines.append(f"{name} = {code}" if kind else code)
        kinds.update({name: kind} if kind else {})
        return name

    add(*values[0])
    for _ in range(rng.randint(3, 14)):
        add(*rng.choice(choices))
    dropped = rng.sample(sorted(kinds), rng.randrange(len(kinds) * 2 // 3 + 1))
    return [*lines, *(f"del {name}" for name in dropped)]


class _Totals(ctypes.Structure):
    _fields_ = [
        (name, ctypes.c_size_t)
        for name in ["a", "b", "c", "d", "mapped", "e", "f", "used", "g", "h"]
    ]


def allocated():
    read = ctypes.CDLL(None).mallinfo2
    read.restype = _Totals
    totals = read()
    return totals.mapped + totals.used


def _within(value, seen):
    """The modules and tensors that a `*` can stand for."""
    if id(value) in seen or isinstance(value, (type, type(sys))):
        return
    seen.add(id(value))
    if isinstance(value, (torch.nn.Module, torch.Tensor)):
        yield value
    if isinstance(value, torch.nn.Module):
        inner = [*value.children(), *value.parameters(recurse=False)]
    elif isinstance(value, dict):
        inner = value.values()
    elif isinstance(value, (list, tuple, MAIN["collections"].deque)):
        inner = value
    else:
        inner = [] if callable(value) else getattr(value, "__dict__", {}).values()
    for x in inner:
        yield from _within(x, seen)


def _having(name):
    """The objects that have the attribute which `name` ends in, and that attribute."""
    parent, _, attribute = name.rpartition(".")
    if not parent.endswith(".*"):
        return [eval(parent, MAIN)], attribute
    candidates = _within(eval(parent.removesuffix(".*"), MAIN), set())
    return [x for x in candidates if getattr(x, attribute, None) is not None], attribute


def _set_to_none(name):
    objects, attribute = _having(name)
    for x in objects:
        setattr(x, attribute, None)


def _remove_hooks(name):
    objects, attribute = _having(name)
    for x in objects:
        getattr(x, attribute).clear()


def _drop_gradients_with_graphs(_):
    for x in gc.get_objects():
        if type(x) is torch.nn.Parameter and x.grad is not None and x.grad.grad_fn:
            x.grad = None


ACTIONS = {
    r"set (.grad) to None on each tensor in gc.get_objects.*": _drop_gradients_with_graphs,
    r"del (.*)": lambda name: exec(f"del {name}", MAIN),
    r"set (.*) to None": _set_to_none,
    r"remove\(\) the hooks in (.*)": _remove_hooks,
    r"call cache_clear\(\) on (.*)": lambda name: eval(name, MAIN).cache_clear(),
    r"set (.*) to nothing in Julia": lambda name: pybridge.seval(f"{name} = nothing"),
    r"empty! or release! what is in (.*) in Julia": lambda name: pybridge.seval(f"empty!({name})"),
}
MAIN = vars(sys.modules["__main__"])


def actions_of(cure):
    """Each thing that the words ask for before `reclaim`, as a function and a name."""
    *steps, last = cure.partition(". ")[0].partition("; what that")[0].split("; ")
    assert "call reclaim()" in last
    actions = []
    for step in steps:
        meanings = [(f, m[1]) for text, f in ACTIONS.items() if (m := re.fullmatch(text, step))]
        assert meanings, f"nobody could do this: {step}"
        actions += [(meanings[0][0], name) for name in meanings[0][1].split(", ")]
    return actions


def cure(row, before, rng):
    """The share of the row that its cure frees. A variable that it names must have mattered."""
    actions = actions_of(row.cure)
    variables = [x for x in actions if re.fullmatch(r"v\d+|json\.\w+|Log\.\w+", x[1])]
    last = rng.choice(variables) if variables and len(actions) > 1 else None
    for action, name in (x for x in actions if x is not last):
        action(name)
    pybridge.reclaim()
    if last:
        without = allocated()
        last[0](last[1])
        pybridge.reclaim()
        assert without - allocated() > 2**15, f"{last[1]} held nothing"
    return (before - allocated()) / row.nbytes


def check(seed, *, julia):
    """The shares that were freed of the heap's largest rows."""
    names, lines, rng, shares = set(MAIN), script(seed, julia=julia), random.Random(seed), []
    row = None
    try:
        for line in lines:
            exec(line, MAIN)
        if seed % 8:  # mostly, so that no other garbage makes up for a cure that fails
            pybridge.reclaim()
        for _ in range(ROWS):
            before = allocated()  # first, or the report's own garbage would count as freed
            row = next(iter(pybridge.report().holders), None)
            if row is None or row.nbytes < LEAST_ROW:
                break
            shares.append(cure(row, before, rng))
            assert shares[-1] >= 0.9, f"the cure freed {shares[-1]:.0%}"
    except Exception as error:
        error.add_note("\n".join([f"seed {seed}, row {len(shares)}: {row}", *lines]))
        raise
    finally:
        _clear(names, julia=julia)
    return shares


def _clear(names, *, julia):
    """Leave nothing for the next heap, not even a cycle that no collector sees."""
    for x in gc.get_objects():
        if type(x) in (torch.Tensor, torch.nn.Parameter) and x.is_leaf:
            x.grad = None
            (x._backward_hooks or {}).clear()
        elif issubclass(type(x), (torch.nn.Module, MAIN["Box"], MAIN["Keeping"]._backward_cls)):
            vars(x).clear()
    for holder in (MAIN["json"], MAIN["Log"]):
        for name in [name for name in vars(holder) if name.startswith("part")]:
            delattr(holder, name)
    for name in set(MAIN) - names:
        del MAIN[name]
    sys.last_value = None
    if julia:
        pybridge.seval(JULIA_RESET)
    gc.collect()


def run(seeds, *, julia=False):
    """The shares freed, for each heap."""
    torch.set_num_threads(1)
    exec(PRELUDE, MAIN)
    exec("checkpoint(abs, leaf(), use_reentrant=False)", MAIN)  # which imports much
    if julia:
        pybridge.seval(f"const KEPT = []; {JULIA_RESET}")
        pybridge.seval('rule(x, dx, s; lr) = (get!(() -> zero(x), s, "sum") .+= dx; nothing)')
    pybridge.report()  # the first imports modules, which would count against its cure
    pybridge.reclaim()
    gc.freeze()  # so that a report and a collection see only the heap
    exec("class Log: ...", MAIN)
    return [check(seed, julia=julia) for seed in seeds]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("seeds", help="such as 0:500")
    parser.add_argument("--julia", action="store_true", help="with holders in Julia too")
    options = parser.parse_args()
    heaps = run(range(*map(int, options.seeds.split(":"))), julia=options.julia)
    rows = [share for shares in heaps for share in shares]
    print(f"{sum(map(bool, heaps))} heaps, {len(rows)} rows; the least freed is {min(rows):.1%}")
