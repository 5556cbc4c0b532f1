"""Python's copies and pickles of what Julia returns, and the names of what pybridge returns."""

import copy
import inspect
import pickle
import typing

import numpy
import pytest
import torch
from children import run_warm

import pybridge
from pybridge import seval


def reloaded(value):
    return pickle.loads(pickle.dumps(value))


@pytest.mark.parametrize("duplicate", [copy.deepcopy, reloaded])
def test_a_julia_value_is_duplicated(duplicate):
    box = seval("Ref(([0xff, 0x00, 0xc3], 1 // 3))")
    twin = duplicate(box)
    assert seval("(a, b) -> a[] == b[] && a[][1] !== b[][1]")(box, twin)
    assert duplicate(seval("let k = 3; x -> k * x end"))(2) == 6
    assert duplicate(seval("(x; k = 1) -> k * x"))(2, k=4) == 8


def test_a_deep_copy_keeps_what_is_shared_and_shares_functions():
    a, b, count = seval("let v = [0]; (Ref(v), Some(v), () -> v[1] += 1) end")
    twins = copy.deepcopy((a, b, count))
    assert seval("(a, b) -> a[] === b.value")(*twins[:2])
    assert (count(), twins[2]()) == (1, 2)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, pickle.dumps])
def test_a_value_that_holds_a_python_object_is_refused(duplicate):
    with pytest.raises(TypeError, match="cannot copy or serialize a Python object"):
        duplicate(seval('Ref(PyBridge.pyimport("math"))'))


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, reloaded])
def test_a_named_tuple_keeps_its_class(duplicate):
    result = seval("(a = (; b = [1, 2]), kind = :adam)")
    twin = duplicate(duplicate(result))
    assert type(twin) is type(result) and twin.a.b.tolist() == [1, 2] and twin.kind == "adam"


def test_pickles_load_in_another_process(tmp_path):
    seval("pickled_cube(x) = x .^ 3")
    cube = pybridge.differentiable(seval("pickled_cube"), seval("(dy, x) -> (3 .* dy .* x .^ 2,)"))
    torch.save(seval("(loss = 0.5, x = [1, 2])"), tmp_path / "result")
    torch.save(cube, tmp_path / "cube")
    code = """
        import pickle, sys, pytest, torch, pybridge

        load = lambda name: torch.load(f"{sys.argv[1]}/{name}", weights_only=False)
        result = pickle.loads(pickle.dumps(load("result")))
        assert (result.loss, result.x.tolist()) == (0.5, [1, 2])
        assert not pybridge._gate.is_connected()
        with pytest.raises(pickle.UnpicklingError, match="(?s)define the functions.*pickled_cube"):
            load("cube")
        pybridge.seval("pickled_cube(x) = x .^ 3")
        assert torch.func.grad(lambda x: load("cube")(x).sum())(torch.tensor([2.0])) == 12
    """
    run_warm(code, tmp_path)


def own_classes(annotation):
    if getattr(annotation, "__module__", "").startswith("pybridge") and inspect.isclass(annotation):
        yield annotation
    for part in typing.get_args(annotation):
        yield from own_classes(part)


@pytest.mark.no_julia
def test_what_is_returned_can_be_imported():
    public = {name: getattr(pybridge, name) for name in pybridge.__all__}
    scope, returned = {"numpy": numpy, "torch": torch, **public}, set()
    for value in public.values():
        members = vars(value) if inspect.isclass(value) else {"": value}
        hints = list(inspect.get_annotations(value).values()) if inspect.isclass(value) else []
        for name, member in members.items():
            function = getattr(member, "fget", member)
            if inspect.isfunction(function) and not name.startswith("_"):
                hints.append(function.__annotations__.get("return"))
        for hint in hints:
            returned.update(own_classes(eval(hint, scope) if isinstance(hint, str) else hint))
    assert {pybridge.Holder, pybridge.Reclaimed, pybridge.JuliaOperation} <= returned
    assert returned <= {*public.values()}
