"""Hugging Face's Trainer and Lightning give torch's weights, or name the setting to change."""

import functools

import pytest
import torch
from test_on_device import adamw
from test_random_rules import MODES
from torch import nn

from pybridge import JuliaOptimizer

pytestmark = pytest.mark.slow

DATA = torch.linspace(-3, 9, 96).view(32, 3).sin() * 5
STEPS = 4


class Regression(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 1))
        self.calls = 0

    def forward(self, x):
        self.calls += 1
        return {"loss": (self.layers(x) - x.prod(dim=1, keepdim=True)).square().mean()}


def with_trainer(model, make, folder, resume=False, **settings):
    transformers = pytest.importorskip("transformers")
    pytest.importorskip("accelerate")
    quiet = {"report_to": "none", "disable_tqdm": True, "use_cpu": True, "logging_steps": 1}
    arguments = transformers.TrainingArguments(
        folder, max_steps=STEPS, per_device_train_batch_size=4, save_steps=2, **quiet, **settings
    )
    data, optimizers = [{"x": x} for x in DATA], (make(model.parameters()), None)
    trainer = transformers.Trainer(model, arguments, train_dataset=data, optimizers=optimizers)
    trainer.train(resume_from_checkpoint=str(folder / "checkpoint-2") if resume else None)
    return [entry["grad_norm"] for entry in trainer.state.log_history if "grad_norm" in entry]


def with_lightning(model, make, folder, resume=False, **settings):
    lightning = pytest.importorskip("pytorch_lightning")

    class Module(lightning.LightningModule):
        def training_step(self, x, _):
            return self.model(x)["loss"]

        def configure_optimizers(self):
            optimizer = make(self.parameters())
            return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)]

    module = Module()
    module.model = model
    saving = lightning.callbacks.ModelCheckpoint(folder, "{epoch}", save_top_k=-1)
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = lightning.Trainer(
        max_epochs=2, accelerator="cpu", callbacks=[saving], **quiet, **settings
    )
    checkpoint = folder / "epoch=0.ckpt" if resume else None
    trainer.fit(module, torch.utils.data.DataLoader(DATA, 8), ckpt_path=checkpoint)
    return []


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("fit", "settings", "to_change"),
    [
        (with_trainer, {}, "max_grad_norm=0"),
        (with_trainer, {"max_grad_norm": 1e9}, "max_grad_norm=0"),
        (with_trainer, {"max_grad_norm": 0}, None),
        (with_trainer, {"gradient_accumulation_steps": 2}, "max_grad_norm=0"),
        (
            with_trainer,
            {"max_grad_norm": 0, "gradient_accumulation_steps": 2},
            "gradient_accumulation_steps=1",
        ),
        (with_lightning, {}, None),
        (with_lightning, {"accumulate_grad_batches": 2}, "accumulate_grad_batches=1"),
        (with_lightning, {"gradient_clip_val": 1.0}, "gradient_clip_val=None"),
        (
            with_lightning,
            {"gradient_clip_val": 1.0, "gradient_clip_algorithm": "value"},
            "gradient_clip_val=None",
        ),
    ],
)
def test_each_mode_trains_and_resumes_as_torch_does(fit, settings, to_change, tmp_path):
    reference = Regression()
    norms = fit(reference, functools.partial(torch.optim.AdamW, lr=0.1), tmp_path, **settings)
    for number, mode in enumerate(MODES):
        make = functools.partial(JuliaOptimizer, rule=adamw(), lr=0.1, **mode)
        model, resumed, folder = Regression(), Regression(), tmp_path / str(number)
        if mode["in_backward"] and to_change:
            with pytest.raises(RuntimeError, match=to_change):
                fit(model, make, folder, **settings)
            assert model.calls == 1 + any("accumul" in name for name in settings)
            continue
        assert fit(model, make, folder, **settings) == pytest.approx(norms, rel=1e-4)
        fit(resumed, make, folder, resume=True, **settings)
        assert resumed.calls == model.calls / 2
        for trained in (model, resumed):
            torch.testing.assert_close(trained.state_dict(), reference.state_dict())
