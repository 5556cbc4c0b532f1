"""A Julia function inside torch's autograd, with a given pullback."""

import copy
import dataclasses
import pickle
import threading
import weakref

import pytest
import torch
from children import run_warm
from every_mode import compiling
from torch.autograd import gradcheck

import pybridge
from pybridge import JuliaError, differentiable, seval
from pybridge._memory.transfer import checksums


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
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.backward()


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.float64, torch.complex64])
@pytest.mark.parametrize("length", [2, 16, 1000, 5000])
@pytest.mark.parametrize(
    "write", [torch.neg, lambda t: 2 * t, lambda t: t.flip(0), torch.zeros_like]
)
def test_a_checksum_sees_ordinary_writes(dtype, length, write):
    values = torch.randn(length, generator=torch.Generator().manual_seed(0), dtype=dtype)
    before, same, after = checksums([values, values.clone(), write(values)])
    assert before == same != after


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
    holder = dataclasses.make_dataclass("Holder", ["x"])
    with pytest.raises(TypeError, match="inside a Holder"):
        square([holder(leaf(2))])
    with pytest.raises(TypeError, match="seval"):
        differentiable("sin")


def test_nested_arguments_get_their_gradients():
    f = julia(
        '(d, (a, n)) -> d["w"][1] .* d["w"][2] .+ a .^ n',
        """(dy, d, (a, n)) -> (
            Dict("w" => [dy .* d["w"][2], dy .* d["w"][1]]), (n .* dy .* a .^ (n - 1), nothing))""",
    )
    args = (leaf(3), leaf(3), leaf(3))
    assert gradcheck(lambda u, v, a: f({"w": [u, v], "x": "text"}, (a, 3)), args)
    # One tensor, and one container, in two places.
    assert gradcheck(lambda u: f({"w": [u, u]}, (u, 2)), leaf(3))
    g = julia("(a, b) -> a[1] .* b[1]", "(dy, a, b) -> ([dy .* b[1]], [dy .* a[1]])")
    assert gradcheck(lambda u: g(*[[u]] * 2), leaf(3))
    assert pybridge.stats()["borrowed"] == 0


def test_nested_results_keep_their_form():
    f = julia(
        "x -> (a = Dict(:sum => sum(x), :none => nothing), b = [2x, 3x], n = length(x))",
        "(dy, x) -> (@assert dy.a[:none] === nothing; (dy.a[:sum] .+ 2dy.b[1] .+ 3dy.b[2],))",
    )
    x = leaf(4)
    y = f(x)
    assert y.a["none"] is None and y.n == 4 and isinstance(y.b, list)
    assert torch.autograd.grad(5 * y.a["sum"] + y.b[1].sum(), x)[0].tolist() == [8] * 4


def test_keywords_reach_both_functions_and_get_gradients():
    f = julia(
        "(x; w, n = 2) -> w .* x .^ n",
        "(dy, x; w, n = 2) -> (n .* dy .* w .* x .^ (n - 1), (; w = dy .* x .^ n))",
    )
    assert gradcheck(lambda x, w: f(x, w=w, n=3), (leaf(3), leaf(3)))
    silent = julia("(x; w) -> w .* x", "(dy, x; w) -> (dy .* w,)")
    assert gradcheck(lambda x: silent(x, w=torch.arange(3.0)), leaf(3))
    with pytest.raises(JuliaError, match="keyword w needs a gradient"):
        silent(leaf(3), w=leaf(3)).sum().backward()


@pytest.mark.parametrize("gradient", ["dy", "[dy]", 'Dict("b" => dy)'])
def test_a_gradient_of_another_form_is_refused(gradient):
    f = julia('d -> d["a"]', f"(dy, d) -> ({gradient},)")
    with pytest.raises(JuliaError, match="same length or keys"):
        f({"a": leaf(2)}).sum().backward()


def test_a_container_that_holds_itself_is_refused(square):
    loop = []
    loop.append(loop)
    with pytest.raises(ValueError, match="contains itself"):
        square(loop)


F = torch.func
TRANSFORMS = {
    "grad": lambda f: F.grad(lambda x, w: f(x[0], w).sum(), (0, 1)),
    "jacrev": lambda f: lambda x, w: F.jacrev(f)(x[0], w),
    "vmap": lambda f: F.vmap(f, (0, None)),
    "vmap along another axis": lambda f: lambda x, w: F.vmap(f, (1, None), 1)(x.t(), w),
    "vmap of vmap": lambda f: lambda x, w: F.vmap(F.vmap(f, (0, None)), (None, 0))(x, x),
    "vmap of grad": lambda f: F.vmap(F.grad(lambda x, w: f(x, w).sum(), 1), (0, None)),
    "grad of vmap": lambda f: F.grad(lambda x, w: F.vmap(f, (0, None))(x, w).square().sum()),
    "vmap of jacrev": lambda f: F.vmap(F.jacrev(f), (0, None)),
}


@pytest.mark.parametrize("transform", TRANSFORMS.values(), ids=TRANSFORMS)
def test_torch_func_gives_what_it_gives_for_torch(transform):
    # The sum would mix the samples, if it saw more than one.
    f = julia(
        "(x, w) -> sum(abs2, x) .* w", "(dy, x, w) -> (2 * sum(dy .* w) .* x, sum(abs2, x) .* dy)"
    )
    x, w = leaf(4, 3).detach(), leaf(3).detach()
    expected = transform(lambda x, w: x.square().sum() * w)(x, w)
    torch.testing.assert_close(transform(f)(x, w), expected)
    assert pybridge.stats()["borrowed"] == 0


def test_autograd_outside_a_transform_reaches_through_it(square):
    x = leaf(3)
    F.grad(lambda w: (square(x + 0) * w).sum())(torch.ones(3)).sum().backward()
    torch.testing.assert_close(x.grad, 2 * x.detach())


def test_what_a_transform_cannot_do_is_refused(square):
    with pytest.raises(NotImplementedError, match="no forward mode"):
        F.jacfwd(square)(torch.ones(2))
    with pytest.raises(ValueError, match="needs a sample"):
        F.vmap(square)(torch.ones(0, 2))
    with pytest.raises(ValueError, match="different forms"):
        F.vmap(differentiable(seval("x -> Dict(x[1] > 0 => x)")))(torch.tensor([[1.0], [-1.0]]))
    with pytest.raises(RuntimeError, match="only a first derivative"):
        F.grad(F.grad(lambda x: square(x).sum()))(torch.tensor(1.0))


class Squared(torch.nn.Linear):
    def __init__(self, square):
        super().__init__(3, 2)
        self.square = square

    def forward(self, x):
        return self.square(super().forward(x)).sin()


@pytest.mark.parametrize(
    "twin_of",
    [
        copy.deepcopy,
        lambda model: pickle.loads(pickle.dumps(model)),
        lambda model: torch.compile(model, backend="aot_eager"),
    ],
    ids=["deepcopy", "pickle", "compile"],
)
def test_a_module_that_holds_one_is_like_any_other(square, twin_of):
    ours, theirs, x = Squared(square), Squared(torch.square), torch.randn(4, 3)
    theirs.load_state_dict(ours.state_dict())
    twin = twin_of(ours)
    for model in (twin, twin, theirs, theirs):
        model(x).sum().backward()
    torch.testing.assert_close(twin.weight.grad, theirs.weight.grad)


def test_a_compiled_step_may_run_the_backward_pass(square):
    x = leaf(3)
    torch.compile(lambda: square(x).sum().backward(), backend="aot_eager")()
    torch.testing.assert_close(x.grad, 2 * x.detach())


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


def test_a_device_with_its_own_backward_thread(accelerator):
    threads = set()
    x = torch.tensor([1.0, 2.0], requires_grad=True)
    on_device = x.to(accelerator)
    on_device.register_hook(lambda _: threads.add(threading.current_thread()))
    square = pybridge.differentiable(seval("x -> x .^ 2"), seval("(dy, x) -> (2 .* dy .* x,)"))
    y = square(on_device)
    assert y.device == on_device.device
    y.backward(torch.ones(2).to(y.device))
    assert threads and threading.main_thread() not in threads
    assert x.grad.tolist() == [2, 4]

    with pytest.raises(JuliaError, match=f"on {accelerator}"):
        seval("x -> x[1]")(on_device.detach())


@pytest.mark.simulated
def test_on_device_copies_no_tensor_to_the_host(simulated):
    f = seval("(x, w; by) -> (x .^ 2 .* w .* by, x)")
    pullback = seval("((a, b), x, w; by) -> (2by .* a .* x .* w .+ b, by .* a .* x .^ 2)")
    operation = pickle.loads(pickle.dumps(differentiable(f, pullback, on_device=True)))
    x, w = (torch.full((200, 200), v, device="sim", requires_grad=True) for v in (2.0, 4.0))
    with compiling(False), simulated.counting() as seen:
        y, same = operation(x, w, by=0.5)
        (y.sum() + same.sum()).backward()
    assert not seen.h2d and seen.d2h_bytes < x.nbytes / 10  # which are checksums
    assert same.data_ptr() != x.data_ptr()
    assert [t.unique().item() for t in (y.detach(), x.grad, w.grad)] == [8, 9, 2]
