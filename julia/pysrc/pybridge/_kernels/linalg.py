"""torch's functions of whole matrices, under the names that `arrays/matrices.jl` asks for."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, linalg


def _mirrored(a: Tensor, is_upper: bool, conjugates: bool) -> Tensor:
    other = a.mT.conj_physical() if conjugates else a.mT
    is_kept = torch.ones_like(a, dtype=torch.bool)
    whole = torch.where(is_kept.triu() if is_upper else is_kept.tril(), a, other)
    if conjugates and a.is_complex():
        whole.diagonal().imag.zero_()
    return whole


# Where a function may fail, its last result is LAPACK's `info`.
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "svd": lambda a, full: linalg.svd(a, full_matrices=full),
    "svdvals": linalg.svdvals,
    "eigen": linalg.eigh,
    "qr": lambda a, full: linalg.qr(a, mode="complete" if full else "reduced"),
    "cholesky": lambda a: linalg.cholesky_ex(a, upper=True),
    "inv": linalg.inv_ex,
    "solve": linalg.solve_ex,
    "solve_triangle": lambda a, b, is_upper: linalg.solve_triangular(a, b, upper=is_upper),
    "pinv": lambda a, atol, rtol: linalg.pinv(a, atol=atol, rtol=rtol),
    "exp": linalg.matrix_exp,
    "triu": torch.triu,
    "tril": torch.tril,
    "mirrored": _mirrored,
}


def compute_into(name: str, targets: list[Tensor], dtype: str, *args: Any) -> int:
    """Gives the `info`, or 0. Julia's matrices come with their axes reversed."""
    wide = getattr(torch, dtype)
    given = (torch.atleast_2d(x).mT.to(wide) if isinstance(x, Tensor) else x for x in args)
    found = _FUNCTIONS[name](*given)
    results = [found] if isinstance(found, Tensor) else list(found)
    for target, result in zip(targets, results, strict=False):
        target.copy_(result.t().reshape(target.shape))
    return int(results[-1]) if len(results) > len(targets) else 0
