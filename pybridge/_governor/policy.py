"""When to collect. It sees only numbers and a clock that it is given, so a series can be replayed.

Growth is measured from the *baseline*, which is what recent collections left. They happen where
memory is highest, so the baseline includes the step's own working set.

- Growth past the *allowance* is always collected. That is the bound.
- Once a leak is known or likely, far smaller growth is collected too, within a share of the time.
- What minor collections leave behind is either live or old. A full collection tells which, and
  the baseline rises if it was live.
"""

import collections
import enum
import math
import statistics
from dataclasses import dataclass

from pybridge._governor.budget import Budget

MIB = 2**20
DEFAULT_ALLOWANCE = 256 * MIB
HEADROOM = 8 * MIB
FRUITFUL = 4 * MIB  # freed by one collection
MINOR_SHARE = 0.03  # of wall time
FULL_SHARE = 0.015
FIRST_FULL_SECONDS = 0.1  # assumed until one has been timed
FASTEST_GROWTH = 5e9  # bytes a second
FLOORS = 4  # collections that the baseline remembers
WINDOW = 256  # readings below the baseline, after which it comes down


class Action(enum.Enum):
    NOTHING = enum.auto()
    MINOR = enum.auto()  # Julia's young generation
    FULL = enum.auto()  # all of Julia's heap
    LADDER = enum.auto()  # both collectors, then the caches


@dataclass(frozen=True)
class Reading:
    """One pool of memory: the host's, or a device's."""

    used: int
    limit: int  # the value of `used` at which allocation would fail
    capacity: int  # what a budget in percent is a share of
    exact: bool = True  # false if `used` may not fall when memory is freed


class _Account:
    """Keeps one kind of work within a share of wall time."""

    def __init__(self, share: float, opens_at: float, credit: float) -> None:
        self._share = share
        self._opens_at = opens_at
        self._credit = credit  # seconds of quiet that may be saved up

    def is_open(self, now: float) -> bool:
        return now >= self._opens_at

    def charge(self, started: float, ended: float) -> None:
        # Old debts lapse, or a spell of forced collections would be paid for long after.
        since = min(max(self._opens_at, started - self._credit), started)
        self._opens_at = since + (ended - started) / self._share


class _MinorCost:
    """How much of a minor collection's time could be saved by running fewer."""

    def __init__(self) -> None:
        self._recent = collections.deque([0.0] * 5, maxlen=5)
        self._per_byte_when_small: collections.deque[float] = collections.deque(maxlen=3)

    def of(self, seconds: float, freed: int) -> float:
        self._recent.append(seconds)
        if FRUITFUL <= freed <= 2 * HEADROOM:
            self._per_byte_when_small.append(seconds / freed)
        elif freed > HEADROOM and seconds / freed > min(self._per_byte_when_small or [1]) / 1.5:
            return 0  # no cheaper in bulk, as with many tiny tensors: waiting only takes memory
        # One that was held up, or had to compile, must not hold the next ones back.
        return statistics.median(self._recent)


class _LeakDetector:
    """Tells a leak from a warm-up, without collecting, by the use at the end of each step."""

    def __init__(self, used: int) -> None:
        self._last = used
        self._rises: list[int] = []

    def step_ended(self, used: int) -> None:
        rise, self._last = used - self._last, used
        self._rises = [*self._rises[-2:], rise] if rise >= MIB else []

    def sees_leak(self) -> bool:
        """After three rises in a row, or two that are large and alike, as a warm-up's are not."""
        rises = self._rises
        if len(rises) == 2:
            return min(rises) > HEADROOM and math.isclose(*rises, rel_tol=0.05)
        return len(rises) == 3


class Policy:
    """The decisions for one pool.

    Args:
        origin: The use that a budget does not count.
        eager: Whether to assume a leak from the start.
    """

    def __init__(
        self, first: Reading, now: float, *, origin: int, budget: Budget | None, eager: bool
    ) -> None:
        self._origin = origin
        self._budget = budget
        self._eager = eager
        self._floors = collections.deque([first.used], maxlen=FLOORS)
        self._clean = first.used  # what the last full collection left
        self._minors = _Account(MINOR_SHARE, now - 1, credit=1)
        self._fulls = _Account(FULL_SHARE, now + FIRST_FULL_SECONDS / FULL_SHARE, credit=0)
        self._headroom = HEADROOM
        self._rising_floors = 0
        self._garbage_rate = 0.0
        self._minor_cost = _MinorCost()
        self._detector = _LeakDetector(first.used)
        self._window_peak = self._window_length = 0
        self._last_minor = now
        self._period = math.inf
        self._at_last_decision = first.used

    def patience(self, reading: Reading) -> float:
        """The seconds for which the next reading can safely wait."""
        seconds = self._room(reading) / FASTEST_GROWTH
        if self._garbage_rate:  # often enough to find each step's highest point
            seconds = min(seconds, self._headroom_now() / self._garbage_rate / 8)
        return seconds

    def _room(self, reading: Reading) -> int:
        """How much more may be used before a collection is forced."""
        baseline = max(self._floors)
        return baseline + self._allowance(baseline, reading) - reading.used

    def _live(self, used: int) -> int:
        return max(used - self._origin, 0)

    def _allowance(self, baseline: int, reading: Reading) -> int:
        live = self._live(baseline)
        if self._budget is None:
            allowance = max(DEFAULT_ALLOWANCE, live // 2)
        else:
            # A budget that live data has filled would otherwise be collected at every check.
            budget = self._budget.bytes_of(reading.capacity)
            allowance = max(budget - live, budget // 4, live // 4, MIB)
        return min(allowance, max((reading.limit - baseline) // 2, reading.limit // 100))

    def decide(self, reading: Reading, now: float, *, end_of_step: bool) -> Action:
        used = self._at_last_decision = reading.used
        self._watch(used, end_of_step)
        baseline = max(self._floors)
        if self._room(reading) < 0:
            return Action.MINOR
        suspected = self._eager or self._detector.sees_leak()
        grown = used > baseline + self._headroom_now()
        overdue = now - self._last_minor >= self._period
        if suspected and (grown or overdue) and self._minors.is_open(now):
            return Action.MINOR
        budget = self._budget and self._budget.bytes_of(reading.capacity)
        if budget and self._live(min(used, self._floors[-1])) > budget and self._fulls.is_open(now):
            return Action.FULL
        return Action.NOTHING

    def _watch(self, used: int, end_of_step: bool) -> None:
        if end_of_step:
            self._detector.step_ended(used)
        self._window_peak = max(self._window_peak, used)
        self._window_length += 1
        if self._window_length == WINDOW:
            if self._window_peak < max(self._floors):
                self._settle_at(self._window_peak)
                self._clean = min(self._clean, self._window_peak)
            self._window_peak = self._window_length = 0

    def _settle_at(self, used: int) -> None:
        self._floors.clear()
        self._floors.append(used)

    def start_from(self, reading: Reading) -> None:
        """Take note of a `reclaim` that the user asked for."""
        self._settle_at(reading.used)
        self._clean = reading.used
        self._detector = _LeakDetector(reading.used)
        self._origin = min(self._origin, reading.used)

    def after(self, action: Action, reading: Reading, started: float, ended: float) -> Action:
        """Learn from a collection, whichever pool asked for it, and say what should follow."""
        used = reading.used
        self._origin = min(self._origin, used)
        self._detector = _LeakDetector(used)
        freed, self._at_last_decision = self._at_last_decision - used, used
        if action is Action.MINOR:
            return self._after_minor(reading, freed, started, ended)
        self._fulls.charge(started, ended)
        self._last_minor = ended  # or its time would count as a lull in the garbage
        self._headroom = max(self._headroom * 9 // 10, HEADROOM)
        if freed >= FRUITFUL:
            self._floors.clear()
        self._floors.append(used)
        self._clean = used
        return Action.NOTHING

    def _after_minor(self, reading: Reading, freed: int, started: float, ended: float) -> Action:
        self._minors.charge(ended - self._minor_cost.of(ended - started, freed), ended)
        self._eager |= freed >= FRUITFUL or not reading.exact
        elapsed, self._last_minor = started - self._last_minor, started
        rise = reading.used - self._floors[-1]
        # It falls slowly, so that one slow step does not make the next one's peak go unread.
        self._garbage_rate = max((freed + rise) / max(elapsed, 1e-6), 0.9 * self._garbage_rate)
        if not reading.exact and freed + rise > HEADROOM:
            # Freed memory that stays resident hides the next garbage, so a wait for more growth
            # would be longer each time. Keep to the fastest pace that was needed instead.
            self._period = min(self._period, elapsed)
        # Julia makes old whatever two collections find alive, such as a result that is held
        # across a step. If each leaves more than the last, they are too close together.
        self._rising_floors = self._rising_floors + 1 if min(rise, freed) >= MIB else 0
        if self._rising_floors >= 2:
            self._headroom = max(self._headroom, (freed + rise) * 5 // 4)
            self._rising_floors = 0
        self._floors.append(reading.used)
        if reading.used > self._clean + self._allowance(self._clean, reading):
            return Action.LADDER
        # Now and then even if nothing has grown: data that was live may have been dropped.
        return Action.FULL if self._eager and self._fulls.is_open(ended) else Action.NOTHING

    def _headroom_now(self) -> int:
        return max(self._headroom, self._live(max(self._floors)) // 10)
