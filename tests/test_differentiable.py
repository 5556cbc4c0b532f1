"""A Julia function inside torch's autograd, with a given pullback."""

import weakref

import pytest
import torch
from children import ROOT, run_python, run_warm
from torch.autograd import gradcheck

import pybridge
from pybridge import JuliaError, differentiable, seval
from pybridge._autograd.fingerprint import Fingerprint


def julia(f, pullback):
    return differentiable(seval(f), seval(pullback))


def leaf(*shape, dtype=torch.float64):
    return torch.randn(shape, dtype=dtype, requires_grad=True)


@pytest.fixture
def square():
    return julia("x -> x .^ 2", "(dy, x) -> (2 .* dy .* x,)")


@pytest.mark.parametrize(
    ("f", "pullback", "args"),
    [
        ("(x, w) -> w * x", "(dy, x, w) -> (w' * dy, dy * x')", (leaf(4, 3), leaf(3, 2))),
        ("(x, n) -> sum(x .^ n)", "(dy, x, n) -> (dy * n * x .^ (n - 1), nothing)", (leaf(5), 3)),
        ("x -> (sin.(x), sum(x))", "((a, b), x) -> (a .* cos.(x) .+ b,)", (leaf(2, 3).t(),)),
        ("x -> exp(x[])", "(dy, x) -> (dy * exp(x[]),)", (leaf(),)),
        ("identity", "(dy, x) -> (dy,)", (leaf(3),)),
        ("x -> x .^ 2", "(dy, x) -> (2 .* dy .* conj.(x),)", (leaf(3, dtype=torch.complex128),)),
    ],
)
def test_gradcheck(f, pullback, args):
    assert gradcheck(julia(f, pullback), args)
    assert pybridge.stats()["borrowed"] == 0


def test_gradcheck_notices_a_wrong_pullback():
    assert not gradcheck(julia("x -> x .^ 2", "(dy, x) -> (dy,)"), leaf(3), raise_exception=False)


def test_a_scalar_result_keeps_its_dtype():
    assert julia("sum", "(dy, x) -> (fill(dy, size(x)),)")(torch.ones(3)).dtype == torch.float32


def test_the_backward_pass_frees_what_was_saved(square, no_collector):
    hidden = leaf(3).sin()
    watched, total = weakref.ref(hidden.untyped_storage()), square(hidden).sum()
    del hidden
    assert watched() is not None
    total.backward()
    assert watched() is None


def test_a_write_by_julia_before_backward_is_an_error(square):
    x = leaf(3)
    y = square(x).sum()
    seval("x -> (x[2] += 1; nothing)")(x)
    with pytest.raises(RuntimeError, match="between the forward and the backward"):
        y.backward()


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.float64, torch.complex64])
@pytest.mark.parametrize("length", [2, 16, 1000])
@pytest.mark.parametrize(
    "write", [torch.neg, lambda t: 2 * t, lambda t: t.flip(0), torch.zeros_like]
)
def test_a_fingerprint_sees_ordinary_writes(dtype, length, write):
    values = torch.randn(length, generator=torch.Generator().manual_seed(0), dtype=dtype)
    fingerprint = Fingerprint([values])
    fingerprint.check([values.clone()])
    with pytest.raises(RuntimeError):
        fingerprint.check([write(values)])


def test_a_second_derivative_is_an_error(square):
    model = torch.nn.Linear(2, 1, bias=False)
    with pybridge.Objective(model, lambda model: square(model.weight).sum()) as objective:
        objective()
        torch.testing.assert_close(objective.gradient, 2 * objective.parameters)
        with pytest.raises(RuntimeError, match="only a first derivative"):
            objective.hvp(torch.ones(2))


@pytest.mark.parametrize(
    ("f", "pullback", "cause"),
    [
        ("identity", "(dy, x) -> dy", r"write `\(dx,\)`"),
        ("identity", "(dy, x) -> (dy',)", "size"),
        ('x -> "text"', "identity", "returned a String"),
        ("identity", '(dy, x) -> error("no good")', "no good"),
    ],
)
def test_mistakes_are_explained(f, pullback, cause):
    with pytest.raises(JuliaError, match=cause):
        julia(f, pullback)(leaf(2, 3)).sum().backward()


def test_arguments_that_would_lose_a_gradient_are_refused(square):
    with pytest.raises(TypeError, match="argument of its own"):
        square([leaf(2)])
    with pytest.raises(TypeError, match="seval"):
        differentiable("sin")


def test_with_no_pullback_and_no_ad_it_says_what_to_load():
    # Not here, where another test may have loaded ChainRulesCore.
    run_warm("""
        import pytest, torch
        from pybridge import JuliaError, differentiable, seval

        f = differentiable(seval("x -> 2x"))
        assert f(torch.ones(1)).item() == 2
        with pytest.raises(JuliaError, match="using Zygote"):
            f(torch.ones(1, dtype=torch.float64, requires_grad=True))
    """)


@pytest.mark.skipif(
    not hasattr(torch.utils.backend_registration, "_setup_privateuseone_for_python_backend"),
    reason="this torch cannot make a device in Python",
)
def test_a_device_with_its_own_backward_thread():
    code = """
        import threading, torch, python_device, pybridge
        from pybridge import seval

        threads = set()
        x = torch.tensor([1.0, 2.0], requires_grad=True)
        on_device = x.to(python_device.NAME)
        on_device.register_hook(lambda _: threads.add(threading.current_thread()))
        square = pybridge.differentiable(seval("x -> x .^ 2"), seval("(dy, x) -> (2 .* dy .* x,)"))
        y = square(on_device)
        assert y.device == on_device.device
        y.backward(torch.ones(2).to(y.device))
        assert threads and threading.main_thread() not in threads
        assert x.grad.tolist() == [2, 4]

        try:
            seval("x -> x[1]")(on_device.detach())
        except pybridge.JuliaError as error:
            assert "on toy" in str(error)
        else:
            raise AssertionError("a device's address was read")

        weight = torch.nn.Parameter(on_device.detach())
        weight.grad = torch.ones(2).to(weight.device)
        pybridge.JuliaOptimizer([weight], seval("(x, dx) -> x .-= dx")).step()
        assert weight.detach().cpu().tolist() == [0, 1]
    """
    run_python(code, env={"PYTHONPATH": ROOT / "tests"}, timeout=120)
