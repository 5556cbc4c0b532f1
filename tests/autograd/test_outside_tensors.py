"""A tensor that needs a gradient and is no argument of a Julia function is never dropped."""

import collections
import functools
import sys
import types
import weakref

import pytest
import torch
from torch import nn

import pybridge
from pybridge import differentiable, seval

REFUSAL = r"shape \(1,( 1)?\) that needs a gradient.*Pass it as an argument"


class Slotted:
    __slots__ = ("scale",)

    def __init__(self, scale):
        self.scale = scale


def with_property(scale):
    return type("Holder", (), {"scale": property(lambda _: scale * 1)})()


def linear(scale):
    layer = nn.Linear(1, 1, bias=False)
    layer.weight = nn.Parameter(scale.detach().view(1, 1), scale.requires_grad)
    return layer


def traced(scale):
    return torch.jit.trace(linear(scale), torch.ones(1))


def namespace(scale):
    return types.SimpleNamespace(scale=scale)


# What holds the tensor, and how Julia gets its value.
HOLDERS = {
    "namespace": (namespace, "borrow(c.scale)"),
    "slots": (Slotted, "borrow(c.scale)"),
    "property": (with_property, "borrow(c.scale)"),
    "nested": (lambda s: [{"a": namespace(Slotted(s))}], 'borrow(c[1]["a"].scale.scale)'),
    "closure": (lambda s: lambda: s, "borrow(c())"),
    "partial": (lambda s: functools.partial(torch.mul, other=s), "borrow(c(ones(Float32, 1)))"),
    "set": (lambda s: {s}, "borrow(first(c))"),
    "deque": (lambda s: collections.deque([s]), "borrow(c[0])"),
    "key": (lambda s: {s: 1}, "first(keys(c))"),
    "weak reference": (weakref.ref, "borrow(c())"),
    "module": (linear, "borrow(c(ones(Float32, 1)))"),
    "module's weight": (linear, "vec(borrow(c.weight))"),
    "TorchScript": (traced, "borrow(c(ones(Float32, 1)))"),
    "TorchFunction": (linear, "PyBridge.TorchFunction(c)(ones(Float32, 1))"),
    "item": (namespace, "Float32(c.scale.item())"),
    "data": (namespace, "borrow(c.scale.data)"),
    "convert": (namespace, "convert(Vector{Float32}, c.scale)"),
    "TorchArray": (namespace, "Array(PyBridge.TorchArray(c.scale))"),
    "Julia value": (lambda s: seval("s -> Ref(keep(s))")(s), "c[]"),
}


def scaled_by(value):
    return differentiable(
        seval(f"(x, c) -> x .* {value}"), seval(f"(dy, x, c) -> (dy .* {value}, nothing)")
    )


def leaf(value):
    return torch.tensor([value], requires_grad=True)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize(("hold", "value"), HOLDERS.values(), ids=HOLDERS)
def test_it_is_refused_until_it_is_a_constant(hold, value):
    f, x, scale = scaled_by(value), leaf(2.0), leaf(3.0)
    holder = hold(scale)
    for argument in (x, x.detach()):
        with pytest.raises(TypeError, match=REFUSAL):
            f(argument, holder)
    with torch.no_grad():
        assert f(x, holder).item() == 6
    constant = scale.detach()
    f(x, hold(constant)).backward()
    assert x.grad.item() == 3 and torch.is_grad_enabled()
    assert not torch.overrides.has_torch_function((x,))


def test_a_keyword_a_global_and_a_julia_closure_are_no_way_round():
    x, scale = leaf(2.0), leaf(3.0)
    with pytest.raises(TypeError, match=REFUSAL):
        differentiable(seval("(x; c) -> x .* borrow(c.scale)"))(x.detach(), c=namespace(scale))
    sys.modules[__name__].SCALE = scale
    with pytest.raises(TypeError, match=REFUSAL):
        scaled_by(f'borrow(PyBridge.pyimport("{__name__}").SCALE)')(x, None)
    closure = seval("s -> (keep(s); x -> x .* s)")(scale)
    with pytest.raises(TypeError, match=REFUSAL):
        differentiable(closure)(x.detach())


def test_an_argument_that_is_also_inside_an_object_is_refused():
    x = leaf(2.0)
    with pytest.raises(TypeError, match=REFUSAL):
        scaled_by("borrow(c.scale)")(x, namespace(x))


def test_it_is_refused_under_torch_func():
    f = scaled_by("c.scale.item()")
    with pytest.raises(TypeError, match=REFUSAL):
        torch.func.grad(lambda s: (f(torch.ones(1), namespace(s)) + s).sum())(torch.ones(1))


@torch.enable_grad()
def own_gradient():
    v = torch.full((1,), 1.5).requires_grad_()
    return torch.autograd.grad(v.square().sum(), v)[0]


@pytest.mark.parametrize(
    ("holder", "value"),
    [
        (types.SimpleNamespace(unused=leaf(1.0), n=3), "c.n"),
        (nn.Linear(3, 1), "c.weight.size(1) * c.weight.shape[0]"),
        (torch.no_grad()(functools.partial(linear(leaf(3.0)), torch.ones(1))), "borrow(c())"),
        (own_gradient, "borrow(c())"),
    ],
    ids=["unused", "its shape", "under no_grad", "made inside"],
)
def test_what_loses_no_gradient_is_allowed(holder, value):
    x = leaf(2.0)
    y = scaled_by(value)(x, holder)
    y.backward()
    assert (y.item(), x.grad.item()) == (6, 3)


def test_an_error_in_the_function_leaves_torch_as_it_was():
    x = leaf(2.0)
    with pytest.raises(pybridge.JuliaError, match="no good"):
        scaled_by('error("no good")')(x, None)
    assert torch.is_grad_enabled() and not torch.overrides.has_torch_function((x,))


@pytest.mark.slow
def test_a_compiled_kernel_runs_while_tensors_are_watched():
    f = seval("x -> sqrt.(x .* x .+ 9f0) .* 2f0 .- x")
    x = torch.full((2**17,), 4.0, requires_grad=True)
    y = differentiable(seval("f -> x -> f(PyBridge.TorchArray(x))")(f), seval("(dy, x) -> (dy,)"))(
        x
    )
    assert y.unique().tolist() == [6]
