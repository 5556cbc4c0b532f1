"""The tensors through which Python's users reach the flat vectors."""

from typing import Any

import torch

from pybridge._memory.moving import storage_of
from pybridge._objective.places import Place, Slot

SUPERSEDED = (
    "this Objective was closed when a second Objective took over its model's parameters. "
    "Use the newer one; one loss function can serve several purposes."
)


class Named(dict[str, torch.Tensor]):
    """Each parameter's part of a flat vector. Assigning to an entry writes to that part."""

    def __setitem__(self, name: str, values: torch.Tensor) -> None:
        part = self[name]
        if not isinstance(values, torch.Tensor) or values.shape != part.shape:
            raise ValueError(f"{name!r} must be given a tensor of shape {tuple(part.shape)}.")
        if values is not part:  # as it is in `named[name] -= step`
            part.copy_(values.detach())

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)  # so that stored files name nothing private


class Vector:
    def __init__(self, buffer: torch.Tensor, slots: list[Slot]) -> None:
        self._place = Place(buffer)
        self._slots = slots
        self._named: Named | None = None
        self.flat = self._place.renew()

    @property
    def named(self) -> Named:
        if self._named is None:
            with torch.inference_mode(False):
                self._named = Named((slot.name, slot.within(self.flat)) for slot in self._slots)
        return self._named

    def repair(self) -> None:
        if self._place.holds(self.flat):
            return
        # As after `obj.parameters.share_memory_()`.
        self._place.part.copy_(self.flat.detach().clone())
        self.flat.data = self._place.renew()
        for slot in self._slots if self._named else ():
            self.named[slot.name].data = slot.within(self.flat)

    def retire(self) -> None:
        for tensor in (self.flat, *(self._named or {}).values()):
            tensor.__class__ = _Retired


class _Retired(torch.Tensor):
    """A superseded Objective's parameters. They can be read, but a write would reach no model."""

    @classmethod
    def __torch_function__(
        cls, function: Any, _types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        ours = [x for x in (*args, *kwargs.values()) if type(x) is cls]
        with torch._C.DisableTorchFunctionSubclass():
            versions = [x._version for x in ours]
            result = function(*args, **kwargs)
            if versions != [x._version for x in ours]:
                raise RuntimeError(f"this write reached no model: {SUPERSEDED}")
            storage = storage_of(result) if type(result) is torch.Tensor else None
            if any(x.untyped_storage() is storage for x in ours):  # a view
                result.__class__ = cls
        return result

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.clone().__reduce_ex__(protocol)

    def __deepcopy__(self, _memo: Any) -> torch.Tensor:
        return self.clone()
