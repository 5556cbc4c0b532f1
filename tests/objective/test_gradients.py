"""A gradient is torch's, or there is an error or a warning."""

import contextlib
import copy
import sys

import numpy
import pytest
import torch
from children import need_julia_package, run_warm
from test_weights import every_storage, line
from torch import nn
from torch.autograd.function import once_differentiable

from pybridge import Objective, differentiable, seval

parts = []


@every_storage
@pytest.mark.parametrize(
    "write",
    [
        lambda obj, model: obj.parameters.zero_(),
        lambda obj, model: obj.parameters[:1].zero_(),
        lambda obj, model: obj.parameters.data.zero_(),
        lambda obj, model: obj.named_parameters["weight"].zero_(),
        lambda obj, model: seval("w -> w .= 0")(model.weight),
        lambda obj, model: seval("w -> w[1] = 0")(model.weight[:, ::2].t()),
    ],
)
def test_a_write_between_the_passes_is_an_error(write, options):
    def meddling(model):
        value = model.weight.square().sum()
        write(objective, model)
        return value

    objective = Objective(line(3), meddling, **options)
    with pytest.raises(RuntimeError, match=r"between its forward and backward|modified.*inplace"):
        objective()


@pytest.mark.parametrize("length", [3, 2**15])
@pytest.mark.parametrize(
    ("use", "is_write"),
    [
        ("x .*= 2", True),
        ("x[2] = 5", True),
        ("@inbounds for i in eachindex(x); x[i] += 1; end", True),
        ("fill!(view(x, 2:3), 0)", True),
        ("LinearAlgebra.axpy!(1f0, ones(Float32, length(x)), x)", True),
        ("wait(Threads.@spawn x[1] = 7)", True),
        ("x[1] = 7; release!(x)", True),
        ("LinearAlgebra.dot(x, x)", False),
        ("@inbounds for i in eachindex(x); x[i] > 9 && (x[i] = 0); end", False),
        ("lend(x)", False),
    ],
)
def test_backward_notices_julias_writes_and_only_those(use, is_write, length):
    weight, x = torch.ones(length, requires_grad=True), torch.ones(length)
    later = seval(f"import LinearAlgebra; x -> (keep(x); x[3] = 1; () -> ({use}; nothing))")(x)
    total = (weight * x).sum()
    later()
    with pytest.raises(RuntimeError, match="inplace") if is_write else contextlib.nullcontext():
        total.backward()
        assert weight.grad.unique().tolist() == [1]


@every_storage
def test_a_step_spoils_a_graph_of_the_old_weights(options):
    model = line(3)
    objective, old = Objective(model, print, **options), model.weight.square().sum()
    seval("obj -> (obj.parameters .= 1; nothing)")(objective)
    with pytest.raises(RuntimeError, match="inplace"):
        old.backward()


@every_storage
@pytest.mark.parametrize(
    ("penalty", "gradient"),
    [
        (lambda obj: obj.parameters.square().sum(), [7, 7]),
        (lambda obj: obj.parameters[1] ** 2, [1, 7]),
        (lambda obj: obj.named_parameters["weight"].T.square().sum(), [7, 7]),
        (lambda obj: obj.parameters.detach().square().sum(), [1, 1]),
        (
            lambda obj: seval("(obj, f) -> f(obj.parameters)")(obj, lambda x: parts.append(x @ x)),
            [7, 7],
        ),
    ],
)
def test_a_penalty_on_the_flat_vector_counts(penalty, gradient, options):
    def penalised(model):
        value = penalty(objective)
        return model.weight.sum() + (parts.pop() if value is None else value)

    objective = Objective(line(3), penalised, **options)
    objective()
    assert objective.gradient.tolist() == gradient
    assert objective.hvp(torch.ones(2)).tolist() == [(g - 1) / 3 for g in gradient]


@every_storage
def test_evaluate_lets_a_loss_differentiate_by_its_input_and_builds_no_other_graph(options):
    def slope(model):
        x = torch.ones(1, 2, requires_grad=True)
        assert not model(x.detach()).requires_grad
        return torch.autograd.grad(model(x), x, create_graph=True)[0].sum()

    model = line(3)
    assert Objective(model, slope, **options).evaluate() == 6 and model.weight.requires_grad


@every_storage
@pytest.mark.parametrize("size", [2, 2**21])
def test_the_gradient_is_zero_in_the_loss_and_after_a_failure(size, options):
    def checking(model, index):
        assert not objective.gradient.any()
        return model.weight.sum(1)[index]

    objective = Objective(nn.Linear(size, 1), checking, **options)
    objective(0)
    with pytest.raises(IndexError):
        objective(1)
    assert not objective.gradient.any()


def test_julia_may_read_a_weight_by_pointer_in_the_loss_and_write_it_afterwards():
    model, product = line(3), seval("w -> only(w' * w)")
    objective = Objective(model, lambda model: model.weight.sum() * product(model.weight))
    assert objective() == 6 * 18
    seval("w -> w .= 1")(model.weight)
    assert objective() == 2 * 2


def test_julia_may_write_the_weights_after_ctrl_c_anywhere_in_a_pass():
    model, fill = line(3), seval("obj -> obj.parameters .= 1")
    objective = Objective(model, lambda model: model.weight.sum())
    objective()  # so that each later pass makes the same calls
    places = 0

    def press(frame, event, _arg):
        nonlocal left
        # Python raises an interrupt as a function starts, and as a C function returns.
        if event in ("call", "c_return") and frame.f_globals["__name__"].endswith(".engine"):
            left -= 1
            if left < 0:
                raise KeyboardInterrupt

    while True:
        left = places
        sys.setprofile(press)
        try:
            objective()
            break
        except KeyboardInterrupt:
            places += 1
        finally:
            sys.setprofile(None)
        fill(objective)
    assert places > 0
    assert objective() == 2


@every_storage
def test_a_backward_inside_the_loss_counts(options):
    def in_parts(model):
        model.weight.sum().backward()
        return model.weight.square().sum()

    objective = Objective(line(3), in_parts, **options)
    for _ in range(2):
        objective()
        assert objective.gradient.tolist() == [7, 7]
    for second_order in (objective.hessian, lambda: objective.hvp(torch.ones(2))):
        with pytest.raises(RuntimeError, match=r"the loss calls backward\(\) itself"):
            second_order()
    assert objective.gradient.tolist() == [7, 7]


def test_a_loss_of_another_model_is_warned_of():
    other = line(1)
    objective = Objective(line(), lambda _model: other.weight.sum())
    with pytest.warns(RuntimeWarning, match="none of the model's trainable parameters"):
        objective()


@pytest.mark.parametrize(
    ("call", "reached"),
    [
        ("obj(x)", [6, 6]),
        ("obj(; x)", [6, 6]),
        ("obj(view(x, :, 2:2))", [0, 6]),
        ("PyBridge.accumulate!(obj, [(x,)])", [6, 6]),
        ("PyBridge.fg!(obj, x)(0.0, zeros(2), obj.parameters)", [6, 6]),
    ],
)
def test_a_batch_keeps_its_graph_through_julia(device, call, reached):
    upstream = torch.ones(2, 1, requires_grad=True, device=device)
    objective = Objective(line(3).to(device), lambda model, x: model(x).sum())
    seval(f"(obj, x) -> {call}")(objective, upstream.repeat(1, 2))
    assert upstream.grad.flatten().tolist() == reached
    assert not seval("identity")(upstream).requires_grad


def test_a_kept_batch_still_requires_a_gradient_when_its_tensor_is_gone():
    objective = Objective(line(3), lambda model, x: model(x).sum() * x.requires_grad)
    later = seval("(obj, x) -> (keep(x); () -> obj(x))")
    assert later(objective, torch.ones(2, requires_grad=True))() == 6


@every_storage
def test_hvp_of_a_strided_vector(options):
    objective = Objective(line(), lambda model: model.weight.square().sum(), **options)
    assert objective.hvp(torch.arange(4.0).view(2, 2)[:, 1]).tolist() == [2, 6]
    assert objective.hvp(torch.ones(1).expand(2)).tolist() == [2, 2]


def squaring(backward):
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x

    methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    return type("Square", (torch.autograd.Function,), methods).apply


def twice(ctx, dy):
    return 2 * ctx.saved_tensors[0] * dy


def in_numpy(ctx, dy):
    return torch.from_numpy(twice(ctx, dy).detach().numpy())


@pytest.mark.parametrize("finish", [torch.sum, lambda y: y.square().sum()])
@pytest.mark.parametrize("backward", [once_differentiable(twice), in_numpy])
def test_hvp_refuses_what_has_only_a_first_derivative(backward, finish):
    objective = Objective(line(1), lambda model: finish(squaring(backward)(model.weight)))
    with pytest.raises(RuntimeError, match="Square, which has only a first derivative"):
        objective.hvp(torch.ones(2))


def test_hvp_through_a_custom_function_that_has_a_second():
    objective = Objective(line(1), lambda model: squaring(twice)(model.weight).square().sum())
    assert objective.hvp(torch.ones(2)).tolist() == [12, 12]


def test_hvp_through_default_attention_matches_differences():
    torch.manual_seed(0)
    model = nn.TransformerEncoderLayer(8, 2, 16, 0.0, "gelu", batch_first=True).double()
    x = torch.randn(2, 5, 8).double()
    objective = Objective(model, lambda model: (model(x) - x.flip(1)).square().mean())
    direction, gradients = torch.randn_like(objective.parameters), []
    product = objective.hvp(direction)
    for step in (1e-6, -2e-6):
        objective.parameters += step * direction
        objective()
        gradients.append(objective.gradient.clone())
    torch.testing.assert_close(product, (gradients[0] - gradients[1]) / 2e-6, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("library", [numpy, torch])
@pytest.mark.parametrize("nested", [False, True])
def test_an_input_that_is_refilled_before_backward_is_an_error(library, nested):
    scale = differentiable(
        seval("(w, x) -> w .* (x isa Vector{Any} ? x[1] : x)"), seval("(dy, w, x) -> (dy, nothing)")
    )
    buffer = library.ones(2)
    total = scale(torch.ones(2, requires_grad=True), [buffer] if nested else buffer).sum()
    buffer[0] = 5
    with pytest.raises(RuntimeError, match=r"between the forward and the backward|inplace"):
        total.backward()


def test_a_pullback_may_overwrite_only_what_nothing_else_needs():
    sine = differentiable(seval("x -> sin.(x)"), seval("(dy, x) -> (x .= dy .* cos.(x); (x,))"))
    weight = torch.tensor([0.5, 1.0], requires_grad=True)
    (found,) = torch.autograd.grad(sine(weight + 1).sum(), weight)
    torch.testing.assert_close(found, (weight + 1).cos())
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        sine(weight.tanh()).sum().backward()
    with pytest.raises(RuntimeError, match="an argument that is a weight"):
        sine(weight).sum().backward()


@pytest.mark.ecosystem
def test_a_torch_functions_own_weights_may_not_be_written_before_its_pullback():
    need_julia_package("ChainRulesCore")
    code = """
    import pytest, torch, pybridge
    pybridge.seval("using ChainRulesCore")
    meddle = pybridge.seval('''function (f, weight)
        _, back = rrule(PyBridge.TorchFunction(f), Float32[1])
        weight .+= 1
        back(Float32[1])
    end''')
    model = torch.nn.Linear(1, 1)
    for f in (model, lambda x: model(x)):
        with pytest.raises(RuntimeError, match="between the forward and the backward"):
            meddle(f, model.weight)
    """
    run_warm(code)


EVALUATOR = """function (obj, x)
    fg, point = PyBridge.fg!(obj, Array(x)), Array(obj.parameters)
    return () -> fg(0.0, similar(point), point)
end"""


def test_a_closure_refuses_a_loss_that_keeps_changing_its_batch():
    def evaluator(first):
        objective = Objective(nn.Sequential(first, line(1)), lambda model, x: model(x).sum())
        return seval(EVALUATOR)(objective, torch.tensor([[-4.0, 1.0]]))

    settles, shrinks = evaluator(nn.ReLU(True)), evaluator(nn.LeakyReLU(0.5, True))
    assert [settles() for _ in range(3)] == [1, 1, 1] and shrinks() == -1
    with pytest.raises(RuntimeError, match="writes to its batch"):
        shrinks()


@pytest.mark.parametrize("training", [False, True])
def test_an_old_closure_rewinds_nothing_that_later_steps_have_learnt(training):
    model, x = nn.BatchNorm1d(1), torch.tensor([[9.0], [11.0]])
    objective = Objective(model, lambda model, x: model(x).square().mean())
    old = seval(EVALUATOR)(objective, x + 5)
    model.train(training)
    old()
    model.train()
    for _ in range(20):
        objective(x)
    reference = copy.deepcopy(model.train(training))
    learnt = copy.deepcopy(model.state_dict())
    assert old() == pytest.approx(reference(x + 5).square().mean().item())
    torch.testing.assert_close(model.state_dict(), learnt, rtol=0, atol=0)


def test_a_batch_that_was_written_is_not_retried():
    def failing(model, x):
        x *= 2
        raise MemoryError

    x = torch.ones(2)
    with pytest.raises(RuntimeError, match="writes to its batch"):
        Objective(line(), failing)(x)
    assert x.tolist() == [2, 2]
