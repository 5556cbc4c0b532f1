"""Half and mixed precision, by both paths."""

import copy

import pytest
import torch
from children import need_julia_package, run_warm
from test_on_device import optimisers
from torch import nn

from pybridge import JuliaOptimizer, Objective, seval

halves = pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])


def mixed(dtype):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(3, 5).to(dtype), nn.LayerNorm(5), nn.Linear(5, 1).to(dtype))


def loss(model, x):
    for layer in model:
        x = layer(x.to(layer.weight.dtype))
    return (x.float() - 1).square().mean()


@halves
@pytest.mark.parametrize("staged", [False, True])
def test_mixed_dtypes_train_as_torch_does_with_master_weights(dtype, staged):
    model, reference, x = mixed(dtype), mixed(dtype), torch.randn(8, 3)
    masters = [p.detach().float().clone() for p in reference.parameters()]
    with Objective(model, loss, staged=staged) as objective:
        assert objective.parameters.dtype == objective.gradient.dtype == torch.float32
        for _ in range(5):
            reference.zero_grad()
            expected = loss(reference, x)
            expected.backward()
            assert objective.accumulate([(x,), (x,)]) == objective(x) == expected.item()
            objective.parameters -= objective.gradient / 16
            for master, parameter in zip(masters, reference.parameters(), strict=True):
                parameter.data.copy_(master.sub_(parameter.grad.float() / 16))
    torch.testing.assert_close(model.state_dict(), reference.state_dict(), rtol=0, atol=0)


@halves
def test_a_master_copy_keeps_steps_too_small_for_the_model_even_past_a_clamp(dtype):
    def clamping(model):
        with torch.no_grad():
            model[0].clamp_(max=2)
        return model[0].sum()

    model = nn.ParameterList([torch.tensor([1.0, 3.0], dtype=dtype)])
    with Objective(model, clamping, dtype=torch.float32) as objective:
        for _ in range(64):
            objective()
            objective.parameters -= 2**-13 * objective.gradient
    assert model[0].dtype == dtype and model[0].tolist() == [1 - 2**-7, 2 - 2**-7]


@pytest.mark.parametrize(
    ("dtype", "error"), [(torch.float16, ValueError), (torch.int64, ValueError), ("f", TypeError)]
)
def test_a_dtype_that_cannot_hold_the_weights_is_refused(dtype, error):
    model = nn.Linear(1, 1)
    address = model.weight.data_ptr()
    with pytest.raises(error, match=r"torch\.float32"):
        Objective(model, loss, dtype=dtype)
    assert model.weight.data_ptr() == address


RMS = """function (x, dx, state)
    square = get!(() -> zero(x), state, "square")
    square .+= (1 - eltype(x)(0.999)) .* dx .^ 2
    x .-= 0.001f0 .* dx ./ sqrt.(square)
end"""


@halves
def test_a_rule_computes_in_float32(dtype):
    weight = torch.ones(3, dtype=dtype, requires_grad=True)
    weight.grad = torch.full_like(weight, 2**-12)
    optimizer = JuliaOptimizer([weight], seval(RMS))
    optimizer.step()
    torch.testing.assert_close(weight, torch.full_like(weight, 1 - 0.001**0.5))
    saved = copy.deepcopy(optimizer.state_dict())
    assert saved["state"][0]["square"].dtype == torch.float32

    saved["state"][0]["square"] = torch.ones(3, dtype=dtype)
    optimizer.load_state_dict(saved)
    optimizer.step()
    torch.testing.assert_close(optimizer.state[weight]["square"], torch.ones(3))


@pytest.mark.parametrize("on_device", [False, True])
def test_state_keeps_the_type_that_the_rule_gave_it(device, on_device):
    rule = seval("""
    function (x, dx, state)
        get!(() -> fill!(similar(x, Float16), 0), state, "narrow") .+= dx
        state["gradient"] = dx
        return nothing
    end""")
    weight = torch.ones(3, dtype=torch.float16, device=device, requires_grad=True)
    weight.grad = torch.ones_like(weight)
    optimizer = JuliaOptimizer([weight], rule, on_device=on_device)
    for _ in range(3):
        optimizer.step()
        optimizer.load_state_dict(optimizer.state_dict())
    expected = {"narrow": torch.full((3,), 3.0).half(), "gradient": torch.ones(3)}
    torch.testing.assert_close(optimizer.state[weight], expected, check_device=False)


@halves
@pytest.mark.parametrize("on_device", [False, True])
def test_half_precision_weights_are_rounded_once_when_the_rule_returns(device, on_device, dtype):
    rule = seval("(x, dx) -> (dx .*= 2f0^20; x .+= 2f0^-20; x .= (sum(x) - 1) .* dx; nothing)")
    weight = torch.ones(1, dtype=dtype, device=device, requires_grad=True)
    weight.grad = torch.full_like(weight, 3)
    JuliaOptimizer([weight], rule, on_device=on_device).step()
    assert weight.item() == weight.grad.item() == 3


@pytest.mark.ecosystem
@pytest.mark.parametrize("on_device", [False, True])
@pytest.mark.parametrize(
    ("dtype", "code"),
    [
        (torch.float16, "O.MixedPrecision(O.Descent(2^-13))"),
        (torch.bfloat16, "O.MixedPrecision(O.OptimiserChain(O.ClipGrad(9), O.Descent(2^-13)))"),
        (torch.float32, "O.MixedPrecision(Float64, O.Descent(2^-13))"),
    ],
)
def test_torchs_writes_count_under_mixed_precision(device, on_device, dtype, code):
    weight = torch.ones(3, dtype=dtype, device=device, requires_grad=True)
    weight.grad = torch.full_like(weight, 2**-13 if dtype == torch.float32 else 1)
    optimizer = JuliaOptimizer([weight], optimisers(code), on_device=on_device)
    for step in range(64):  # Each is too small for the weights' own type.
        optimizer.step()
        if step == 31:
            weight.data[:2] = torch.tensor([0, 0.75])
    change = weight.grad[0].item() * 2**-13
    expected = torch.tensor([-32 * change, 0.75 - 32 * change, 1 - 64 * change], dtype=dtype)
    assert weight.tolist() == expected.tolist() and weight[2] < 1


def test_a_rule_that_takes_only_float16_gets_it():
    weight = torch.ones(1, dtype=torch.float16, requires_grad=True)
    weight.grad = torch.ones_like(weight)
    JuliaOptimizer([weight], seval("(x::AbstractArray{Float16}, dx) -> x .-= dx")).step()
    assert weight.item() == 0


@pytest.mark.ecosystem
def test_optimisers_adam_tracks_torchs_float32_by_both_paths():
    need_julia_package("Optimisers")
    need_julia_package("BFloat16s")
    code = """
    import torch, pybridge
    from torch import nn

    rule = pybridge.seval("using BFloat16s, Optimisers; Adam(0.05)")
    train = pybridge.seval('''function (obj, rule)
        state = Optimisers.setup(rule, obj.named_parameters)
        for _ in 1:20
            Optimisers.adjust!(state["0"], 0.05)
            obj()
            Optimisers.update!(state, obj.named_parameters, obj.named_gradients)
        end
    end''')
    new = lambda dtype: nn.ParameterList([torch.linspace(-1, 1, 16).to(dtype)])
    loss = lambda model: (model[0].float() - 3).square().sum() / 10_000

    def stepped(model, make):
        optimizer = make(model.parameters())
        for _ in range(20):
            optimizer.zero_grad()
            loss(model).backward()
            optimizer.step()
        return model[0].float()

    expected = stepped(new(torch.float32), lambda p: torch.optim.Adam(p, 0.05))
    for dtype in (torch.float16, torch.bfloat16):
        found = stepped(new(dtype), lambda p: pybridge.JuliaOptimizer(p, rule))
        torch.testing.assert_close(found, expected, atol=0.05, rtol=0)
        train(pybridge.Objective(model := new(dtype), loss), rule)
        torch.testing.assert_close(model[0].float(), expected, atol=0.05, rtol=0)
    """
    run_warm(code)
