"""Calibration strategies: from a tensor's statistics to the range that its integers cover."""

import re
from dataclasses import dataclass

import numpy as np

from npubench.models.graph import Array
from npubench.quant.calibration.statistics import Detail, Statistics

_SPELLING = re.compile(
    r"(?P<kind>mean|extrema)|(?P<count>\d+)(?P<counted>std|kld)|(?P<bare>kld)"
    r"|(?P<factor>\d+\.?\d*)?(?P<scaled>percentile|aciq_gauss|aciq_laplace)"
)
_DETAIL = {
    "std": Detail.MOMENTS,
    "aciq_gauss": Detail.MOMENTS,
    "aciq_laplace": Detail.DEVIATION,
    "kld": Detail.HISTOGRAM,
}
# The clipping bound, in deviations, that minimises the squared error at 4 to 16 bits (Banner et al., 2018).
_ACIQ_BOUNDS = {
    "aciq_gauss": (2.55, 2.93, 3.28, 3.61, 3.92, 4.21, 4.49, 4.75, 4.99, 5.24, 5.47, 5.69, 5.89),
    "aciq_laplace": (5.03, 6.2, 7.41, 8.64, 9.89, 11.16, 12.44, 13.73, 15.02, 16.33, 17.64, 18.95, 20.27),
}
_KLD_CANDIDATES = 10


@dataclass(frozen=True)
class CalibrationMethod:
    """A rule that picks a range: extremes, deviations, ACIQ (Banner et al., 2018) or least KL divergence."""

    kind: str
    number: float = 1.0

    @classmethod
    def parse(cls, text: str) -> "CalibrationMethod":
        """The method that a cfg's text names, or `ValueError`."""
        match = _SPELLING.fullmatch(text)
        if match is None:
            raise ValueError(
                "use mean, extrema, <N>std, <R>percentile, <R>aciq_gauss, <R>aciq_laplace or <N>kld"
            )
        if match["bare"]:
            return cls("kld", _KLD_CANDIDATES)
        kind = match["kind"] or match["counted"] or match["scaled"]
        return cls(kind, float(match["count"] or match["factor"] or 1))

    def __str__(self) -> str:
        is_bare = self.number == 1 and self.kind not in ("std", "kld")
        return self.kind if is_bare else f"{self.number:g}{self.kind}"

    @property
    def detail(self) -> Detail:
        """The statistics that it needs."""
        return _DETAIL.get(self.kind, Detail.EXTREMES)

    def ranges(self, seen: Statistics, bits: int, symmetric: bool) -> tuple[Array, Array]:
        """Each row's low and high end, widened to contain zero."""
        low, high = self.ends(seen, bits, symmetric)
        return np.minimum(low, 0), np.maximum(high, 0)

    def ends(self, seen: Statistics, bits: int, symmetric: bool) -> tuple[Array, Array]:
        """Each row's low and high end."""
        if self.kind == "mean":
            return seen.low, seen.high
        if self.kind in ("extrema", "percentile"):
            # The vendor's "percentile" is a fraction of the extremes.
            return seen.smallest * self.number, seen.largest * self.number
        if self.kind == "kld":
            assert seen.histogram is not None
            rows = zip(seen.histogram, seen.low, seen.high, strict=True)
            low, high = np.array([_least_divergent(*row, 1 << bits, int(self.number)) for row in rows]).T
            return low, high
        spread = seen.deviation if self.kind == "aciq_laplace" else seen.std
        assert seen.mean is not None
        assert spread is not None
        if self.kind == "std":
            reach = self.number * spread
            return np.maximum(seen.low, seen.mean - reach), np.minimum(seen.high, seen.mean + reach)
        reach = _ACIQ_BOUNDS[self.kind][bits - 4] * spread
        if symmetric:
            bound = abs(seen.mean) + reach * self.number
            return -bound, bound
        low = np.maximum(seen.low, seen.mean - reach)
        return low, low + 2 * reach * self.number


def _least_divergent(
    histogram: Array, low: np.float32, high: np.float32, levels: int, finalists: int
) -> tuple[np.float32, np.float32]:
    """The widest of the windows whose `levels`-step version loses least, by Kullback-Leibler divergence."""
    bins = len(histogram)
    if bins <= levels or not histogram.any():
        return low, high
    first = int(
        np.clip(histogram.argmax() - levels // 2 + (histogram.argmax() >= bins // 2), 0, bins - levels)
    )
    first = 0 if low >= 0 else bins - levels if high <= 0 else first
    widest = max(first, bins - levels - first)
    padded = np.pad(histogram.astype(np.float64), (widest - first, widest - (bins - levels - first)))
    divergence = _window_divergences(padded / padded.sum(), widest, levels)
    growth = int(np.argsort(divergence, kind="stable")[: max(2, finalists)].max())
    width = (high - low) / np.float32(bins)
    return low + max(first - growth, 0) * width, high - max(bins - levels - first - growth, 0) * width


def _window_divergences(share: Array, widest: int, levels: int) -> Array:
    """KL(P || Q) for the central window of `levels` bins grown by 0 to `widest` bins on each side.

    Q is flat over the occupied bins of each run, so KL = sum(p log p) - sum(mass log(mass / occupied)), and
    running totals give every window at once.
    """
    growth = np.arange(widest + 1)
    start, stop = widest - growth, widest + levels + growth
    lengths = (stop - start) // levels
    total, occupied, entropy = (np.append(0, np.cumsum(x)) for x in (share, share > 0, _x_log(share, 1)))

    def run_term(first: Array, last: Array, outside: Array | int = 0, newly_filled: Array | int = 0) -> Array:
        filled = occupied[last] - occupied[first] + newly_filled
        return _x_log(total[last] - total[first] + outside, np.maximum(filled, 1))

    # The inner runs have few lengths, so each start and length is worked out once.
    starts = np.arange(len(total))
    by_length = run_term(starts, np.minimum(starts + np.arange(lengths[-1] + 1)[:, None], len(share)))
    terms = by_length.take((lengths * len(total) + start)[:, None] + lengths[:, None] * np.arange(levels))
    own = entropy[stop] - entropy[start]
    for run, first, last, end, outside in (
        (0, start, start + lengths, start, total[start]),
        (-1, start + lengths * (levels - 1), stop, stop - 1, total[-1] - total[stop]),
    ):
        terms[:, run] = run_term(first, last, outside, (share[end] == 0) & (outside > 0))
        own += _x_log(share[end] + outside, 1) - _x_log(share[end], 1)
    divergence: Array = own - terms.sum(axis=1)
    return divergence


def _x_log(x: Array, divisor: Array | int) -> Array:
    product: Array = x * np.log(np.where(x > 0, x / divisor, 1))
    return product
