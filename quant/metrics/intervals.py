"""95 % confidence intervals, from running totals."""

from math import sqrt

_Z = 1.959963984540054
_MOST_BATCHES = 8


def proportion_interval(hits: float, count: int) -> tuple[float, float]:
    """Wilson's interval, which stays honest near 0 and 1 and for few samples."""
    centre = hits + _Z**2 / 2
    half = _Z * sqrt(max(0.0, hits * (count - hits)) / count + _Z**2 / 4)
    return max(0.0, (centre - half) / (count + _Z**2)), min(1.0, (centre + half) / (count + _Z**2))


class RunningMean:
    """A mean and its variance, by Welford's method."""

    def __init__(self) -> None:
        self.count = 0
        self.total = 0.0
        self._squares = 0.0

    @property
    def mean(self) -> float:
        return self.total / max(self.count, 1)

    def add(self, value: float) -> None:
        step = value - self.mean
        self.count += 1
        self.total += value
        self._squares += step * (value - self.mean)

    def interval(self) -> tuple[float, float] | None:
        """Student's interval for the mean, which takes two values."""
        if self.count < 2:
            return None
        from scipy.special import stdtrit

        half = float(stdtrit(self.count - 1, 0.975)) * sqrt(
            abs(self._squares) / (self.count - 1) / self.count
        )
        return self.mean - half, self.mean + half

    def share_interval(self) -> tuple[float, float]:
        """For values that are 0 or 1."""
        return proportion_interval(self.total, self.count)


class SequenceMean(RunningMean):
    """A mean over frames, whose neighbours are alike. Its intervals use batch means, of 4 to 7 batches."""

    def __init__(self) -> None:
        super().__init__()
        self._totals: list[float] = []
        self._length, self._open = 1, 0.0

    def add(self, value: float) -> None:
        super().add(value)
        self._open += value
        if self.count % self._length == 0:
            self._totals.append(self._open)
            self._open = 0.0
        if len(self._totals) == _MOST_BATCHES:
            self._totals = [a + b for a, b in zip(self._totals[::2], self._totals[1::2], strict=True)]
            self._length *= 2

    def interval(self) -> tuple[float, float] | None:
        batches = RunningMean()
        for total in self._totals:
            batches.add(total / self._length)
        if (ends := batches.interval()) is None:
            return None
        half = (ends[1] - ends[0]) / 2
        return self.mean - half, self.mean + half

    def share_interval(self) -> tuple[float, float]:
        low, high = super().share_interval()
        lower, higher = self.interval() or (low, high)
        return max(0.0, min(low, lower)), min(1.0, max(high, higher))
