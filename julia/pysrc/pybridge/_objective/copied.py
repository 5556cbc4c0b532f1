"""Vectors that are a copy, on the host or in a wider type. The model's tensors stay as they are."""

import torch
from torch import nn

from pybridge._memory.transfer import checksums, copy_all
from pybridge._objective.weights import IN_PASS, Weights


class Copied(Weights):
    """A write through `.data` raises no version counter, so torch's writes show by checksums."""

    is_copy = True

    def __init__(
        self,
        model: nn.Module,
        trainable: dict[str, nn.Parameter],
        spare: int,
        dtype: torch.dtype,
        staged: bool,
    ) -> None:
        super().__init__(model, trainable)
        where = torch.device("cpu") if staged else self.device
        self.keep_vectors(
            torch.zeros(self.length, dtype=dtype, device=where),
            torch.zeros(self.length + spare, dtype=dtype, device=where),
        )
        self.sums_in_grad = where != self.device and all(x.dtype == dtype for x in self.parts)
        # The weights' and then the gradients' parts, and what the model had when they last agreed.
        self._views = [x.of(vector) for vector in (self.data, self.gradient) for x in self.parts]
        self._sums: dict[int, int | None] = {}

    def _tensors(self, some: range, *, gradient: bool) -> dict[int, torch.Tensor | None]:
        if not gradient:
            return {i: self.parameters[i].detach() for i in some}
        grads = {len(self.parts) + i: self.parameters[i].grad for i in some}
        return {i: grad if grad is None else grad.detach().to_dense() for i, grad in grads.items()}

    def before_use(self, view: torch.Tensor, turn: int | None = None) -> None:
        if self.lock.value == IN_PASS and len(self._sums) < len(self._views):
            self.gradient.zero_()  # as an aliased one is in the loss, but only if it is read
        super().before_use(view, turn)

    def take_in(self, some: range) -> bool:
        self.check_fit(some)
        tensors = self._tensors(some, gradient=False) | self._tensors(some, gradient=True)
        sums = dict(zip(tensors, checksums(tensors.values()), strict=True))
        changed = [i for i in sums if i not in self._sums or sums[i] != self._sums[i]]
        pairs, masters = [], []
        for i in changed:
            view, tensor = self._views[i], tensors[i]
            if tensor is None:
                view.zero_()
            elif view.dtype == tensor.dtype or self._sums.get(i) is None:
                pairs.append((view, tensor))
            else:
                masters.append((view, tensor))
        copy_all(pairs)
        copy_all(masters, _write_what_differs)
        self._sums |= sums
        return bool(changed)

    def put_out(self, some: range, *, gradient: bool) -> None:
        with torch.inference_mode(False):
            for parameter in (self.parameters[i] for i in some if gradient):
                if parameter.grad is None or parameter.grad.layout is not torch.strided:
                    parameter.grad = torch.empty_like(parameter)
        tensors = self._tensors(some, gradient=gradient)
        copy_all((tensor, self._views[i]) for i, tensor in tensors.items() if tensor is not None)
        self._sums |= zip(tensors, checksums(tensors.values()), strict=True)

    def start_gradient(self) -> None:
        for i in self.everything:
            self._sums.pop(len(self.parts) + i, None)

    def after_backward(self) -> bool:
        return any(parameter.grad is not None for parameter in self.parameters)

    def let_go(self) -> None:
        self._views.clear()


def _write_what_differs(master: torch.Tensor, weights: torch.Tensor) -> None:
    """A clamp at each step would otherwise round away the small steps in between."""
    master.copy_(torch.where(master.to(weights.dtype) == weights, master, weights))
