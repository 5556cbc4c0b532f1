"""Calling Julia from Python."""

import collections
import pickle
import threading
import traceback
import types

import numpy
import pytest
import torch

import pybridge
from pybridge import JuliaError, seval


@pytest.mark.parametrize(
    ("value", "julia_type"),
    [
        (None, "Nothing"),
        (True, "Bool"),
        (-3, "Int64"),
        (2**63, "BigInt"),
        (-(10**30), "BigInt"),
        (0.1, "Float64"),
        (1 - 2j, "ComplexF64"),
        ('$x "größe"\0\\', "String"),
        ((1, "a"), "Tuple{Int64, String}"),
        ([1, [2.5, None]], "Vector{Any}"),
        ([], "Vector{Any}"),
        ({"a": 1, (2, 3): [4]}, "Dict{Any, Any}"),
    ],
)
def test_plain_values_round_trip(value, julia_type):
    back, name = seval("x -> (x, string(typeof(x)))")(value)
    assert (back, type(back), name) == (value, type(value), julia_type)


def test_numpy_scalars_are_numbers():
    assert seval("+")(numpy.float32(0.5), numpy.int8(2), numpy.True_) == 3.5


NUMPY_SCALARS = [
    (numpy.float16(0.1), "Float16(0.1)"),
    (numpy.float32(0.1), "0.1f0"),
    (numpy.float32("-inf"), "-Inf32"),
    (numpy.float64(0.1), "0.1"),
    *((numpy.dtype(f"int{n}").type(-(2 ** (n - 1))), f"typemin(Int{n})") for n in (8, 16, 32, 64)),
    *((numpy.dtype(f"uint{n}").type(2**n - 1), f"typemax(UInt{n})") for n in (8, 16, 32, 64)),
    (numpy.longlong(3), "3"),
    (numpy.True_, "true"),
    (numpy.complex64(0.1 - 2j), "0.1f0 - 2f0im"),
    (numpy.complex128(0.1 - 2j), "0.1 - 2.0im"),
]


@pytest.mark.parametrize(("scalar", "expected"), NUMPY_SCALARS)
def test_a_numpy_scalar_keeps_its_type_by_every_way_in(scalar, expected):
    ways = seval(f"""(x, (inner,), table, get, array; named) -> map(y -> y === {expected}, (
        x, inner, table["a"][1], named, get(), get(2)[2], first(array.flat), array.flat[0]))""")
    holder = types.SimpleNamespace(flat=[scalar])

    def get(count=0):
        return (scalar,) * count or scalar

    assert ways(scalar, (scalar,), {"a": [scalar]}, get, holder, named=scalar) == (True,) * 8


@pytest.mark.parametrize("scalar", [numpy.longdouble(1) / 3, numpy.timedelta64(3, "ns")])
def test_a_numpy_scalar_that_julia_has_no_type_for_stays_itself(scalar):
    assert seval("identity")(scalar) is scalar


def test_symbols_and_named_tuples_round_trip():
    result = seval("(; kind = :adam, rate = 0.5)")
    assert (result.kind, result[1]) == ("adam", 0.5)
    assert seval("x -> x === (; kind = :adam, rate = 0.5)")(result)
    assert seval("p -> p.y")(collections.namedtuple("Point", "x y")(1, 2)) == 2


def test_other_values_are_opaque_and_round_trip():
    box = seval("Ref(1 // 3)")
    assert seval("(a, b) -> a === b && a[] == 1 // 3")(box, seval("identity")(box))
    assert "1//3" in repr(box)


def test_a_dropped_julia_value_is_collected():
    box, watch = seval("let box = Ref(1); (box, WeakRef(box)) end")
    is_gone = seval("watch -> (GC.gc(); GC.gc(); watch.value === nothing)")
    assert not is_gone(watch)
    del box
    assert is_gone(watch)


def test_python_objects_keep_their_identity():
    model = torch.nn.Linear(1, 1)
    assert seval("identity")(model) is model
    assert seval("m -> m.weight")(model) is model.weight
    assert seval("identity")(torch.Tensor) is torch.Tensor


def test_callables_and_keywords():
    assert seval("(f; by) -> f(2; scale = by) + 1")(lambda x, scale: x * scale, by=10) == 21
    assert seval("f -> sum(borrow(f([1.0, 2.0])))")(torch.square) == 5


def test_definitions_last_and_can_be_replaced():
    seval('const math = PyBridge.pyimport("math"); version() = 1')
    version = seval("version")
    seval("version() = math.floor(2.5)")
    assert version() == 2


def test_include(tmp_path):
    script = tmp_path / 'a $b "é".jl'
    script.write_text("included(x) = 2x\nbroken() = error(1)\nincluded\n")
    assert pybridge.include(script)(4) == 8
    with pytest.raises(JuliaError) as caught:
        seval("broken")()
    assert f"{script.name}:2" in caught.value.stack
    with pytest.raises(FileNotFoundError, match=r"missing\.jl"):
        pybridge.include(tmp_path / "missing.jl")
    with pytest.raises(TypeError, match="use include"):
        seval(script)


def test_julia_errors_keep_type_text_and_stack():
    seval("@noinline inner_root(x) = sqrt(x)")
    with pytest.raises(JuliaError) as caught:
        seval("x -> inner_root(x) + 1")(-1.0)
    error = caught.value
    assert error.type == "DomainError"
    assert "-1.0" in error.message
    assert "inner_root" in error.stack
    assert "inner_root" in str(error)
    assert seval("e -> e.val")(error.exception) == -1
    assert str(pickle.loads(pickle.dumps(error))) == str(error)


@pytest.mark.parametrize(
    ("code", "julia_type"),
    [
        ("1 +* (", "ParseError"),
        ("no_such_name", "UndefVarError"),
        ("throw(3)", "Int64"),
        ("bottomless(n) = bottomless(n + 1) + 1; bottomless(1)", "StackOverflowError"),
    ],
)
def test_julia_survives_bad_code(code, julia_type):
    with pytest.raises(JuliaError) as caught:
        seval(code)
    assert caught.value.type == julia_type
    assert seval("1 + 1") == 2


def test_python_errors_come_back_through_julia_as_themselves():
    error = KeyError("mine")

    def innermost():
        raise error

    seval("@noinline go_between(f) = (@scope f()) + 1")
    with pytest.raises(KeyError) as caught:
        seval("go_between")(innermost)
    assert caught.value is error
    shown = "".join(traceback.format_exception(error))
    assert "in innermost" in shown
    assert "go_between" in shown


def test_an_interrupt_crosses_both_ways():
    def interrupted():
        raise KeyboardInterrupt

    assert seval("f -> try f() catch err; err isa InterruptException end")(interrupted)
    with pytest.raises(KeyboardInterrupt):
        seval("f -> f()")(interrupted)


def test_a_container_that_holds_itself_is_refused():
    loop = []
    loop += [loop, loop]
    with pytest.raises(JuliaError, match="contains itself"):
        seval("identity")(loop)
    with pytest.raises(JuliaError, match="contains itself"):
        seval("let v = []; push!(v, v, v) end")


def test_another_thread_may_call():
    function, results = seval("identity"), []

    def work():
        results.append(function(1))

    thread = threading.Thread(target=work, daemon=True)
    thread.start()
    thread.join(60)
    assert results == [1]
