"""Updating each parameter as soon as backward has its whole gradient."""

import functools
import weakref
from collections.abc import Callable

import torch

from pybridge._kernels.shards import is_dtensor

Update = Callable[[int, torch.Tensor], None]  # of a group's number, and one of its parameters

# By a parameter's id. An optimiser that was replaced may not have been collected yet.
_newest: "weakref.WeakValueDictionary[int, Hooks]" = weakref.WeakValueDictionary()


class Hooks:
    """They last as long as the optimiser whose method `update` is, and do not keep it alive."""

    def __init__(self, update: Update) -> None:
        self._update = weakref.WeakMethod(update)
        self._handles: dict[int, torch.utils.hooks.RemovableHandle] = {}
        weakref.finalize(self, _remove, self._handles)

    def add(self, group: int, parameters: list[torch.Tensor]) -> None:
        for parameter in parameters:
            if (older := _newest.get(id(parameter))) and id(parameter) in older._handles:
                older._handles.pop(id(parameter)).remove()
            if parameter.requires_grad:
                _newest[id(parameter)] = self
                hook = functools.partial(_on_gradient, self._update, group)
                self._handles[id(parameter)] = parameter.register_post_accumulate_grad_hook(hook)


def _remove(handles: dict[int, torch.utils.hooks.RemovableHandle]) -> None:
    for handle in handles.values():
        handle.remove()


def _on_gradient(update: "weakref.WeakMethod[Update]", group: int, parameter: torch.Tensor) -> None:
    if parameter.grad is None or (method := update()) is None:
        return
    if torch.is_grad_enabled():
        raise RuntimeError(
            "in_backward cannot be used with create_graph=True, whose graph needs the old weights. "
            "Use torch.autograd.grad for that gradient, or leave out in_backward."
        )
    ranks = torch.distributed
    if (
        ranks.is_available()
        and ranks.is_initialized()
        and ranks.get_world_size() > 1
        and not is_dtensor(parameter)
    ):
        raise RuntimeError(
            "in_backward would use this rank's gradient before it is averaged, as by "
            "DistributedDataParallel. Shard the model with fully_shard, or leave out in_backward."
        )
    method(group, parameter)
    parameter.grad = None
