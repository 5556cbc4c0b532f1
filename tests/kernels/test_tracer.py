"""A function in a `TorchArray`'s broadcast does what it would on an `Array`, or is refused."""

import math

import pytest
import torch

from pybridge import JuliaError, seval

VALUES = [0.5, -1.5, 5.5, 0.0, -0.0, 1e30, math.inf, math.nan]

DEFINITIONS = """
module Traceable
using Random
import PyBridge

rate = 0.25
options = Dict{String, Any}("lr" => 2)
const GENERATOR, LOG = Xoshiro(0), Float32[]
calls = 0

cleaned(g::AbstractFloat) = isfinite(g) ? g : zero(g)
cleaned(g) = g
notched(g::Float32) = 5 < g < 6 ? 0f0 : g
notched(g::Real) = g
mixed(a::T, b::T) where {T <: AbstractFloat} = a - b
mixed(a, b) = a + b
typed(g::T) where {T} = T === Float32 ? g + eps(T) : -g
declared(g; by = 2)::Float64 = by * g

struct Scale{T}
    by::T
end
(s::Scale{Float32})(g) = s.by * g
(s::Scale)(g) = g

function summed(g)
    total = 0f0
    foreach(k -> total += k * g, (1, 2))
    return total
end

struct Call # one type for every case, so that the broadcast compiles once
    f::Any
end
(call::Call)(g) = call.f(g)

on_array(f, x) = Float64[f(g) for g in x]
on_torch_array(f, x) = Float64.(Array(Call(f).(PyBridge.TorchArray(x))))
end
"""


@pytest.fixture(scope="module")
def inside():
    seval(DEFINITIONS)
    return lambda code: seval(f"@eval Traceable {code}")


@pytest.mark.parametrize(
    "code",
    [
        "cleaned",
        "notched",
        "notched ∘ abs",
        "g -> sum(cleaned, (g, 2g))",
        "g -> mixed(g, 1f0) + mixed(g, 1.0)",
        "typed",
        "g -> g isa AbstractFloat ? 2g : g",
        "g -> eltype(g) == Float32 && sizeof(g) == 4 ? 2g : g",
        "g -> g === nothing ? 0f0 : g",
        "g -> declared(g; by = 3)",
        "g -> Scale(g)(2f0)",
        "g -> (h -> h * g)(g)",
        "g -> (; a = g, b = 1).a .* 2",
        "summed",
        "g -> sum([g, 2g]) + maximum([abs(g), 1f0])",
        "g -> abs(convert(ComplexF64, g) + ComplexF32(g, 1))",
        "g -> clamp(round(g; digits = 1), -1, 1)",
        "g -> rate * g",
        "g -> cospi(rate) * rate^3 * log(rate) * g",
        'g -> options["lr"] * g + get(options, "decay", 0.5)',
        "let r = Ref(3), v = [1.0, 2.0]; g -> r[] * g + v[2] end",
        "g -> evalpoly(g, (1, 0, 0.5f0))",
        "g -> isequal(g, -0f0) + isequal(g, g) + 2(Float16(g * 4096) >= 2049)",
    ],
)
def test_it_gives_what_julia_gives(inside, code):
    f, x = inside(code), torch.tensor(VALUES)
    expected, found = (inside(way)(f, x) for way in ("on_array", "on_torch_array"))
    torch.testing.assert_close(found, expected, equal_nan=True)


@pytest.mark.parametrize(
    ("code", "reason"),
    [
        ("let own = Xoshiro(0); g -> rand(own) < 0.001 ? 0f0 : g end", "random"),
        ("g -> rand(GENERATOR) < 0.001 ? 0f0 : g", "random"),
        ("g -> rand(RandomDevice()) < 0.001 ? 0f0 : g", "random"),
        ("g -> g > 1f6 ? rand(Float32) : g", "random"),
        ("g -> (global calls += 1; g)", "may not write"),
        ("let n = 0; g -> (isnan(g) && (n += 1); g) end", "may not write"),
        ("let n = Ref(0); g -> (n[] = 1; g) end", "may not write"),
        ("g -> (push!(LOG, 1); g)", "may not write"),
        ('g -> (options["lr"] = 0; g)', "may not write"),
        ('g -> (isnan(g) && println("NaN"); g)', "may not write|`try`"),
        ("g -> time() > 0 ? g : -g", "not plain Julia"),
        ("g -> g === NaN32 ? 0f0 : g", "`===`"),
        ("g -> try sqrt(g) catch; 0f0 end", "`try`"),
        ("g -> count_ones(reinterpret(UInt32, g)) == 0 ? 1f0 : g", "instruction `ctpop_int`"),
    ],
)
def test_what_it_cannot_follow_is_refused_before_it_happens(inside, code, reason):
    with pytest.raises(JuliaError, match=f"cannot broadcast .*({reason})"):
        inside("on_torch_array")(inside(code), torch.tensor(VALUES))
    assert inside('(calls, length(LOG), options["lr"], GENERATOR == Xoshiro(0))') == (0, 0, 2, True)


def test_a_new_method_or_a_new_value_counts_at_once(inside):
    f, x = inside("changing(g) = rate * g"), torch.ones(1)
    assert inside("on_torch_array")(f, x) == 0.25
    inside("changing(g::Float32) = -rate * g")
    assert inside("on_torch_array")(f, x) == -0.25
