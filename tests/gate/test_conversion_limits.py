"""Shared containers, deep recursion, and values that would lose something on the way."""

import collections
import sys

import numpy
import pytest
import torch
from children import run_julia, run_warm
from fixtures import linear_model

import pybridge
from pybridge import JuliaError, seval

Pair = collections.namedtuple("Pair", "left right")
LEVELS = 60  # so that a walk of every path would never end


def doubled(join, leaf):
    for _ in range(LEVELS):
        leaf = join(leaf)
    return leaf


def bottom(tree, key):
    for _ in range(LEVELS):
        tree = tree[key]
    return tree


@pytest.mark.parametrize(
    ("join", "keys"), [(lambda x: [x, x], (0, 1)), (lambda x: {"a": x, "b": x}, "ab")]
)
def test_shared_containers_cross_both_ways_and_stay_shared(join, keys):
    back = seval("identity")(doubled(join, torch.tensor([7.0])))
    shared = back[keys[0]] is back[keys[1]]
    assert shared and bottom(back, keys[1]).tolist() == [7]


def test_shared_immutable_values_leave_a_scope_and_cross():
    code = f"""@scope foldl(1:{LEVELS}; init = borrow(lend([7.0]))) do tree, _
        NamedTuple{{(:left, :right), Tuple{{Any, Any}}}}((tree, tree))
    end"""
    with pybridge.scope():
        leaf = bottom(seval(code), 1)
    assert leaf.tolist() == [7]


@pytest.mark.parametrize("join", [lambda x: (x, x), lambda x: Pair(x, x)])
@pytest.mark.parametrize("leaf", [1, (), [1]])
def test_tuples_that_julia_would_spell_out_are_refused(join, leaf):
    message = ""
    try:
        seval("length")(doubled(join, leaf))
    except JuliaError as error:
        message = error.message
    assert "more than 1000000 elements" in message


def test_shared_containers_as_metrics_and_as_constants():
    def loss(model, x):
        return model(x).sum(), doubled(lambda tree: [tree, tree], x.sum())

    with pybridge.Objective(linear_model(), loss) as objective:
        objective.accumulate([(torch.ones(2),), (torch.full((2,), 2.0),)])
        found = seval(f"obj -> foldl((x, _) -> x[2], 1:{LEVELS}; init = obj.metrics)")(objective)
    assert found == 3
    leaf = bottom(pybridge.to_host(doubled(lambda x: (x, x), torch.ones(1))), 0)
    assert leaf.tolist() == [1]
    scale = pybridge.differentiable(seval("(x, _) -> 2x"), seval("(dy, _...) -> (2dy, nothing)"))
    x = torch.ones(1, requires_grad=True)
    scale(x, doubled(lambda tree: [tree, tree], 1)).backward()
    assert x.grad.tolist() == [2]


def test_fresh_items_of_a_list_subclass_are_not_taken_for_each_other():
    class Fresh(list):
        def __iter__(self):
            return ([i] for i in list.__iter__(self))

    assert seval("identity")([Fresh([1]), Fresh([2]), Fresh([3])]) == [[[1]], [[2]], [[3]]]


@pytest.mark.parametrize(
    "keys", [':a => 1, "a" => 2', "0.0 => 1, -0.0 => 2", '(:a,) => 1, ("a",) => 2']
)
def test_julia_keys_that_python_takes_for_one_are_refused(keys):
    with pytest.raises(JuliaError, match="equals another in Python"):
        seval(f"Dict({keys})")


@pytest.mark.parametrize("new_key", [lambda: float("nan"), lambda: torch.ones(1)])
def test_python_keys_that_julia_takes_for_one_are_refused(new_key):
    with pytest.raises(JuliaError, match="equals another in Julia"):
        seval("length")({new_key(): 1, new_key(): 2})


@pytest.mark.parametrize(
    "use", ["f -> borrow(f())", "f -> convert(Array, f())", "f -> convert(Float64, f())"]
)
def test_a_mask_is_never_dropped(use):
    with pytest.raises(JuliaError, match="masked array"):
        seval(use)(lambda: numpy.ma.masked_equal([-9.0], -9.0))
    assert seval("sum")(numpy.ma.masked_equal([1.0, 2.0], -9.0)) == 3


def test_dump_shows_a_live_handle_and_does_not_read_a_released_one():
    live, released = seval("""x -> begin
        show_all() = sprint(dump, (x, view(x, 1:1), Ref(x)))
        show_all(), (release!(x); show_all())
    end""")(torch.full((3,), 1234.5))
    assert "1234.5" in live and "1234.5" not in released and "released" in released


@pytest.mark.parametrize("strategy", ["_share_fd_cpu_", "_share_filename_cpu_"])
def test_a_move_to_shared_memory_releases_the_handles(strategy):
    tensor, other = torch.ones(1000), torch.ones(2)
    held, unaffected = seval("(x, y) -> Ref.(keep((x, y)))")(tensor[10:], other)
    getattr(tensor.untyped_storage(), strategy)()
    with pytest.raises(JuliaError, match="moved to shared memory"):
        seval("ref -> sum(ref[])")(held)
    assert seval("(ref, x) -> sum(ref[]) + sum(x)")(unaffected, tensor) == 1002
    pybridge.release(unaffected)


def test_memory_that_is_lent_on_or_pinned_is_not_moved():
    tensor = torch.ones(1000)
    array = seval("x -> lend(x; to = :numpy)")(tensor)
    with pytest.raises(RuntimeError, match="Share a clone"):
        tensor.share_memory_()
    assert array.sum() == 1000
    del array
    with pytest.raises(RuntimeError, match="Share a clone"):
        pybridge.nogil(seval("(x, f) -> f()"))(tensor, tensor.share_memory_)
    assert tensor.share_memory_().is_shared()


@pytest.mark.slow
def test_with_no_python_half_borrowed_memory_is_not_moved():
    code = """
    using PyBridge
    t = PyBridge.pyimport("torch").ones(1000)
    h = borrow(t)
    try t.share_memory_() catch err; println(err.message) end
    println(sum(h))
    release!(h)
    println(t.share_memory_().is_shared())
    """
    # With the governor off, nothing connects the halves, as in a Python that has only torch.
    refusal, *rest = run_julia("-e", code, env={"PYBRIDGE_GOVERNOR": "off"}).stdout.splitlines()
    assert "share a clone()" in refusal and rest == ["1000.0", "true"]


def test_a_move_of_an_objectives_parameters_is_refused_and_leaves_it_working():
    with pybridge.Objective(linear_model(), lambda model, x: model(x).sum()) as objective:
        with pytest.raises(RuntimeError, match="cut this tensor off"):
            seval("obj -> obj.parameters")(objective).share_memory_()
        assert seval("(obj, x) -> obj(x)")(objective, torch.ones(2)) == 6


@pytest.mark.parametrize("limit", [sys.getrecursionlimit(), 10**6])
def test_endless_recursion_is_an_error_on_every_stack(limit):
    code = f"""
    import sys, threading, torch, pybridge
    sys.setrecursionlimit({limit})
    bounce = pybridge.seval("(f, n) -> f(n + 1)")
    descend = pybridge.seval("descend(f, n) = f(n) + descend(f, n + 1)")
    in_task = pybridge.seval("f -> fetch(@async f())")
    def again(n):
        return bounce(again, n)
    def attempts():
        for endless in (lambda: again(0), lambda: descend(lambda n: 1, 0)):
            try:
                endless()
            except (RecursionError, pybridge.JuliaError) as error:
                print(isinstance(error, RecursionError) or error.type == "StackOverflowError")
        print(bounce(abs, 1) == 2)
    attempts()
    in_task(attempts)
    threading.stack_size(2**21)
    threading.Thread(target=attempts).start()
    """
    assert run_warm(code, timeout=200).stdout.split() == ["True"] * 9
