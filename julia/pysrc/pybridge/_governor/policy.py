"""When to collect. It sees only numbers and a clock that it is given, so a series can be replayed.

Julia makes old whatever two collections find alive, and only a full collection frees what is old.
So a step should have one collection at most, where it holds least. To that end, growth is measured
from one pass of a *site* to the next: a step's own working set is then no growth, and the first
site to see any is at the start of the next step.

- Growth past the *allowance* is always collected. That is the bound.
- Once a leak is known or likely, far smaller growth is collected too.
- What minor collections leave behind is either live or old. A full collection tells which.
"""

import enum
import math
from dataclasses import dataclass

from pybridge._governor.accounts import FRUITFUL, HEADROOM, MIB, Account, MinorCost
from pybridge._governor.budget import Budget
from pybridge._governor.call_sites import BRIDGE_CALL, END_OF_STEP, CallSite, LeakDetector, Timing

DEFAULT_ALLOWANCE = 256 * MIB
MINOR_SHARE = 0.03  # of wall time
FULL_SHARE = 0.015
FIRST_FULL_SECONDS = 0.1  # assumed until one has been timed
ROUTINE_SECONDS = 60  # between the full collections that no growth calls for
RENEWAL_LENGTH = 3  # collections
FASTEST_GROWTH = 5e9  # bytes a second


class Action(enum.Enum):
    NOTHING = enum.auto()
    MINOR = enum.auto()  # Julia's young generation
    RENEWAL = enum.auto()  # the same, after which Julia spreads a full collection over the next two
    FULL = enum.auto()  # all of Julia's heap, now
    LADDER = enum.auto()  # both collectors, then the caches


@dataclass(frozen=True)
class Reading:
    """One pool of memory: the host's, or a device's."""

    used: int
    limit: int  # the value of `used` at which allocation would fail
    capacity: int  # what a budget in percent is a share of
    exact: bool = True  # false if `used` may not fall when memory is freed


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
        self._minors = Account(MINOR_SHARE, now - 1, credit=1)
        self._fulls = Account(FULL_SHARE, now + FIRST_FULL_SECONDS / FULL_SHARE, credit=0)
        self._minor_cost = MinorCost()
        self._garbage_rate = 0.0
        self._last_minor = self._last_full = now
        self._period = math.inf
        self._renewing = 0  # collections until a renewal is over
        self._renewal_seconds = 0.0
        self.start_from(first)

    def start_from(self, reading: Reading) -> None:
        """Forget the sites, as after a `reclaim` that the user asked for."""
        used = reading.used
        self._sites = {key: CallSite(used, clean=used) for key in (BRIDGE_CALL, END_OF_STEP)}
        self._site = self._sites[BRIDGE_CALL]  # of the last decision
        self._collections = 0
        self._left = self._most_left = self._clean = self._at_last_decision = used
        self._detector = LeakDetector(used)
        self._origin = min(self._origin, used)

    def patience(self, reading: Reading, *, for_peak: bool) -> float:
        """The seconds for which the last decision's site can safely go unread."""
        seconds = self._room(reading) / FASTEST_GROWTH
        if self._garbage_rate:
            seconds = min(seconds, self._headroom() / self._garbage_rate / (8 if for_peak else 2))
        return seconds

    def _live(self, used: int) -> int:
        return max(used - self._origin, 0)

    def _headroom(self) -> int:
        return max(HEADROOM, self._live(self._site.baseline) // 10)

    def _hard_allowance(self, baseline: int, reading: Reading) -> int:
        """The growth that the budget and the real limit leave room for."""
        room = max((reading.limit - baseline) // 2, reading.limit // 100)
        if self._budget is None:
            return room
        # A budget that live data has filled would otherwise be collected at every check.
        budget, live = self._budget.bytes_of(reading.capacity), self._live(baseline)
        return min(room, max(budget - live, budget // 4, live // 4, MIB))

    def _allowance(self, baseline: int, reading: Reading) -> int:
        hard = self._hard_allowance(baseline, reading)
        return (
            hard if self._budget else min(hard, max(DEFAULT_ALLOWANCE, self._live(baseline) // 2))
        )

    def _room(self, reading: Reading) -> int:
        """How much more may be used here before a collection is forced."""
        baseline = self._site.baseline
        return baseline + self._allowance(baseline, reading) - reading.used

    def decide(
        self,
        reading: Reading,
        now: float,
        *,
        end_of_step: bool,
        key: int = BRIDGE_CALL,
        timing: Timing = Timing.UNKNOWN,
    ) -> Action:
        used = self._at_last_decision = reading.used
        if end_of_step:
            key = END_OF_STEP
            self._detector.step_ended(used)
        if key not in self._sites:
            self._sites[key] = CallSite(used, clean=None)
        site = self._site = self._sites[key]
        site.watch(used, self._collections)
        if used > self._most_left + self._hard_allowance(self._most_left, reading):
            return self._minor(now)  # whatever this site has seen
        if self._has_grown(reading, now, timing):
            if timing is not Timing.POOR or site.passed_over:
                return self._minor(now)
            site.pass_over(used)
        budget = self._budget and self._budget.bytes_of(reading.capacity)
        if budget and self._live(min(used, self._left)) > budget and self._fulls.is_open(now):
            return Action.FULL
        return Action.NOTHING

    def _has_grown(self, reading: Reading, now: float, timing: Timing) -> bool:
        if self._room(reading) < 0:
            return True
        if not (self._eager or self._detector.sees_leak()):
            return False
        # A poor site waits for this much twice.
        headroom = self._headroom() // (1 if timing is Timing.UNKNOWN else 2)
        grown = reading.used > self._site.baseline + max(headroom, self._site.spacing)
        if grown and timing is Timing.GOOD:
            return True  # no more often than one placed by hand, so its time is not rationed
        overdue = now - self._last_minor >= self._period
        return (grown or overdue) and self._minors.is_open(now)

    def _minor(self, now: float) -> Action:
        clean, floors = self._site.clean, self._site.floors
        left_behind = clean is not None and floors and floors[-1] > clean + self._headroom()
        # Now and then even if nothing has grown: data that was live may have been dropped.
        due = left_behind or now - self._last_full > ROUTINE_SECONDS
        renews = due and self._eager and not self._renewing and self._fulls.is_open(now)
        return Action.RENEWAL if renews else Action.MINOR

    def after(self, action: Action, reading: Reading, started: float, ended: float) -> Action:
        """Learn from a collection, whichever pool asked for it, and say what should follow."""
        used = reading.used
        self._origin = min(self._origin, used)
        self._detector = LeakDetector(used)
        freed, self._at_last_decision = self._at_last_decision - used, used
        self._collections += 1
        if action is Action.RENEWAL:
            self._renewing, self._renewal_seconds = RENEWAL_LENGTH, 0
        following = Action.NOTHING
        if action in (Action.FULL, Action.LADDER):
            self._after_full(used, started, ended)
        elif self._renewing == 1:
            self._after_full(used, started - self._renewal_seconds, ended)
        else:
            following = self._after_minor(reading, freed, started, ended)
        self._site.collected(used, self._collections)
        self._left, self._most_left = used, max(self._most_left, used)
        return following

    def _after_full(self, used: int, started: float, ended: float) -> None:
        self._fulls.charge(started, ended)
        self._last_minor = self._last_full = ended  # or its time would count as a lull in garbage
        self._renewing = 0
        site = self._site
        fall = max(site.baseline - used, 0)
        # Results that are held across collections become old, unless those are further apart.
        too_close = site.rises >= 2 and fall >= site.stride
        site.spacing = site.stride * 3 // 2 if too_close else site.spacing * 9 // 10
        site.rises = 0
        change_in_live = 0 if site.clean is None else used - site.clean
        for other in self._sites.values():
            other.shift(fall, change_in_live)
        self._most_left -= fall
        self._clean = site.clean = used

    def _after_minor(self, reading: Reading, freed: int, started: float, ended: float) -> Action:
        if self._renewing:
            self._renewing -= 1
            self._renewal_seconds += ended - started
        else:
            self._minors.charge(ended - self._minor_cost.of(ended - started, freed), ended)
        self._eager |= freed >= FRUITFUL or not reading.exact
        site, used = self._site, reading.used
        elapsed, self._last_minor = started - self._last_minor, started
        rise = used - (site.floors[-1] if site.floors else site.baseline)
        # It falls slowly, so that one slow step does not make the next one's peak go unread.
        self._garbage_rate = max((freed + rise) / max(elapsed, 1e-6), 0.9 * self._garbage_rate)
        if not reading.exact and freed + rise > HEADROOM:
            # Freed memory that stays resident hides the next garbage, so a wait for more growth
            # would be longer each time. Keep to the fastest pace that was needed instead.
            self._period = min(self._period, elapsed)
        if rise >= max(MIB, freed // 16):
            site.rises, site.stride = site.rises + 1, freed + rise
        elif not self._renewing:
            site.rises = 0
        if site.clean is None:
            # What a first step leaves behind is most likely live: gradients, or results.
            site.clean, most = used, self._clean + self._hard_allowance(self._clean, reading)
        else:
            most = site.clean + self._allowance(site.clean, reading)
        return Action.LADDER if used > most else Action.NOTHING
