"""PyTorch's side of fine-tuning a language model: the model, the text and the loss."""

from pathlib import Path
from typing import Any

import torch
import transformers

MODEL = "distilbert/distilgpt2"


def default_device() -> torch.device:
    """A GPU if there is one."""
    found = torch.accelerator.current_accelerator() if torch.accelerator.is_available() else None
    return found or torch.device("cpu")


def load_model(name: str = MODEL) -> torch.nn.Module:
    torch.manual_seed(0)
    model: torch.nn.Module = transformers.AutoModelForCausalLM.from_pretrained(name)
    return model.train()


def loss(model: torch.nn.Module, tokens: torch.Tensor) -> tuple[torch.Tensor, dict[str, Any]]:
    tokens = tokens.to(next(model.parameters()).device)
    value = model(tokens, labels=tokens, use_cache=False).loss
    return value, {"perplexity": value.exp()}


class Text:
    """A text file as windows of tokens. Its end is held out."""

    def __init__(self, path: str, length: int = 128, batch: int = 4, model: str = MODEL) -> None:
        if length < 2 or batch < 1:
            raise ValueError("a window needs at least 2 tokens, and a batch at least 1 window.")
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(model)
        tokens = torch.tensor(self.tokenizer(_read(path), verbose=False).input_ids)
        if len(tokens) < 2 * length:
            raise ValueError(
                f"{path} has {len(tokens)} tokens, and training and testing need {2 * length}. "
                "Name a longer file, or choose shorter windows."
            )
        held = length * max(1, min(batch, len(tokens) // 10 // length))
        self.held_out = tokens[-held:].view(-1, length)
        self._windows, self._batch = tokens[:-held].unfold(0, length, 1), batch

    def batch(self, step: int) -> torch.Tensor:
        generator = torch.Generator().manual_seed(step)
        return self._windows[torch.randint(len(self._windows), (self._batch,), generator=generator)]

    def save(self, model: Any, folder: str) -> None:
        model.save_pretrained(folder)
        self.tokenizer.save_pretrained(folder)


def _read(path: str) -> str:
    try:
        data = Path(path).read_bytes()
        has_mark = data.startswith((b"\xff\xfe", b"\xfe\xff"))
        return Path(path).read_text("utf-16" if has_mark else "utf-8-sig")
    except OSError as error:
        raise ValueError(f"cannot read {path}: {error.strerror}. Name a text file.") from None
    except UnicodeError:
        raise ValueError(f"{path} is not text in UTF-8. Save it in that encoding.") from None
