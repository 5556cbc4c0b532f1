"""Code that is typed for an Array says how to call it, wherever that would help."""

import numpy
import pytest
import torch

from pybridge import JuliaError, seval

M = torch.arange(6.0).view(2, 3)
TOTAL = "(A::Matrix{Float32}) -> sum(A)"


def message(code, *args, **keywords):
    with pytest.raises(JuliaError) as caught:
        seval(code)(*args, **keywords)
    assert caught.value.type in ("MethodError", "TypeError")
    return str(caught.value)


@pytest.mark.parametrize(
    ("f", "argument", "advice", "cured"),
    [
        (TOTAL, "x", "argument 1, pass the copy `Array(x)`", "Array(x)"),
        ("(v::Vector) -> sum(v)", "vec(x)", "`Array(x)`", "Array(vec(x))"),
        ("(A::Array) -> sum(A)", "view(x, :, 1:2)", "`Array(x)`", "Array(view(x, :, 1:2))"),
        (TOTAL, "x'", "`Array(x)`", "Array(x')"),
        (TOTAL, "PyBridge.TorchArray(x)", "`Array(x)`", "Array(PyBridge.TorchArray(x))"),
        ("(A::typeof(ones(Float32, 1, 1)')) -> sum(A)", "x'", "`Array(x)'`", "Array(x)'"),
        ("(A::Matrix{Float64}) -> sum(A)", "x", "`Array{Float64}(x)`", "Array{Float64}(x)"),
        ("(t::Tuple{Int, Matrix}) -> sum(t[2])", "(1, x)", "each array in", "(1, Array(x))"),
        (
            "(t::@NamedTuple{a::Matrix{Float32}}) -> sum(t.a)",
            "(; a = x)",
            "each",
            "(; a = Array(x))",
        ),
        (
            "(v::Vector{<:Matrix}) -> sum(v[1])",
            "Any[x]",
            "new container",
            "[Array(y) for y in Any[x]]",
        ),
        ("(A::Matrix; k = 1) -> k * sum(A)", "x; k = 1", "`Array(x)`", "Array(x); k = 1"),
        ("(; w::Matrix) -> sum(w)", "; w = x", "keyword w, pass the copy", "; w = Array(x)"),
        (
            "(; w::Tuple{Matrix}) -> sum(w[1])",
            "; w = (x,)",
            "in the keyword w",
            "; w = (Array(x),)",
        ),
        ("A -> sum(A::Matrix{Float32})", "x", "`Array(x)`", "Array(x)"),
        ("(a::PyBridge.Handle, b::Matrix) -> sum(b)", "x, x", "For argument 2,", "x, Array(x)"),
        (
            "(a::Array, n, b::Array) -> sum(b)",
            "x, 1, x",
            "1 and argument 3",
            "Array(x), 1, Array(x)",
        ),
    ],
)
def test_the_cure_is_named_and_works(f, argument, advice, cured):
    assert advice in message(f"x -> ({f})({argument})", M)
    assert seval(f"x -> ({f})({cured})")(M) == 15


@pytest.mark.parametrize("tensor", [M, M.t(), M.numpy(), numpy.broadcast_to(M.numpy(), (2, 3))])
def test_every_kind_of_handle_has_it(tensor):
    assert "`Array(x)`" in message(TOTAL, tensor)


def test_a_struct_with_a_typed_field_has_it():
    seval("struct HoldsAMatrix{T}; A::Matrix{T} end")
    assert "`Array(x)`" in message("HoldsAMatrix", M)


def test_julia_itself_shows_it():
    shown = seval(f"x -> try ({TOTAL})(x) catch err; release!(x); sprint(showerror, err) end")(M)
    assert "`Array(x)`" in shown


@pytest.mark.parametrize(
    "code",
    [
        "(v::Vector) -> v",
        "(s::String) -> s",
        "(A::Matrix{String}) -> A",
        "(A::Matrix, n) -> A",
        "x -> ((A::Matrix, n::Int) -> A)(x, 1.5)",
        "x -> ((A::Matrix; k) -> A)(x; other = 1)",
        "x -> x::Vector",
        "x -> ((A::Matrix) -> A)(ones(2, 2)')",
    ],
)
def test_nothing_is_said_where_a_copy_would_not_help(code):
    assert "pass the copy" not in message(code, M)
