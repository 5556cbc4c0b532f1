"""Models that others wrote, by both paths, against torch.optim.AdamW on a twin."""

import copy
import functools
import importlib

import pytest
import torch
from children import EXAMPLES, need_monai, slow

import pybridge
from pybridge import JuliaError, JuliaOptimizer, Objective, seval

TOKENS = torch.arange(24).view(2, 12) % 16
RATE = 0.001

pytestmark = pytest.mark.filterwarnings("ignore:`gradient_checkpointing_enable` is deprecated")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A small GPT-2 whose weights lie at odd bytes of their file, as distilgpt2's do."""
    transformers = pytest.importorskip("transformers")
    folder = tmp_path_factory.mktemp("gpt2")
    sizes = {"n_layer": 2, "n_head": 2, "n_embd": 6, "vocab_size": 17, "n_positions": 13}
    config = transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0)
    transformers.GPT2LMHeadModel(config).save_pretrained(folder)
    file = folder / "model.safetensors"
    data = file.read_bytes()
    end = 8 + int.from_bytes(data[:8], "little")
    file.write_bytes((end - 7).to_bytes(8, "little") + data[8:end] + b" " + data[end:])
    return folder


def gpt2(folder, dtype=torch.float32):
    kind = importlib.import_module("transformers").GPT2LMHeadModel
    return kind.from_pretrained(folder).to(dtype).train()


def lora(folder, dtype=torch.float32):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(r=2, target_modules=["c_attn"], fan_in_fan_out=True)
    return peft.get_peft_model(gpt2(folder, dtype), config)


def checkpointed(folder, reentrant):
    model = gpt2(folder)
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    return model


def prepared(folder):
    return pytest.importorskip("accelerate").Accelerator(cpu=True).prepare(gpt2(folder))


def next_token(model):
    return model(TOKENS, labels=TOKENS, use_cache=False).loss


def unet(_folder):
    return need_monai().networks.nets.UNet(3, 1, 2, (3, 5), (2,), num_res_units=1, bias=False)


def segmentation(model):
    scans = torch.linspace(0, 9, 1024).sin().view(2, 1, 8, 8, 8)
    return (model(scans) - scans).square().mean()


def train(way, model, loss, steps=4, **options):
    losses = []
    if way == "Objective":
        with Objective(model, loss, **options) as objective:
            step = seval("adamw_for")(objective, lr=RATE, weight_decay=0.0)
            for _ in range(steps):
                losses.append(objective())
                step()
        return losses
    make = functools.partial(JuliaOptimizer, rule=seval("adamw!"))
    optimizer = (torch.optim.AdamW if way == "torch" else make)(
        model.parameters(), lr=RATE, weight_decay=0.0
    )
    for _ in range(steps):
        optimizer.zero_grad()
        value = loss(model)
        value.backward()
        optimizer.step()
        losses.append(value.item())
    return losses


@pytest.fixture(scope="module", autouse=True)
def adamw():
    pybridge.include(EXAMPLES / "adamw.jl")


def compiled(folder, backend):
    torch.compiler.reset()
    return torch.compile(gpt2(folder), backend=backend)


def compiled_by_inductor(folder):
    if torch.__version__ < "2.7":
        pytest.skip("this torch cannot compile transformers' models")
    return compiled(folder, "inductor")


@pytest.mark.parametrize(
    ("make", "loss", "tolerance"),
    [
        pytest.param(gpt2, next_token, 1e-5, id="tied"),
        pytest.param(lora, next_token, 1e-5, id="lora"),
        pytest.param(lambda f: lora(f, torch.bfloat16), next_token, 2e-3, id="lora on bfloat16"),
        pytest.param(gpt2, torch.autocast("cpu")(next_token), 2e-3, id="autocast"),
        pytest.param(lambda f: checkpointed(f, False), next_token, 1e-5, id="checkpointed"),
        pytest.param(lambda f: checkpointed(f, True), next_token, 1e-5, id="reentrant"),
        pytest.param(prepared, next_token, 1e-5, id="accelerate"),
        pytest.param(unet, segmentation, 1e-5, id="monai"),
        slow(compiled_by_inductor, next_token, 1e-5, id="compiled"),
    ],
)
def test_both_paths_have_torchs_losses(make, loss, tolerance, folder):
    losses = {}
    for way in ("torch", "Objective", "JuliaOptimizer"):
        torch.manual_seed(0)
        losses[way] = train(way, make(folder), loss)
        assert losses[way] == pytest.approx(losses["torch"], rel=tolerance), way


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_follows_float32(dtype, folder):
    expected = train("torch", gpt2(folder).eval(), next_token, 10)
    assert expected[-1] < expected[0] - 0.05
    found = train("JuliaOptimizer", gpt2(folder, dtype).eval(), next_token, 10)
    assert found == pytest.approx(expected, abs=0.01)
    with Objective(gpt2(folder, dtype).eval(), next_token, dtype=torch.float32) as objective:
        step = seval("adamw_for")(objective, lr=RATE, weight_decay=0.0)
        assert [(objective(), step())[0] for _ in expected] == pytest.approx(expected, abs=0.01)


@pytest.mark.parametrize("options", [{"staged": True}, {"dtype": torch.float64}], ids=str)
@pytest.mark.parametrize(
    "make",
    [
        pytest.param(lora, id="lora"),
        pytest.param(lambda f: checkpointed(f, False), id="checkpointed"),
        pytest.param(lambda f: checkpointed(f, True), id="reentrant"),
        pytest.param(prepared, id="accelerate"),
        slow(compiled_by_inductor, id="compiled"),
    ],
)
def test_a_copied_vector_has_torchs_losses(make, options, folder):
    losses = []
    for way in ("torch", "Objective"):
        torch.manual_seed(0)
        losses.append(train(way, make(folder), next_token, **options))
    assert losses[1] == pytest.approx(losses[0], rel=1e-5)


@pytest.mark.parametrize("staged", [False, True])
def test_peft_and_accelerate_save_and_merge_while_the_objective_is_open(staged, folder, tmp_path):
    accelerate, model = pytest.importorskip("accelerate"), lora(folder).eval()
    with Objective(model, next_token, staged=staged) as objective:
        seval("obj -> (obj.parameters .= 3 .* sin.(eachindex(obj.parameters)); nothing)")(objective)
        model.save_pretrained(tmp_path / "adapter")
        accelerate.Accelerator(cpu=True).save_model(model, tmp_path / "whole")
        merged, expected = copy.deepcopy(model).merge_and_unload(), objective()
    adapted = importlib.import_module("peft").PeftModel.from_pretrained(
        gpt2(folder), tmp_path / "adapter"
    )
    whole = lora(folder).eval()
    accelerate.load_checkpoint_in_model(whole, tmp_path / "whole")
    found = [next_token(other.eval()).item() for other in (merged, adapted, whole)]
    assert found == pytest.approx([expected] * 3)
    assert expected != pytest.approx(next_token(gpt2(folder).eval()).item(), rel=1e-4)


@pytest.mark.parametrize("staged", [False, True])
def test_a_model_is_saved_while_its_objective_is_open(staged, folder, tmp_path):
    model = gpt2(folder)
    with Objective(model, next_token, staged=staged) as objective:
        objective.parameters += 1
        model.save_pretrained(tmp_path)
    torch.testing.assert_close(gpt2(tmp_path).state_dict(), model.state_dict(), rtol=0, atol=0)


def test_hvp_of_a_compiled_or_checkpointed_transformer_is_the_plain_ones(folder):
    products = []
    for model in (gpt2(folder), compiled(folder, "aot_eager"), checkpointed(folder, False)):
        with Objective(model, next_token) as objective:
            torch.manual_seed(0)
            products.append(objective.hvp(objective.parameters))
    assert products[0].any()
    torch.testing.assert_close(products[1:], products[:1] * 2)


def at_an_odd_byte(values):
    tensor = torch.frombuffer(bytearray(1) + values.numpy().tobytes(), dtype=values.dtype, offset=1)
    assert tensor.data_ptr() % 2
    return tensor


@pytest.mark.parametrize("dtype", [torch.float16, torch.float64, torch.int32, torch.complex64])
def test_a_misaligned_tensor_is_read_and_refuses_a_write(dtype):
    tensor = at_an_odd_byte(torch.arange(6).to(dtype)).view(2, 3).t()
    assert seval("x -> x[2, 3] + sum(x)")(tensor) == 20
    with pytest.raises(JuliaError, match="misaligned"):
        seval("x -> x .= 0")(tensor)


def test_the_optimizer_aligns_what_it_steps_with_its_views_and_ties():
    weight = torch.nn.Parameter(at_an_odd_byte(torch.ones(2)))
    tied, view = torch.nn.Parameter(weight.data), weight[1:]
    frozen = torch.nn.Parameter(at_an_odd_byte(torch.ones(2)), requires_grad=False)
    (weight + tied + frozen).sum().backward()
    JuliaOptimizer([weight, tied, frozen], seval("(x, dx) -> x .-= dx")).step()
    assert (weight.tolist(), tied.tolist(), view.tolist()) == ([-1, -1], [-1, -1], [-1])
    assert frozen.data_ptr() % 2
