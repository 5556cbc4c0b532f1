"""What is known of each site in a program at which memory is read."""

import collections
import enum
import math

from pybridge._governor.accounts import HEADROOM, MIB

BRIDGE_CALL, END_OF_STEP = 0, 1  # any other number stands for the calls of one Python function
FLOORS = 32  # collections that a baseline remembers
WINDOW = 256  # readings below the baseline, after which it comes down


class Timing(enum.Enum):
    """How good a moment a site is for a collection."""

    GOOD = enum.auto()  # just before a call that takes memory or time
    POOR = enum.auto()  # the program has better ones
    UNKNOWN = enum.auto()


class CallSite:
    """One pool's use, as seen from one site."""

    def __init__(self, used: int, clean: int | None) -> None:
        self.clean = clean  # the use here with no old garbage, once that is known
        self.floors: collections.deque[int] = collections.deque(maxlen=FLOORS)  # left here
        self.collections_seen = 0
        self.passed_over = False  # whether it has left some growth to a better site
        self.spacing = 0  # the growth to wait for, lest live results be collected twice
        self.rises = 0  # collections in a row that each left more than the last
        self.stride = 0  # the growth that led to the last of them
        self._level = used
        self._window_peak = self._window_length = 0

    @property
    def baseline(self) -> int:
        """A site may be passed at several depths of a step, so this is the highest."""
        return max(self._level, max(self.floors, default=0))

    def watch(self, used: int, collections_so_far: int) -> None:
        if self.collections_seen != collections_so_far:
            # Another site has collected since the last pass, and a step should have only one.
            self.collections_seen, self._level, self.passed_over = collections_so_far, used, False
        self._window_peak = max(self._window_peak, used)
        self._window_length += 1
        if self._window_length == WINDOW:
            if self._window_peak < self.baseline:
                self.settle_at(self._window_peak)
                self.clean = None if self.clean is None else min(self.clean, self._window_peak)
            self._window_peak = self._window_length = 0

    def pass_over(self, used: int) -> None:
        self._level, self.passed_over = used, True

    def collected(self, used: int, collections_so_far: int) -> None:
        self.floors.append(used)
        self.collections_seen, self._level, self.passed_over = collections_so_far, used, False

    def settle_at(self, used: int) -> None:
        self.floors.clear()
        self._level = used

    def shift(self, fall: int, change_in_live: int) -> None:
        """Take note of a full collection."""
        self.floors = collections.deque((floor - fall for floor in self.floors), maxlen=FLOORS)
        self._level -= fall
        self.clean = None if self.clean is None else self.clean + change_in_live


class LeakDetector:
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
