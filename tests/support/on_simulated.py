"""Preludes under which an unchanged program loads its pretrained model on the simulated device."""

import torch
import transformers
from simulated_device import DEVICE


def models():
    """As a program's own `model.to(device)` would."""
    # Its own `train` also chooses among downloadable kernels, and refuses a device that has none.
    transformers.PreTrainedModel.train = torch.nn.Module.train
    load = transformers.AutoModelForCausalLM.from_pretrained
    transformers.AutoModelForCausalLM.from_pretrained = lambda name: load(name).to(DEVICE)


def models_and_tokens():
    models()
    kind = transformers.PreTrainedTokenizerBase
    encode = kind.__call__
    kind.__call__ = lambda *args, **options: encode(*args, **options).to(DEVICE)


def loss_of_saved(folder, tokens):
    with torch.no_grad():
        return transformers.GPT2LMHeadModel.from_pretrained(folder)(
            tokens, labels=tokens
        ).loss.item()
