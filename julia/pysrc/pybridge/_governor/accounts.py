"""How much of the time collections may take."""

import collections
import statistics

MIB = 2**20
HEADROOM = 8 * MIB  # the least growth that is worth a collection
FRUITFUL = 4 * MIB  # freed by one collection


class Account:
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


class MinorCost:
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
