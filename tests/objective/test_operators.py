"""Hessians, Jacobians and Gauss-Newton matrices, against torch.autograd.functional's dense ones."""

import copy
import math

import numpy
import pytest
import torch
from scipy.sparse import linalg
from torch import nn
from torch.autograd import functional
from torch.utils.checkpoint import checkpoint

from pybridge import Objective, seval

KINDS = ("hessian", "jacobian", "gauss_newton")
X = torch.linspace(-1, 2, 18, dtype=torch.float64).reshape(6, 3).square().sin()
Y = X[:, :2].cos()


def plain(*middle):
    return nn.Sequential(nn.Linear(3, 4), *middle, nn.Tanh(), nn.Linear(4, 2))


def shared():
    """Tied, frozen and unused weights."""
    model = plain(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4))
    model[3].weight = model[1].weight
    model[0].bias.requires_grad_(False)
    model.unused = nn.Parameter(torch.ones(2))
    return model


class Attends(nn.Module):
    def forward(self, x):
        tokens = x.view(len(x), 1, 2, 2)
        return nn.functional.scaled_dot_product_attention(tokens, tokens.sin(), tokens).flatten(1)


class Slope(nn.Module):
    """Its output has a derivative by its input, as a physics-informed network's residual has."""

    def __init__(self):
        super().__init__()
        self.inner = plain()

    def forward(self, x):
        y = self.inner(x := x.clone().requires_grad_())
        return y + torch.autograd.grad(y.square().sum(), x, create_graph=True)[0][:, :2]


class Recomputed(nn.Sequential):
    """With a class flag, since a recomputation would not see `functional_call`'s weights."""

    is_on = True

    def forward(self, x):
        run = super().forward
        return checkpoint(run, x, use_reentrant=False) if self.is_on else run(x)


MODELS = {
    "plain": plain,
    "tied, frozen and unused": shared,
    "dropout": lambda: plain(nn.Dropout(0.4)),
    "batch norm": lambda: plain(nn.BatchNorm1d(4)),
    "layer norm": lambda: plain(nn.LayerNorm(4)),
    "attention": lambda: plain(Attends()),
    "input derivatives": Slope,
    "checkpointed": lambda: Recomputed(*plain(nn.Dropout(0.4))),
}


def new_model(name="plain"):
    torch.manual_seed(0)
    return MODELS[name]().double()


def predict(model, x, y):
    return model(x)


def criterion(outputs, x, y):
    return (outputs - y).cosh().prod(dim=1).mean()


def loss(model, x, y):
    return criterion(model(x), x, y)


def operator(objective, kind, *batch, **options):
    functions = {"hessian": (), "jacobian": (predict,), "gauss_newton": (predict, criterion)}
    return getattr(objective, kind)(*functions[kind], *batch, **options)


def dense(model, kind, x=X, y=Y):
    """From plain torch, on a copy. It takes one forward pass's draws from torch's generator."""
    model = copy.deepcopy(model)
    model.is_on = False
    named = {name: p for name, p in model.named_parameters() if p.requires_grad}
    point, draws = nn.utils.parameters_to_vector(named.values()).detach(), torch.get_rng_state()

    def outputs(flat):
        torch.set_rng_state(draws)
        parts = flat.split([p.numel() for p in named.values()])
        weights = {name: part.view_as(named[name]) for name, part in zip(named, parts, strict=True)}
        with nn.attention.sdpa_kernel(nn.attention.SDPBackend.MATH):
            return torch.func.functional_call(model, weights, x)

    if kind == "hessian":
        return functional.hessian(lambda flat: criterion(outputs(flat), x, y), point)
    jacobian = functional.jacobian(outputs, point).flatten(0, 1)
    if kind == "jacobian":
        return jacobian
    middle = functional.hessian(lambda out: criterion(out, x, y), outputs(point).detach())
    return jacobian.T @ middle.view(len(jacobian), -1) @ jacobian


def assert_is(found, expected, like, **tolerance):
    """Each way to see the operator gives `expected`. `like` has its vectors' type and device."""
    tolerance = tolerance or {"rtol": 1e-10, "atol": 1e-12}
    assert expected.any()
    for a, matrix in ((found, expected), (found.T, expected.T)):
        assert a.shape == matrix.shape
        block = torch.arange(3.0 * a.shape[1]).sin().view(-1, 3).to(like.dtype)
        for vectors in (block[:, 1], block):
            product = a @ vectors.to(like.device)
            assert (product.dtype, product.device) == (like.dtype, like.device)
            torch.testing.assert_close(
                product.cpu().double(), matrix @ vectors.double(), **tolerance
            )
        torch.testing.assert_close(a.to_dense().cpu().double(), matrix, **tolerance)


each_kind = pytest.mark.parametrize("kind", KINDS)


@each_kind
@pytest.mark.no_julia
@pytest.mark.parametrize("keep_graph", [True, False])
@pytest.mark.parametrize("name", MODELS)
def test_it_is_the_dense_matrix_and_leaves_the_model_alone(name, kind, keep_graph):
    model = new_model(name)
    objective = Objective(model, loss)
    objective(X, Y)
    before = copy.deepcopy((model.state_dict(), objective.gradient.clone(), torch.get_rng_state()))
    found = operator(objective, kind, X, Y, keep_graph=keep_graph)
    expected = dense(model, kind)
    torch.set_rng_state(before[-1])
    assert_is(found, expected, objective.parameters)
    after = model.state_dict(), objective.gradient, torch.get_rng_state()
    torch.testing.assert_close(after, before, rtol=0, atol=0)


LAYERS = {
    "layer norm": lambda: nn.LayerNorm(4),
    "batch norm": lambda: nn.BatchNorm1d(3),
    "batch norm in eval mode": lambda: nn.BatchNorm1d(3).eval(),
    "instance norm": lambda: nn.InstanceNorm1d(3),
    "instance norm in eval mode": lambda: nn.InstanceNorm1d(3, track_running_stats=True).eval(),
    "weight norm": lambda: nn.utils.parametrizations.weight_norm(nn.Linear(4, 4)),
    "transformer": lambda: nn.TransformerEncoderLayer(4, 2, 8, dropout=0, activation="gelu"),
}


def assert_products_are_differences(layer, order, device="cpu"):
    """Of a function with `order` derivatives by its input. The dense matrices are no reference
    here, since torch's own higher derivatives of these layers are wrong."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 4), layer(), nn.Linear(4, 4)).double().to(device)
    for values in (*model[1].parameters(), *model[1].buffers()):
        values.data += torch.rand(values.shape).to(values)
    x = torch.randn(5, 3, 4).double().to(device).requires_grad_()

    def f(model):
        with nn.attention.sdpa_kernel(nn.attention.SDPBackend.MATH):
            y = model(x)
        for _ in range(order):
            (y,) = torch.autograd.grad(y.sin().sum(), x, create_graph=True)
        return y

    objective = Objective(model, lambda model: f(model).square().sum() / 2)
    v = torch.randn_like(objective.parameters)
    found = objective.hessian() @ v, objective.jacobian(f) @ v
    assert objective.hvp(v).equal(found[0])
    ends = []
    for step in (1e-6, -2e-6):
        objective.parameters += step * v
        jacobian = objective.jacobian(f)
        torch.testing.assert_close(jacobian.value, f(model).flatten().to(v.device))
        ends.append(torch.cat([jacobian.T @ jacobian.value, jacobian.value]))
    torch.testing.assert_close(torch.cat(found), (ends[0] - ends[1]) / 2e-6, rtol=1e-5, atol=1e-6)


@pytest.mark.no_julia
@pytest.mark.parametrize("order", [0, 1, 2])
@pytest.mark.parametrize("name", LAYERS)
def test_products_through_norms_are_the_differences(name, order):
    assert_products_are_differences(LAYERS[name], order)


@pytest.mark.no_julia
def test_a_checkpoint_runs_its_norms_again_in_the_same_form(device):
    layers = LAYERS["weight norm"], LAYERS["layer norm"]
    assert_products_are_differences(lambda: Recomputed(*(x() for x in layers)), 0, device)


@pytest.mark.no_julia
def test_a_fused_norm_that_cannot_be_replaced_is_an_error():
    def direct(model):
        return torch._weight_norm_interface(model.weight, model.bias[:, None])[0].sin().sum()

    with pytest.raises(RuntimeError, match=r"derivative of WeightNormInterface.* is wrong"):
        Objective(nn.Linear(3, 2), direct).hessian()


@each_kind
@pytest.mark.no_julia
@pytest.mark.parametrize("keep_graph", [True, False])
@pytest.mark.parametrize("name", ["dropout", "batch norm"])
def test_it_keeps_its_batch_its_masks_and_its_modes(name, kind, keep_graph):
    model, x = new_model(name), X.clone()
    objective = Objective(model, loss)
    found = operator(objective, kind, x, Y, keep_graph=keep_graph)
    expected = dense(model, kind)
    objective(x.mul_(2), Y)
    model.eval()
    assert_is(found, expected, objective.parameters)
    assert not any(module.training for module in model.modules())


@each_kind
@pytest.mark.no_julia
@pytest.mark.parametrize("keep_graph", [None, True])
@pytest.mark.parametrize("name", ["dropout", "batch norm"])
def test_hessians_average_over_batches_and_jacobians_stack(name, kind, keep_graph):
    model, weights = new_model(name), [1, 0, 3]
    batches = [(X[:3], Y[:3]), (X[:0], Y[:0]), {"x": X[2:], "y": Y[2:]}]
    objective = Objective(model, loss)
    found = operator(objective, kind, batches=batches, weights=weights, keep_graph=keep_graph)
    first, last = dense(model, kind, X[:3], Y[:3]), dense(model, kind, X[2:], Y[2:])
    is_stack = kind == "jacobian"
    expected = torch.cat([first, math.sqrt(3) * last]) if is_stack else (first + 3 * last) / 4
    assert_is(found, expected, objective.parameters)


@each_kind
@pytest.mark.no_julia
@pytest.mark.parametrize("keep_graph", [True, False])
@pytest.mark.parametrize("is_on", [True, False])
def test_it_keeps_the_autocast_that_it_was_made_under(is_on, keep_graph, kind):
    objective = Objective(new_model().float(), loss)
    with torch.autocast("cpu", enabled=is_on):
        found = operator(objective, kind, X.float(), Y.float(), keep_graph=keep_graph)
        expected = found @ objective.parameters
    with torch.autocast("cpu", enabled=not is_on):
        assert (found @ objective.parameters).equal(expected)


@pytest.mark.no_julia
def test_every_call_takes_batches():
    objective, whole = Objective(new_model(), loss), (X, Y)
    parts = {"batches": [(X[:2], Y[:2]), (X[2:], Y[2:])], "weights": [2, 4]}
    v = objective.parameters.cos()
    assert objective.evaluate(**parts) == pytest.approx(objective(*whole))
    gradient = objective.gradient.clone()
    assert objective(**parts) == pytest.approx(objective.evaluate(*whole))
    torch.testing.assert_close(objective.gradient, gradient)
    torch.testing.assert_close(objective.hvp(v, **parts), dense(new_model(), "hessian") @ v)
    with pytest.raises(TypeError, match="one batch, or `batches`"):
        objective.hessian(*whole, **parts)


@each_kind
@pytest.mark.parametrize(
    "options",
    [{}, {"staged": True}, {"on_device": True}, {"dtype": torch.float64}],
    ids=["default", "staged", "on_device", "master copy"],
)
def test_every_mode(device, kind, options):
    if device == "mps":
        pytest.skip("MPS has no float64")
    dtype = torch.float32 if "dtype" in options else torch.float64
    model = new_model("tied, frozen and unused").to(device, dtype)
    objective = Objective(model, loss, **options)
    objective.parameters *= 1.5
    x, y = X.to(device, dtype), Y.to(device, dtype)
    tolerance = {"rtol": 1e-4, "atol": 1e-5} if "dtype" in options else {}
    reference = new_model("tied, frozen and unused")
    reference.load_state_dict(model.state_dict())
    for data in ({}, {"batches": [(x, y)]}):
        found = operator(objective, kind, *(() if data else (x, y)), **data)
        assert_is(found, dense(reference, kind), objective.parameters, **tolerance)


@pytest.mark.no_julia
def test_a_jacobians_rows_are_its_value_in_torchs_order():
    model = new_model()
    objective = Objective(model, loss)
    found = objective.jacobian(lambda model, x: {"a": model(x).T, "b": (model[0].bias * 2,)}, x=X)
    torch.testing.assert_close(found.value, torch.cat([model(X).T.flatten(), 2 * model[0].bias]))
    rows = dense(model, "jacobian").view(6, 2, -1).transpose(0, 1).flatten(0, 1)
    bias = 2 * torch.eye(rows.shape[1])[objective.layout["0.bias"]]
    assert_is(found, torch.cat([rows, bias]), objective.parameters)


@each_kind
def test_julia_gets_pythons_operator_and_python_gets_it_back(kind):
    objective = Objective(new_model(), loss)
    found, expected = operator(objective, kind, X, Y), dense(new_model(), kind)
    torch.testing.assert_close(seval("A -> Matrix(A)")(found).T, expected)
    torch.testing.assert_close(seval("A -> Matrix(A)")(found.T), expected)
    torch.testing.assert_close(seval("adjoint")(found).to_dense(), expected.T)


@pytest.mark.no_julia
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_scipy_takes_them_as_they_are(dtype):
    objective, batch = Objective(new_model().to(dtype), loss), (X.to(dtype), Y.to(dtype))
    top = linalg.eigsh(objective.hessian(*batch), k=3, which="LA", return_eigenvectors=False)
    expected = torch.linalg.eigvalsh(dense(new_model(), "hessian"))[-3:]
    numpy.testing.assert_allclose(numpy.sort(top), expected, rtol=1e-4)

    matrix, b = dense(new_model(), "jacobian").numpy(), numpy.arange(12.0)
    jacobian = objective.jacobian(predict, *batch)
    found = linalg.lsmr(jacobian, b, damp=0.5, atol=1e-12, btol=1e-12, maxiter=100)[0]
    expected = numpy.linalg.solve(matrix.T @ matrix + 0.25 * numpy.eye(26), matrix.T @ b)
    numpy.testing.assert_allclose(found, expected, rtol=1e-3, atol=1e-4)
    numpy.testing.assert_allclose(b @ jacobian, linalg.aslinearoperator(jacobian).H @ b)


@pytest.mark.no_julia
@pytest.mark.parametrize(
    ("vector", "error", "cause"),
    [
        (torch.ones(25).double(), ValueError, r"26 elements.*\(25,\)"),
        (torch.ones(2, 13).double(), ValueError, r"26 elements.*\(2, 13\)"),
        (numpy.ones(27), ValueError, r"26 elements.*\(27,\)"),
        (torch.ones(26), TypeError, r"has torch.float32.*\.to\(torch.float64\)"),
        (torch.ones(26) * 1j, TypeError, "its real and its imaginary part apart"),
        (numpy.ones(26) * 1j, TypeError, "its real and its imaginary part apart"),
        (numpy.array(["a"] * 26), TypeError, "type numpy.str_"),
        ([1.0] * 26, TypeError, "must be a tensor, not a list"),
    ],
)
def test_a_wrong_vector_is_refused(vector, error, cause):
    hessian = Objective(new_model(), loss).hessian(X, Y)
    with pytest.raises(error, match=cause):
        hessian @ vector
    assert (hessian @ torch.ones(26).double()).any()


@pytest.mark.no_julia
def test_hvp_refuses_a_complex_vector_for_real_weights():
    with pytest.raises(TypeError, match="imaginary part apart"):
        Objective(new_model(), loss).hvp(torch.ones(26) * 1j, X, Y)


@each_kind
@pytest.mark.parametrize("staged", [False, True])
@pytest.mark.parametrize(
    "scale",
    [
        lambda objective, model, k: objective.parameters.mul_(k),
        lambda objective, model, k: seval("(o, k) -> (o.parameters[1] *= k)")(objective, k),
        lambda objective, model, k: model[0].weight.data.mul_(k),
        lambda objective, model, k: model[0].bias.mul_(k),
        lambda objective, model, k: setattr(model[0].weight, "data", model[0].weight * k),
    ],
    ids=["vector", "from Julia", "data", "frozen", "replaced"],
)
def test_a_product_is_an_error_while_the_weights_differ(scale, staged, kind):
    model = new_model("tied, frozen and unused")
    objective, expected = Objective(model, loss, staged=staged), dense(model, kind)
    found = operator(objective, kind, X, Y)
    scale(objective, model, 2.0)
    with pytest.raises(RuntimeError, match=r"weights have changed.*Make a new operator"):
        found @ objective.gradient
    scale(objective, model, 0.5)  # as after a rejected step
    assert_is(found, expected, objective.parameters)


@pytest.mark.no_julia
def test_a_matrix_that_cannot_fit_is_refused_before_any_product():
    model = nn.Linear(2000, 2000)
    hessian = Objective(model, lambda model: model.weight.pow(3).sum()).hessian()
    model.weight.register_hook(lambda _: pytest.fail("a product began"))
    with pytest.raises(MemoryError, match=r"4002000x4002000 Hessian.*GiB.*iterative solver"):
        hessian.to_dense()


@each_kind
@pytest.mark.no_julia
def test_batches_that_do_not_repeat_are_an_error(kind):
    objective = Objective(new_model("batch norm"), loss)
    data = torch.utils.data.TensorDataset(X, Y)

    def shuffled(**options):
        return torch.utils.data.DataLoader(data, batch_size=3, shuffle=True, **options)

    by_torch = operator(objective, kind, batches=shuffled())
    torch.testing.assert_close(by_torch.to_dense(), by_torch.to_dense(), rtol=0, atol=0)
    generator = torch.Generator().manual_seed(1)
    by_its_own = operator(objective, kind, batches=shuffled(generator=generator))
    with pytest.raises(RuntimeError, match=r"two values at one point.*a generator of its own"):
        by_its_own.to_dense()
    with pytest.raises(TypeError, match="an iterator gives them only once"):
        operator(objective, kind, batches=iter(shuffled()))
    assert operator(objective, kind, batches=iter(shuffled()), keep_graph=True).to_dense().any()


class FirstOrder(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        context.save_for_backward(x)
        return x.square()

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(context, dy):
        return 2 * context.saved_tensors[0] * dy


@pytest.mark.no_julia
@pytest.mark.parametrize(
    ("make", "error", "cause"),
    [
        (lambda o: o.jacobian(X, Y), TypeError, r"takes f\(model, \*batch\) before the batch"),
        (lambda o: o.gauss_newton(predict, X, Y), TypeError, r"criterion\(outputs"),
        (lambda o: o.jacobian(lambda m: m(X).argmax()), TypeError, "gave a torch.int64"),
        (lambda o: o.jacobian(lambda m: m(X).detach()), ValueError, "does not depend"),
        (lambda o: o.gauss_newton(predict, lambda out, *_: out, X, Y), ValueError, "scalar"),
        (lambda o: o.hessian(X, Y, keep_graph="no"), TypeError, "True, False or None"),
        (lambda o: o.hessian(X, Y).value, AttributeError, "Only a Jacobian has"),
        (lambda o: o.close() or o.hessian(X, Y), RuntimeError, "is closed"),
        (
            lambda o: o.jacobian(lambda m: m(X) + FirstOrder.apply(m(X))) @ o.parameters,
            RuntimeError,
            "FirstOrder, which has only a first derivative",
        ),
    ],
)
def test_what_cannot_be_an_operator_is_named(make, error, cause):
    with pytest.raises(error, match=cause):
        make(Objective(new_model(), loss))
