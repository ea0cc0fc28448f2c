"""Whether the evaluation data looks like the calibration data."""

from collections import Counter
from collections.abc import Iterator, Mapping

import numpy as np

from npubench.findings import Finding
from npubench.models.graph import Array

Bounds = dict[str, tuple[float, float]]

# A few values a little outside are what any finite calibration set leaves.
_MARGIN = 0.05
_SHARE_OUTSIDE = 0.005
_LEAST_SHARE_OF_RANGE = 1 / 16


class InputRanges:
    """The lowest and highest value of each float input."""

    def __init__(self) -> None:
        self.bounds: Bounds = {}

    def add(self, feeds: Mapping[str, Array]) -> None:
        """Widen the bounds to hold one sample."""
        for name, values in feeds.items():
            if values.dtype.kind == "f" and values.size:
                low, high = self.bounds.get(name, (np.inf, -np.inf))
                self.bounds[name] = min(low, float(values.min())), max(high, float(values.max()))


class RangeCheck:
    """Compares the inputs' ranges with those that were `calibrated`."""

    def __init__(self, calibrated: Bounds) -> None:
        self._calibrated = calibrated
        self._seen = InputRanges()
        self._values: Counter[str] = Counter()
        self._outside: Counter[str] = Counter()

    def add(self, feeds: Mapping[str, Array]) -> None:
        """Count one sample."""
        self._seen.add({name: feeds[name] for name in self._calibrated})
        for name, (low, high) in self._calibrated.items():
            values, margin = feeds[name], _MARGIN * (high - low)
            self._values[name] += values.size
            self._outside[name] += int(np.count_nonzero((values < low - margin) | (values > high + margin)))

    def findings(self) -> Iterator[Finding]:
        """A warning for each input that leaves its calibrated range, or uses little of it."""
        for name, (low, high) in self._seen.bounds.items():
            floor, ceiling = self._calibrated[name]
            share = self._outside[name] / self._values[name]
            ranges = (
                f"{name} spans {low:.3g} to {high:.3g}, but was calibrated on {floor:.3g} to {ceiling:.3g}"
            )
            advice = "Calibrate on data like the evaluation data, preprocessed the same way."
            if share > _SHARE_OUTSIDE:
                yield Finding("range-drift", f"{ranges}: {share:.1%} of its values are outside. {advice}")
            elif 0 < high - low < _LEAST_SHARE_OF_RANGE * (ceiling - floor):
                yield Finding("range-drift", f"{ranges}, so few integer levels are used. {advice}")
