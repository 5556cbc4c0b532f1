"""An Objective over several processes, on torch.distributed."""

import atexit
import contextlib
import os
from collections.abc import Callable
from typing import Any

import torch
from torch import distributed

from pybridge._objective.weights import Weights

_LAUNCHER_VARIABLES = ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")
_PART = 2**23  # elements in one collective, about as in DistributedDataParallel's buckets

Outcome = tuple[float, Any]  # a loss and its metrics


class Alone:
    """One process, which has nothing to agree on or to average."""

    size = 1
    spare = 0

    def agree_on(self, make: Callable[[int], Weights]) -> Weights:
        return make(self.spare)

    def average(self, compute: Callable[[], Outcome], message: torch.Tensor) -> Outcome:
        return compute()

    def stack(self, own: torch.Tensor) -> tuple[torch.Tensor, int]:
        """Every rank's vector, one after another, and where this rank's starts."""
        return own, 0


class Ranks(Alone):
    """Every rank joins every collective, even after an error of its own, so that none waits."""

    def __init__(self, group: "distributed.ProcessGroup") -> None:
        self._group = group
        self._rank = group.rank()
        self.size = group.size()
        self.spare = 1 + self.size  # a message ends with the loss, and a failure flag for each rank

    def agree_on(self, make: Callable[[int], Weights]) -> Weights:
        """Make the weights, and if every rank has the same kind, give all the first one's."""
        try:
            weights = make(self.spare)
        except Exception as error:
            self._gather(f"{type(error).__name__}: {error}")
            raise
        self._device = weights.device
        _make_current(weights.device)
        described = self._gather(_describe(weights))
        for rank, theirs in enumerate(described):
            if isinstance(theirs, str):
                raise RuntimeError(f"rank {rank} could not make its Objective. {theirs}")
        for rank, theirs in enumerate(described):
            if theirs != described[0]:
                odd = sorted({name for name, *_ in set(theirs) ^ set(described[0])})
                raise ValueError(
                    f"rank {rank}'s model differs from rank 0's in "
                    f"{', '.join(odd[:5]) or 'the order of its tensors'}. Build the same model on "
                    "every rank, or pass distributed=False."
                )
        for tensor in (*weights.model().parameters(), *weights.model().buffers()):
            if tensor.layout is torch.strided and tensor.numel():
                values = tensor.detach().contiguous()
                distributed.broadcast(values, group=self._group, group_src=0)
                if not values.is_set_to(tensor) and not torch.equal(values, tensor):
                    tensor.detach().copy_(values)
        return weights

    def _gather(self, value: Any) -> list[Any]:
        values: list[Any] = [None] * self.size
        distributed.all_gather_object(values, value, group=self._group)
        return values

    def stack(self, own: torch.Tensor) -> tuple[torch.Tensor, int]:
        vectors = self._gather(own.cpu())
        return torch.cat(vectors).to(own.device), sum(map(len, vectors[: self._rank]))

    def average(self, compute: Callable[[], Outcome], message: torch.Tensor) -> Outcome:
        """Average the loss that `compute` returns, and the `message` that it fills, in place."""
        try:
            loss, metrics = compute()
        except Exception:
            with contextlib.suppress(RuntimeError):  # this rank's own error says more
                self._sum(message, 0.0, failed=True)
            raise
        total, *flags = self._sum(message, loss, failed=False)
        if any(flags):
            failed = ", ".join(str(rank) for rank, flag in enumerate(flags) if flag)
            raise RuntimeError(
                f"this step failed on rank {failed}, so no rank has a gradient. "
                "The cause is in that rank's output; the weights are unchanged."
            )
        return total / self.size, metrics

    def _sum(self, message: torch.Tensor, loss: float, *, failed: bool) -> list[float]:
        """A part at a time, so that a message on the host is never whole on the device."""
        # Half precision would overflow in the sum, and would blur the loss.
        dtype = torch.promote_types(message.dtype, torch.float32)
        flags = [float(failed and rank == self._rank) for rank in range(self.size)]
        *parts, last = message[: -self.spare].split(_PART)
        for part in parts:
            part.copy_(self._reduced(part.to(self._device, dtype)).div_(self.size))
        wide = message[-len(last) - self.spare :].to(self._device, dtype)
        body, tail = wide[: -self.spare], wide[-self.spare :]
        tail.copy_(torch.tensor([loss, *flags], dtype=torch.float64, device="cpu"))
        self._reduced(wide)
        last.copy_(body.div_(self.size))
        return list(tail.real.tolist())

    def _reduced(self, values: torch.Tensor) -> torch.Tensor:
        try:
            distributed.all_reduce(values, group=self._group)
        except RuntimeError as error:
            raise RuntimeError(
                "another rank has exited or stopped answering, so the gradient cannot be "
                f"averaged. The cause is in that rank's output. torch said: {error}"
            ) from error
        return values


def _make_current(device: torch.device) -> None:
    """NCCL gathers objects on the current device, which is the first one until a script sets it."""
    if device.index and (module := torch.get_device_module(device)).current_device() == 0:
        module.set_device(device)


def _describe(weights: Weights) -> list[tuple[Any, ...]]:
    tensors = [*weights.model().named_parameters(), *weights.model().named_buffers()]
    return [("the flat vectors' dtype", str(weights.data.dtype))] + [
        # The order of the axes in memory decides where each weight lies in the flat vector.
        (name, tuple(t.shape), str(t.dtype), t.requires_grad, t.requires_grad and t.dim_order())
        for name, t in tensors
    ]


def join_ranks(wanted: Any) -> Alone:
    """The ranks that `Objective`'s `distributed` argument stands for."""
    if wanted is False or (wanted is None and not distributed.is_available()):
        return Alone()
    if wanted is None or wanted is True:
        launched = all(name in os.environ for name in _LAUNCHER_VARIABLES)
        if launched and not distributed.is_initialized():
            distributed.init_process_group(_backends())
            atexit.register(_leave)
        if not distributed.is_initialized():
            if wanted is None:
                return Alone()
            raise RuntimeError(
                "distributed=True needs other ranks. Start the script with torchrun, or call "
                "torch.distributed.init_process_group first."
            )
        wanted = distributed.group.WORLD
    if not isinstance(wanted, distributed.ProcessGroup):
        raise TypeError(
            "distributed must be True, False or a process group that this rank belongs to, "
            f"not {wanted!r}."
        )
    return Ranks(wanted) if wanted.size() > 1 else Alone()


def _backends() -> str:
    """gloo, and the accelerator's own. torch's default is the latter alone, even for CPU models."""
    device = torch.accelerator.current_accelerator() if torch.accelerator.is_available() else None
    own = device and distributed.Backend.default_device_backend_map.get(device.type)
    if device and own and distributed.is_backend_available(own):
        return f"cpu:gloo,{device.type}:{own}"
    return "gloo"


def _leave() -> None:
    if distributed.is_initialized():
        distributed.destroy_process_group()
