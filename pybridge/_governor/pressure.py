"""The pressure check, which joins the readings to the policy, and its settings."""

import collections
import os
import threading
import time

from pybridge._governor.budget import Budget, parse_budget
from pybridge._governor.ladder import Reclaimed, in_julia, ladder
from pybridge._governor.policy import Action, Policy, Reading
from pybridge._governor.readings import Gauges, keep_freed_pages

# Automatic checks take about 1% of the time, or up to 6% when memory is growing fast.
_LONGEST_WAIT, _SHORTEST_WAIT = 100, 16  # times a check's own cost


class _Governor:
    def __init__(self, budget: Budget | None, *, eager: bool) -> None:
        text = os.environ.get("PYBRIDGE_BUDGET", "")
        self._budget = budget or (parse_budget(text, "PYBRIDGE_BUDGET") if text.strip() else None)
        self._eager = eager or self._budget is not None
        self._gauges = Gauges()
        self._policies: dict[str, Policy] = {}
        self._busy = threading.Lock()
        self._costs: collections.deque[float] = collections.deque(maxlen=8)
        self._read()

    def _read(self) -> list[tuple[Policy, Reading]]:
        pools = []
        for name, reading in self._gauges.read().items():
            if name not in self._policies:
                # On the host a budget does not count the runtimes and what was loaded before.
                origin = reading.used if name.startswith("host") else 0
                self._policies[name] = Policy(
                    reading, time.monotonic(), origin=origin, budget=self._budget, eager=self._eager
                )
            pools.append((self._policies[name], reading))
        return pools

    def check(self, end_of_step: bool) -> tuple[bool, float]:
        """Collect if need be. Returns whether it did, and the seconds until the next check."""
        if self._busy.locked():
            return False, 0.0
        with self._busy:
            began = time.perf_counter()
            pools = self._read()
            now = time.monotonic()
            action = _strongest([p.decide(r, now, end_of_step=end_of_step) for p, r in pools])
            self._costs.append(time.perf_counter() - began)
            collected = action is not Action.NOTHING
            while action is not Action.NOTHING:
                if self._eager:  # which only `govern` or a budget makes it
                    keep_freed_pages()
                started = time.monotonic()
                if action is Action.LADDER:
                    ladder()
                else:
                    in_julia("julia_minor" if action is Action.MINOR else "julia_full")
                now = time.monotonic()
                pools = self._read()
                action = _strongest([p.after(action, r, started, now) for p, r in pools])
            patience = min(policy.patience(reading) for policy, reading in pools)
            cost = min(self._costs)  # not that of a check that was held up, or read the limits
            wait = max(min(_LONGEST_WAIT * cost, patience), _SHORTEST_WAIT * cost)
            return collected, wait

    def start_afresh(self) -> None:
        for policy, reading in self._read():
            policy.start_from(reading)


def _strongest(actions: list[Action]) -> Action:
    return max(actions, key=lambda action: action.value)


_governor: _Governor | None = None


def check(end_of_step: bool) -> tuple[bool, float]:
    global _governor
    if _governor is None:
        _governor = _Governor(None, eager=False)
    return _governor.check(end_of_step)


def checks_automatically() -> bool:
    setting = os.environ.get("PYBRIDGE_GOVERNOR", "")
    if setting not in ("", "on", "off"):
        raise ValueError(f"PYBRIDGE_GOVERNOR is {setting!r}. Set it to on or off, or unset it.")
    return setting != "off"


def govern(enabled: bool = True, *, budget: str | float | None = None) -> None:
    """Collect Julia's garbage at the first sign of growth, and hold memory to `budget`.

    Args:
        enabled: False goes back to the defaults, which collect only once a leak shows.
        budget: ``"8GiB"``, ``"8 GB"``, ``"8g"``, ``"80%"`` or a number of bytes; by default
            ``PYBRIDGE_BUDGET``. It applies to each device, and to the host's growth from now.
            Live data may exceed it: nothing fails, and collections do not run wild.
    """
    global _governor
    if not isinstance(enabled, bool):
        raise TypeError(f"govern takes True or False. For a budget, write budget={enabled!r}.")
    parsed = None if budget is None else parse_budget(budget)
    if parsed is not None and not enabled:
        raise ValueError("govern(False) takes no budget. Leave out one or the other.")
    _governor = _Governor(parsed, eager=enabled)


def maybe_reclaim() -> bool:
    """Collect if memory is under pressure, and say whether it did. Cheap enough for every step.

    Scope exits and bridge calls run this check on their own. It starts neither Julia nor a device.
    """
    return check(end_of_step=True)[0]


def reclaim() -> Reclaimed:
    """Give back all that can be given back now, from both collectors and from torch's caches.

    This takes a full collection or more, so keep it out of the training step. It starts neither
    Julia nor a device.
    """
    result = ladder(pinned_cache=True)
    if _governor is not None:
        _governor.start_afresh()
    return result


def reclaim_for_julia() -> tuple[int, tuple[tuple[str, int], ...]]:
    result = reclaim()
    return result.freed_bytes, tuple(result.stages.items())


def set_budget(enabled: bool, budget: str | float | None) -> None:
    govern(enabled, budget=budget)
