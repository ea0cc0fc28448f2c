"""95 % confidence intervals, from running totals."""

from math import sqrt

_Z = 1.959963984540054


def proportion_interval(hits: float, count: int) -> tuple[float, float]:
    """Wilson's interval, which stays honest near 0 and 1 and for few samples."""
    centre = hits + _Z**2 / 2
    half = _Z * sqrt(max(0.0, hits * (count - hits)) / count + _Z**2 / 4)
    return max(0.0, (centre - half) / (count + _Z**2)), min(1.0, (centre + half) / (count + _Z**2))


class RunningMean:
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
