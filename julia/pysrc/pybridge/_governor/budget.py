"""Budgets as people type them."""

import math
import numbers
import re
from dataclasses import dataclass

_ACCEPTED = (
    "Give a positive size such as '8GiB', '8 GB', '8g' or '0.5 GiB', "
    "a share of the limit such as '80%', or a whole number of bytes."
)
_FORM = re.compile(r"(\d+\.?\d*|\.\d+)\s*(%|b?|[kmgt](?:i?b?))", re.IGNORECASE | re.ASCII)


@dataclass(frozen=True)
class Budget:
    amount: float
    is_share: bool = False

    def bytes_of(self, capacity: int) -> int:
        return int(self.amount * capacity if self.is_share else self.amount)


def parse_budget(value: object, source: str = "the budget") -> Budget:
    """KB, MB, GB and TB are powers of 1000. KiB and the rest, and bare letters, are of 1024."""
    budget = None
    if isinstance(value, str):
        budget = _from_text(value.strip())
    elif isinstance(value, numbers.Real) and not isinstance(value, bool):
        budget = _from_bytes(float(value))
    if budget is None:
        raise ValueError(f"{source} cannot be {value!r}. {_ACCEPTED}")
    return budget


def _from_bytes(amount: float) -> Budget | None:
    # A fraction is refused, not rounded: 0.8 is more likely 80%, and 1.5 more likely GiB.
    return Budget(amount) if amount >= 1 and amount.is_integer() else None


def _from_text(text: str) -> Budget | None:
    match = _FORM.fullmatch(text)
    if match is None:
        return None
    number, unit = float(match[1]), match[2].lower()
    if unit == "%":
        return Budget(number / 100, is_share=True) if 0 < number <= 100 else None
    if unit in ("", "b"):
        return _from_bytes(number)
    amount = number * (1000 if unit[1:] == "b" else 1024) ** ("kmgt".index(unit[0]) + 1)
    return _from_bytes(float(round(amount))) if math.isfinite(amount) else None


def format_bytes(count: float) -> str:
    for unit, size in (("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10)):
        if count >= size:
            return f"{count / size:.1f} {unit}"
    return f"{count:.0f} B"
