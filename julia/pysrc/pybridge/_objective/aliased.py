"""Vectors that are the model's own memory, into which its weights and their `.grad`s move."""

import functools
import logging
import weakref
from typing import Any

import torch
from torch import nn

from pybridge import _torch_private as private
from pybridge._exchange.tensors import may_have_more
from pybridge._memory.moving import aliases_of, may_be_exported, move, repoint, tensors_on
from pybridge._memory.pages import Zeros
from pybridge._memory.transfer import checksums
from pybridge._objective.weights import Weights

# Inductor takes a tensor's storage to start on such a boundary, and reads the rest off its offset.
_BOUNDARY = 16

# The storages of `_WholeStorages` by their addresses, and the modules that have that hook.
_whole: "weakref.WeakValueDictionary[int, torch.UntypedStorage]" = weakref.WeakValueDictionary()
_hooks: "weakref.WeakKeyDictionary[nn.Module, Any]" = weakref.WeakKeyDictionary()


def own_storage(view: torch.Tensor, boundary: int = _BOUNDARY) -> torch.Tensor:
    """A tensor on the memory of the dense `view`, through a storage of its own.

    With a plain view, `torch.save` of one layer would write the whole vector, and `share_memory_()`
    on one tensor would move the vector from under Julia.
    """
    size = view.element_size()
    start = int(view.storage_offset()) * size
    storage = view.untyped_storage()[start - start % boundary : start + view.nbytes]
    with torch.inference_mode(False):  # autograd could not use an inference tensor
        return view.new_empty(0).set_(storage, start % boundary // size, view.shape, view.stride())


def can_move(parameters: list[Any]) -> bool:
    """Not if NumPy, Julia or another process may have their memory, since those cannot follow."""
    if any(p.device.type == "mps" or _is_shared(p) for p in parameters):
        return False  # On MPS, a storage cannot start inside another.
    pinned = [p for p in parameters if not p.untyped_storage().resizable()]
    return not any(may_be_exported(x) for aliases in aliases_of(pinned) for x in aliases)


def _is_shared(tensor: torch.Tensor) -> bool:
    return tensor.is_cpu and tensor.is_shared()


class _Region:
    """One tensor's memory in a vector. Users' tensors reach it through the storage of `tensor`."""

    def __init__(self, view: torch.Tensor) -> None:
        self.view, self.address, self.tensor = view, view.data_ptr(), own_storage(view)

    def holds(self, tensor: torch.Tensor) -> bool:
        # `is_set_to` does not notice that a storage has moved.
        is_here = tensor.data_ptr() == self.address or not self.view.numel()
        return is_here and tensor.is_set_to(self.tensor)


def _vacate(regions: list[_Region], homes: dict[_Region, Any]) -> None:
    """Move the tensors that users still have on each region to its home, or else to a new copy."""
    regions = [region for region in regions if not _is_shared(region.tensor)]  # it has left
    storages = [(region, region.tensor.untyped_storage()) for region in regions]
    storages = [(region, storage) for region, storage in storages if may_have_more(storage, 1)]
    storages += [
        (region, _whole.pop(region.address)) for region in regions if region.address in _whole
    ]
    found = tensors_on(storage for _, storage in storages)
    for region, old in storages:
        if others := [x for x in found[id(old)] if x is not region.tensor]:
            home = homes[region] = homes[region] if region in homes else region.tensor.clone()
            repoint(others, home.untyped_storage(), region.view.nbytes - old.nbytes())


class Aliased(Weights):
    def __init__(self, model: nn.Module, trainable: dict[str, nn.Parameter], spare: int) -> None:
        super().__init__(model, trainable)
        data = torch.empty(self.length, dtype=self.parts[0].dtype, device=self.device)
        self.data, self._regions = data, [_Region(part.of(data)) for part in self.parts]
        self._bring_back(list(self.everything))  # which frees the old weights before this:
        self._zeros = Zeros(self.length + spare, data.dtype, self.device)
        self.keep_vectors(data, self._zeros.tensor)
        self._grad_regions = [_Region(part.of(self.gradient)) for part in self.parts]
        self._grads = [region.tensor.detach() for region in self._grad_regions]
        self._versions: list[int] = []
        self._shared: dict[int, int | None] = {}  # checksums of the weights in shared memory

    def take_in(self, some: range) -> bool:
        parameters, regions = self.parameters, self._regions
        has_changed = False
        for i in self._shared.keys() & some if self._shared else ():
            if not _is_shared(parameters[i]):
                del self._shared[i]
        if away := [i for i in some if not regions[i].holds(parameters[i])]:
            has_changed = self._copy_in([i for i in away if _is_shared(parameters[i])])
            if moved := [i for i in away if not _is_shared(parameters[i])]:
                self._bring_back(moved)
                has_changed = True
        return self._attach(some) or has_changed

    def _copy_in(self, shared: list[int]) -> bool:
        """Weights in shared memory stay there, or other processes would not see them train."""
        self.check_fit(shared)
        sums = checksums(self.parameters[i] for i in shared)
        changed = {i: x for i, x in zip(shared, sums, strict=True) if self._shared.get(i) != x}
        with torch.inference_mode(False):
            for i in changed:
                region = self._regions[i]
                _vacate([region], {})  # so that a backup of the old weights keeps them
                region.tensor = own_storage(region.view)
                region.view.copy_(self.parameters[i].detach())
        self._shared |= changed
        return bool(changed)

    def _bring_back(self, moved: list[int]) -> None:
        """Parameters that torch has pointed elsewhere, with the values that they now have."""
        self.check_fit(moved)
        regions, parameters = [self._regions[i] for i in moved], [self.parameters[i] for i in moved]
        with torch.inference_mode(False):
            _vacate(regions, {})  # so that a backup of the old weights keeps them
            for p in parameters:  # One may lie in another's region, which is about to be written.
                if 0 <= p.data_ptr() - self.data.data_ptr() < self.data.nbytes:
                    p.data = p.detach().clone()
            all_aliases = aliases_of(parameters)
            for region, p, aliases in zip(regions, parameters, all_aliases, strict=True):
                region.view.copy_(p.detach())
                region.tensor = own_storage(region.view)
                move(p, region.tensor, [x for x in aliases if not may_be_exported(x)])
        for module in self.modules():
            has_offset = any(map(_has_offset, module.parameters(recurse=False)))
            if has_offset and module not in _hooks:
                _hooks[module] = module.register_state_dict_post_hook(_WholeStorages())

    def _attach(self, some: range) -> bool:
        """Point each `.grad` at the flat gradient, so that backward adds to that in place."""
        has_changed = False
        for i in some:
            parameter, region, ours = self.parameters[i], self._grad_regions[i], self._grads[i]
            grad, is_there = parameter.grad, region.holds(ours)
            if grad is ours and is_there:
                continue
            region.view[...] = 0 if grad is None else grad.detach().to_dense().clone()
            if not is_there:
                region.tensor = own_storage(region.view)
                ours = self._grads[i] = region.tensor.detach()
            parameter.grad, has_changed = ours, has_changed or grad is not None
        return has_changed

    def put_out(self, some: range, *, gradient: bool) -> None:
        for i in self._shared.keys() & some if self._shared and not gradient else ():
            self.parameters[i].detach().copy_(self._regions[i].view)
            [self._shared[i]] = checksums([self.parameters[i]])
        tensors = self._grads if gradient else self.parameters
        torch.autograd.graph.increment_version(tensors[some.start : some.stop])

    def start_gradient(self) -> None:
        self._zeros.clear()

    def before_backward(self) -> None:
        has_some = False  # as it does if the loss has called backward itself
        for i, (parameter, ours) in enumerate(zip(self.parameters, self._grads, strict=True)):
            if parameter.grad is None and ours.data_ptr() == self._grad_regions[i].address:
                parameter.grad = ours
            else:
                has_some |= self._attach(range(i, i + 1))
        self._versions = [] if has_some else list(map(private.version, self._grads))

    def after_backward(self) -> bool:
        if self._versions != list(map(private.version, self._grads)):
            return True
        return any(p.grad is not g for p, g in zip(self.parameters, self._grads, strict=True))

    def let_go(self) -> None:
        del self._grads, self._grad_regions, self._zeros
        homes = {s: p for s, p in zip(self._regions, self.parameters, strict=True) if s.holds(p)}
        for region, parameter in homes.items():
            parameter.data = region.tensor.clone()
        _vacate(self._regions, homes)
        del self._regions
        for module in self.modules():
            if module in _hooks and not any(map(_has_offset, module.parameters(recurse=False))):
                _hooks.pop(module).remove()


def _has_offset(tensor: Any) -> bool:
    """Whether it is one that `own_storage` has put off the start of its storage."""
    if type(tensor) not in (torch.Tensor, nn.Parameter) or tensor.layout is not torch.strided:
        return False
    offset = tensor.storage_offset() * tensor.element_size()
    return bool(0 < offset == tensor.untyped_storage().nbytes() - tensor.nbytes < _BOUNDARY)


class _WholeStorages:
    """A hook that takes the offsets out of a `state_dict()`, since safetensors refuses them."""

    def __call__(self, module: nn.Module, state: dict[str, Any], prefix: str, _info: Any) -> None:
        for tensor in (state.get(prefix + name) for name in private.own_parameters(module)):
            if type(tensor) is torch.Tensor and _has_offset(tensor):
                new = own_storage(tensor, 1).untyped_storage()
                whole = _whole.setdefault(tensor.data_ptr(), new)  # the same for tied weights
                with torch.inference_mode(False):
                    tensor.data = tensor.new_empty(0).set_(whole, 0, tensor.shape, tensor.stride())

    def __reduce__(self) -> tuple[Any, ...]:
        """In a copy or a pickle of the model, a call that does nothing and needs no pybridge."""
        return functools.partial, (logging.root.log, logging.NOTSET)
