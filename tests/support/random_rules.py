"""Random update rules, as Julia code. A seed always gives the same one.

Each operation has one right result in IEEE arithmetic, and reductions and products are taken of
small whole numbers, in which order does not matter. So every mode must agree with plain Julia
exactly, however much the rule branches and rounds. What can only be near, such as `exp`, is stored
and not read again.
"""

import random
from typing import NamedTuple

HELPERS = """
using LinearAlgebra, Statistics
whole(a) = isnan(a) ? 0.0f0 : Float32(round(clamp(2a, -3, 3)))
finite(a::AbstractFloat) = isfinite(a) ? a : zero(a)
finite(a) = a
agreeing(a, b) = a * b > 0 ? a : a * b < 0 ? -b : zero(a)
quantised(a) = round(Int8, isnan(a) ? 0.0f0 : clamp(16a, -127, 127))
function scrambled(a::Float32)
    bits = reinterpret(UInt32, isnan(a) ? 0.0f0 : a)
    bits = xor(bits, bits >> 7) * 0x9e3779b1 + bits << 3
    return Int32((bits >>> 20 | 0x01) ÷ 3) - (bits % Int8) >> 2
end
function by_width(a::T) where {T}
    T === Float64 && return a + 1
    return sizeof(a) == 2 ? -a : 2a
end
"""

BITS = {"Float16": 16, "BFloat16": 16, "Float32": 32, "Float64": 64}


class Rule(NamedTuple):
    code: str
    stored: str  # the type of the weights
    seen: str  # and the type in which the rule gets them


class Term(NamedTuple):
    code: str
    type: str


def cast(term, type):
    """Through Float32, where torch rounds twice or Julia has no conversion."""
    if term.type == type:
        return term
    if BITS[type] == 16 and term.type != "Float32":
        term = cast(term, "Float32")
    return Term(f"{type}.({term.code})", type)


def alike(a, b):
    type = max(a.type, b.type, key=BITS.get)
    return cast(a, type), cast(b, type)


class Writer:
    def __init__(self, seed, types):
        self.random, self.types = random.Random(seed), types
        self.pick = self.random.choice
        self.stored = self.pick(["Float32", "Float32", "Float64", "Float16", "Float16", "BFloat16"])
        is_narrow = self.stored in types and self.random.random() < 0.6
        self.seen = self.stored if is_narrow or BITS[self.stored] > 16 else "Float32"
        self.arrays = {"x": self.seen, "dx": self.seen}
        self.arrays |= {name: self.pick([self.seen, self.seen, *types]) for name in "ab"}

    def array(self, index="{}"):
        name = self.pick(list(self.arrays))
        return Term(index.format(name), self.arrays[name])

    def number(self, type):
        value = self.pick(["0.9", "0.1", "0.5", "-0.3", "1.0", "0.0", "3.0", "0.001"])
        return f"{type}({value}f0)"

    def term(self, depth=2, index="{}"):
        if not depth or self.random.random() < 0.15:
            return self.array(index)
        a, b = self.term(depth - 1, index), self.term(depth - 1, index)
        if {a.type, b.type} == {"Float16", "BFloat16"}:
            a, b = alike(a, b)
        wider, k = max(a.type, b.type, key=BITS.get), self.number(a.type)
        c, d = alike(a, b)
        x, y = a.code, b.code
        # A kernel would keep this product in Float32, which `test_narrowing.py` holds it to.
        widened = cast(a, "Float64").code if a.type == "Float32" else x
        return self.pick(
            [
                *(Term(f"({x} .{op} {y})", wider) for op in "+-+-*"),
                Term(f"({k} .* {x} .+ {y})", wider),
                Term(f"(0.1 .* {widened})", "Float64"),
                Term(f"(({x} .+ {y}) .- {x})", wider),
                Term(f"({x} ./ 4 .+ state_t)", a.type),
                Term(f"{self.pick(['max', 'min'])}.({x}, {y})", wider),
                Term(f"{self.pick(['abs', 'abs2', 'sign', 'round', 'floor'])}.({x})", a.type),
                Term(f"{self.pick(['finite', 'by_width', 'identity', '(-)'])}.({x})", a.type),
                Term(f"clamp.({x}, -2, 2)", a.type),
                Term(
                    f"ifelse.({x} .{self.pick(['<', '>=', '=='])} {k}, {c.code}, {d.code})", wider
                ),
                Term(f"(({x} .> 0) .* {y})", b.type),
                Term(f"agreeing.({c.code}, {d.code})", wider),
                cast(cast(a, self.pick(self.types)), a.type),
                cast(a, self.pick(self.types)),
            ]
        )

    def store(self, target, term, op=""):
        """Julia converts as it stores, so the cast is spelt out only where `cast` has a reason."""
        if BITS[target.type] == 16 and term.type not in (target.type, "Float32"):
            term = cast(term, "Float32")
        return f"{target.code} .{op}= {term.code}"

    def update(self):
        return self.store(self.array(), self.term(), self.pick(["", "+", "-"]))

    def copy(self):
        return self.store(self.array(), self.array())

    def temporary(self):
        term = self.term(self.pick([0, 2]))
        name = f"t{len(self.arrays)}"
        self.arrays[name] = term.type
        return f"{name} = copy({term.code})"

    def swap(self):
        a, b = self.array(), self.array()
        old = Term("old", a.type)
        return f"let old = copy({a.code}); {self.store(a, b)}; {self.store(b, old)} end"

    def remember(self):
        """The old value is kept, and then overwritten, as by heavy-ball momentum."""
        a, b, change = self.array(), self.array(), self.term(1)
        lines = self.store(b, a), self.store(a, Term("change", change.type), "+")
        return f"let change = copy({change.code}); {'; '.join(lines)} end"

    def view(self):
        target, source = self.pick(
            [
                ("view({}, 2:n, :)", "view({}, 1:(n - 1), :)"),
                ("view({}, :, 1:(n - 1))", "view({}, :, 2:n)"),
                ("view({}, :, 2)", "view({}, 3, :)"),
                ("view(vec({}), 2:(n * n))", "view(vec({}), 1:(n * n - 1))"),
                ("view(vec({}), 4:(n * n))", "view(vec({}), 4:(n * n))"),
                ("view({}, 1:2:n, :)", "{}[1:2:n, 1:1]"),
                ("{}", "transpose({})"),
                ("transpose({})", "{}"),
            ]
        )
        return self.store(self.array(target), self.term(1, source))

    def whole(self):
        return f"whole.({self.term(1).code})"

    def reduction(self):
        w, dims = self.whole(), self.pick([1, 2])
        value = self.pick(
            [
                f"sum({w})",
                f"maximum({w})",
                f"Float32(count(>(0), {w}))",
                f"dot({w}, {self.whole()})",
                f"sum(abs2, {w}; dims = {dims})",
                f"minimum({w}; dims = {dims})",
            ]
        )
        return self.store(self.array(), Term(f"{value} ./ 1024", "Float32"), "+")

    def product(self):
        a, b = self.whole(), self.whole()
        k = self.pick([0, 1, 2])
        value = self.pick(
            [
                f"({a} * {b})",
                f"({a}' * {b} + 2I)",
                f"({a} * {b}[:, 1])",
                f"mul!({self.whole()}, {a}, {b}', 2, {k})",
                f"axpby!(Float32({k}), {a}, 2f0, {b})",
            ]
        )
        return self.store(self.array(), Term(f"{value} ./ 64", "Float32"), "-")

    def integers(self):
        a, w = cast(self.term(1), "Float32").code, self.whole()
        value = self.pick(
            [
                f"quantised.({a}) ./ 16f0",
                f"mod.(quantised.({a}), 5) .* 0.5f0",
                f"scrambled.({a}) ./ 1024f0",
                f"reinterpret.(Float32, reinterpret(UInt32, {w} ./ 1.25f0) .& 0xfff00000)",
            ]
        )
        return self.store(self.array(), Term(value, "Float32"), "+")

    def structure(self):
        a, b = self.whole(), self.whole()
        value = self.pick(
            [
                f"Diagonal({a}[:, 1]) * {b}",
                f"Symmetric({a}) * {b}",
                f"{a} * UpperTriangular({b})",
                f"diag({a}) .* tr({b})",
                f"{a}[end:-1:1, :] .- reverse({b}; dims = 2)",
                f"round.(size(x, 1) .* mean({a}; dims = {self.pick([1, 2])}))",
                f"(zeros(Float32, size(x)) .+= {a}) * Matrix(I, size(x)) .+ {b}",
            ]
        )
        return self.store(self.array(), Term(f"({value}) ./ 64", "Float32"), "-")

    def factorisation(self):
        """Of a matrix that is far from singular, and rounded back to the whole numbers it gives."""
        a, b = self.whole(), self.whole()
        value = self.pick(
            [
                "(F = svd(S); F.U * Diagonal(F.S) * F.Vt)",
                "(F = eigen(S); F.vectors * Diagonal(F.values) * F.vectors')",
                "(F = qr(S); F.Q * F.R)",
                "(U = cholesky(S).U; U' * U)",
                "inv(S) * (S * W)",
                "S \\ (S * W)",
                "normalize(S) .* norm(S)",
            ]
        )
        start = f"W = {a}, S = {b} + {b}' + 500I"
        term = Term(f"(let {start}; round.({value}) end) ./ 512", "Float32")
        return self.store(self.array(), term, "+")

    def replace(self):
        name = self.pick("ab")
        value = cast(self.term(), self.arrays[name])
        return f'{name} = state["{name}"] = copy({value.code})'

    def sometimes(self):
        return f"isodd(state_t) && ({self.update()})"

    def near(self):
        a, b = (term.code for term in alike(self.term(1), self.term(1)))
        form = self.pick(
            ["sqrt.(abs.({}))", "tanh.({})", "exp.(.-abs.({}))", "{} ./ (abs.({}) .+ 1)"]
        )
        return f'state["near"] = {form.format(a, b)}'

    def rule(self):
        first = [f'{n} = get!(() -> copy({self.cast_x(n)}), state, "{n}")' for n in "ab"]
        kinds = [self.update] * 4 + [self.copy, self.temporary, self.swap, self.remember] * 2
        kinds += [self.view, self.view, self.reduction, self.product, self.replace]
        kinds += [self.sometimes, self.near]
        body = [self.pick(kinds)() for _ in range(self.random.randint(3, 6))]
        last = self.store(Term("x", self.seen), self.term(1), "-")
        if self.random.random() < 0.6:
            body.append(self.pick([self.integers, self.structure, self.factorisation])())
        count = 'state_t = state["t"] = get(state, "t", 0) + 1'
        if any("view(" in line for line in body):  # One that sees no size may be traced in bundles.
            count = f"n = size(x, 1); {count}"
        lines = "\n    ".join([count, *first, *body, last, "return nothing"])
        head = f"function (x::AbstractArray{{{self.seen}}}, dx, state)"
        return Rule(f"{head}\n    {lines}\nend", self.stored, self.seen)

    def cast_x(self, name):
        return cast(Term("x" if name == "a" else "dx", self.seen), self.arrays[name]).code


def random_rule(seed, *, has_bfloat16=False):
    """Without BFloat16s.jl, bfloat16 weights always arrive as Float32."""
    return Writer(seed, [type for type in BITS if has_bfloat16 or type != "BFloat16"]).rule()
