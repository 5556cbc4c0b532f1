"""What releases have stored still opens.

`handles.jls` is from 7cd524e, `optimizer-2.pt` is from the first code that wrote its format, and
the other files are from 97c4325. The checkpoints of format 1 are opened in
`tests/optimizer/test_optimizer.py`, and the project in `tests/setup/test_packages.py`.
"""

import pickle
import shutil

import pytest
import torch
from children import ROOT, need_julia_package

from pybridge import JuliaOptimizer, Objective, seval
from pybridge._hosts import locate
from pybridge._kernels.compact import from_weights

DATA = ROOT / "tests/data"
VALUES = torch.arange(6.0).reshape(2, 3)


def load(name, use="identity"):
    code = f"import Serialization; path -> ({use})(Serialization.deserialize(path))"
    return seval(code)(str(DATA / name))


def test_handles():
    kinds = load("handles.jls", "handles -> map(String ∘ nameof ∘ typeof, handles)")
    assert kinds == ("TensorHandle", "StridedHandle")
    torch.testing.assert_close(load("handles.jls"), (VALUES, VALUES.t()))


def test_a_torch_array():
    found = load("torch-array.jls", "a -> a::PyBridge.TorchArray")
    torch.testing.assert_close(found, VALUES.t(), check_stride=True)


FORMAT_2_RULE = """
function (xs, dxs, states, shared)
    shared["steps"] = get(shared, "steps", 0) + 1
    for (x, dx, state) in zip(xs, dxs, states)
        sums = get!(() -> (plain = zero(x), more = [zero(x), (nothing, "a")]), state, "sums")
        sums.plain .+= dx
        sums.more[1] .+= dx .* dx
        x .-= (sums.plain .+ sums.more[1]) ./ (1024 * shared["steps"])
    end
end
"""


def format_2_optimizer():
    weights = [torch.ones(n, dtype=torch.bfloat16, requires_grad=True) for n in ((2, 64), 70)]
    for x in weights:
        x.grad = torch.linspace(-1, 1, x.numel()).view(x.shape).bfloat16()
    switch = seval("(x, state; training) -> x .*= training ? 2 : 0.5f0")
    bits = {"master_bits": 24, "state_bits": 8}
    return weights, JuliaOptimizer(
        weights, seval(FORMAT_2_RULE), together=True, switch=switch, **bits
    )


def test_a_checkpoint_of_format_2():
    """It was saved in eval mode, after one step."""
    weights, optimizer = format_2_optimizer()
    saved_weights, checkpoint = torch.load(DATA / "optimizer-2.pt", weights_only=True)
    torch._foreach_copy_([x.data for x in weights], saved_weights)
    optimizer.load_state_dict(checkpoint)
    optimizer.train()
    optimizer.step()
    for x in weights:
        low, gradient = optimizer.state[x]["pybridge:low"], x.grad.float()
        expected = 1 - 2 * (gradient + gradient**2) / 1024
        torch.testing.assert_close(from_weights(x.detach(), low), expected, rtol=0, atol=6e-5)


def test_pickles():
    seval("""
    stored_cube(x) = x .^ 3
    stored_pullback(dy, x) = (3 .* dy .* x .^ 2,)
    stored_rule!(x, dx, state; lr) = x .-= lr .* (get!(() -> zero(x), state, "sum") .+= dx)
    """)
    found = pickle.loads((DATA / "values.pickle").read_bytes())
    assert found["result"]._asdict() == {"loss": 0.5, "kind": "adam"}
    assert seval("box -> box[] == 1 // 3")(found["value"])
    assert torch.func.grad(lambda x: found["cube"](x).sum())(torch.tensor([2.0])) == 12
    [weight] = found["optimizer"].param_groups[0]["params"]
    weight.grad = torch.ones(2)
    found["optimizer"].step()
    assert weight.tolist() == [1 - 0.25 - 0.5] * 2


@pytest.mark.ecosystem
@pytest.mark.parametrize("staged", [False, True])
def test_the_state_of_optimisers_jl(staged):
    need_julia_package("Optimisers")
    if seval('VERSION < v"1.12"'):
        pytest.skip("Julia 1.12 wrote this file")
    seval("import Optimisers")
    model = torch.nn.ParameterList([torch.full((2,), 0.875).half()])
    update = "state -> obj -> Optimisers.update!(state, obj.named_parameters, obj.named_gradients)"
    with Objective(model, lambda model: model[0].sum(), staged=staged) as objective:
        objective()
        load("optimisers-state.jls", update)(objective)
    assert model[0].tolist() == [0.875 - 0.125 * 1.5] * 2


def test_the_record_of_the_chosen_julia(tmp_path, monkeypatch):
    chosen = locate.find_julia()
    (tmp_path / "julia-executable").write_text(str(chosen.executable))
    monkeypatch.delenv("PYBRIDGE_JULIA", raising=False)
    monkeypatch.setenv("PYBRIDGE_HOME", str(tmp_path))
    monkeypatch.setattr(shutil, "which", lambda name: None if name == "julia" else name)
    assert locate.find_julia() == chosen
