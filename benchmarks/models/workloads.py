"""Each model with its data. Libraries are imported by the workload that needs them."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import nn

from benchmarks.children import ROOT

Batch = tuple[torch.Tensor, ...]


class Workload(NamedTuple):
    load: Callable[[], nn.Module]
    miniature: nn.Module  # of the same kind, for the warm-up
    loss: Callable[..., tuple[torch.Tensor, Any]]
    batch: Callable[[int], Batch]
    rate: float


def distilgpt2(batch: int | None) -> Workload:
    import language
    import transformers

    text = language.Text(str(ROOT / "LICENSE"), 64, 8 if batch is None else batch)
    config = transformers.GPT2Config(n_layer=1, n_head=1, n_embd=8)
    miniature = transformers.GPT2LMHeadModel(config)
    return Workload(language.load_model, miniature, language.loss, lambda i: (text.batch(i),), 5e-5)


def unet(batch: int | None) -> Workload:
    import brain

    data = brain.Brain(batch=2 if batch is None else batch)
    return Workload(brain.new_model, brain.new_model((2, 4)), brain.loss, data.batch, 3e-3)


def _classifier(name: str, miniature: nn.Module, batch: int | None) -> Workload:
    import transformers

    def load() -> nn.Module:
        kind = transformers.AutoModelForImageClassification
        model: nn.Module = kind.from_pretrained(name)
        return model.train()

    def loss(model: nn.Module, images: torch.Tensor, labels: torch.Tensor) -> tuple[Any, None]:
        return model(images, labels=labels).loss, None

    def noise(step: int) -> Batch:
        generator, count = torch.Generator().manual_seed(step), 4 if batch is None else batch
        images = torch.randn(count, 3, 224, 224, generator=generator)
        return images, torch.randint(1000, (count,), generator=generator)

    return Workload(load, miniature, loss, noise, 1e-5)


def resnet50(batch: int | None) -> Workload:
    import transformers

    config = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[8], depths=[1])
    config.num_labels = 1000
    miniature = transformers.ResNetForImageClassification(config)
    return _classifier("microsoft/resnet-50", miniature, batch)


def vit(batch: int | None) -> Workload:
    import transformers

    config = transformers.ViTConfig(hidden_size=12, num_hidden_layers=1, intermediate_size=8)
    config.num_labels = 1000
    miniature = transformers.ViTForImageClassification(config)
    return _classifier("google/vit-base-patch16-224", miniature, batch)


WORKLOADS = {"distilgpt2": distilgpt2, "unet": unet, "resnet50": resnet50, "vit": vit}
