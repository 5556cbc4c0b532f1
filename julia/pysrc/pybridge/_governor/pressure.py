"""The pressure check, which joins the readings to the policy, and its settings."""

import collections
import os
import threading
import time
from collections.abc import Iterable
from dataclasses import dataclass

from pybridge._governor.accounts import MIB
from pybridge._governor.budget import Budget, parse_budget
from pybridge._governor.call_sites import BRIDGE_CALL, END_OF_STEP, Timing
from pybridge._governor.ladder import Reclaimed, in_julia, ladder
from pybridge._governor.policy import Action, Policy, Reading
from pybridge._governor.readings import Gauges, keep_freed_pages

# A site's checks take about 1% of the time, or up to 6% when memory is growing fast.
_LONGEST_WAIT, _SHORTEST_WAIT = 100, 16  # times a check's own cost
_STAGES = {Action.MINOR: "julia_minor", Action.RENEWAL: "julia_renewal", Action.FULL: "julia_full"}
_FIRST_CHECKS = 3  # of a function's calls, which come without a wait
_HEAVY_BYTES, _HEAVY_SECONDS = MIB, 0.01
_REWEIGHING = 8  # checks of a light function for each reading after it, which costs as much again

_Pools = list[tuple[Policy, Reading]]


@dataclass
class _Callee:
    """What the last checked call of one Python function did."""

    checks: int = 0
    began: float = 0  # in CPU time, since a busy machine may hold up any call
    used: int = 0
    is_heavy: bool = False


class _Governor:
    def __init__(self, budget: Budget | None, *, eager: bool) -> None:
        text = os.environ.get("PYBRIDGE_BUDGET", "")
        self._budget = budget or (parse_budget(text, "PYBRIDGE_BUDGET") if text.strip() else None)
        self._eager = eager or self._budget is not None
        self._gauges = Gauges()
        self._policies: dict[str, Policy] = {}
        self._callees: dict[int, _Callee] = collections.defaultdict(_Callee)
        self._knows_heavy_calls = False
        self._busy = threading.Lock()
        self._costs: collections.deque[float] = collections.deque(maxlen=8)
        self._read()

    def _read(self) -> _Pools:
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

    def check(self, key: int) -> tuple[bool, float]:
        """Collect if need be. Returns whether it did, and the seconds until the next check."""
        if self._busy.locked():
            return False, 0.0
        with self._busy:
            began = time.perf_counter()
            end_of_step = key == END_OF_STEP
            callee = None if end_of_step or key == BRIDGE_CALL else self._callees[key]
            timing = Timing.POOR if self._knows_heavy_calls and not end_of_step else Timing.UNKNOWN
            timing = Timing.GOOD if callee and callee.is_heavy else timing
            pools, now = self._read(), time.monotonic()
            action = _strongest(
                p.decide(r, now, end_of_step=end_of_step, key=key, timing=timing) for p, r in pools
            )
            self._costs.append(time.perf_counter() - began)
            if action is not Action.NOTHING:
                pools = self._collect(action)
            if callee:
                callee.checks += 1
                callee.began, callee.used = time.thread_time(), _total(pools)
            return action is not Action.NOTHING, self._wait(pools, callee)

    def _collect(self, action: Action) -> _Pools:
        if self._eager:  # which only `govern` or a budget makes it
            keep_freed_pages()
        while True:
            started = time.monotonic()
            if action is Action.LADDER:
                ladder()
            else:
                in_julia(_STAGES[action])
            now, pools = time.monotonic(), self._read()
            action = _strongest([p.after(action, r, started, now) for p, r in pools])
            if action is Action.NOTHING:
                return pools

    def _wait(self, pools: _Pools, callee: _Callee | None) -> float:
        if callee and callee.checks < _FIRST_CHECKS:
            return 0.0
        patience = min(policy.patience(reading, for_peak=not callee) for policy, reading in pools)
        cost = min(self._costs)  # not that of a check that was held up, or read the limits
        if callee and not callee.is_heavy:
            cost *= len(self._callees)  # which share the time
        return max(min(_LONGEST_WAIT * cost, patience), _SHORTEST_WAIT * cost)

    def weigh(self, key: int) -> None:
        callee = self._callees.get(key)
        if callee is None or self._busy.locked():
            return
        # A call near the line must not waver: each move of the collection leaves a step without.
        if time.thread_time() - callee.began >= _HEAVY_SECONDS / (4 if callee.is_heavy else 1):
            callee.is_heavy = True
        elif callee.is_heavy or callee.checks <= _FIRST_CHECKS or callee.checks % _REWEIGHING == 0:
            callee.is_heavy = _total(self._read()) - callee.used >= _HEAVY_BYTES
        self._knows_heavy_calls |= callee.is_heavy

    def start_afresh(self) -> None:
        for policy, reading in self._read():
            policy.start_from(reading)


def _total(pools: _Pools) -> int:
    return sum(reading.used for _, reading in pools)


def _strongest(actions: Iterable[Action]) -> Action:
    return max(actions, key=lambda action: action.value)


_governor: _Governor | None = None


def _current() -> _Governor:
    global _governor
    if _governor is None:
        _governor = _Governor(None, eager=False)
    return _governor


class _Unchecked(threading.local):
    """A context manager for many short calls that leave no garbage, and so need no check."""

    depth = 0

    def __enter__(self) -> None:
        self.depth += 1

    def __exit__(self, *_: object) -> None:
        self.depth -= 1


unchecked = _Unchecked()


def check(key: int) -> float:
    """Check at a site, and say for how many seconds it can be left alone."""
    return 0.0 if unchecked.depth else _current().check(key)[1]


def weigh(key: int) -> None:
    """Note whether the call that followed the check at `key` took memory or time."""
    if _governor is not None:
        _governor.weigh(key)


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
            ``PYBRIDGE_BUDGET``. It applies to each device, and to the growth of CPU memory from
            now. It only says when to collect, and makes no allocation fail.
    """
    global _governor
    if not isinstance(enabled, bool):
        raise TypeError(f"govern takes True or False. For a budget, write budget={enabled!r}.")
    parsed = None if budget is None else parse_budget(budget)
    if parsed is not None and not enabled:
        raise ValueError("govern(False) takes no budget. Leave out one or the other.")
    _governor = _Governor(parsed, eager=enabled)


def maybe_reclaim() -> bool:
    """Collect garbage if memory has grown enough to need it, and return whether it did.

    It is cheap enough for every step. The end of a scope and calls between the languages run
    this check on their own. It starts neither Julia nor a device.
    """
    return _current().check(END_OF_STEP)[0]


def reclaim() -> Reclaimed:
    """Free all the garbage of both languages now, and empty torch's caches.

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
