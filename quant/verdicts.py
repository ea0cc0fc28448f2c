"""From metrics to plain words: what is wrong with an output, and how good a backend is overall."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from math import inf
from typing import Literal, NamedTuple, get_args

from npubench.findings import Finding, name_some
from npubench.quant.metrics.intervals import proportion_interval
from npubench.quant.metrics.outputs import Distance, OutputMeter

Verdict = Literal["broken", "degraded", "close", "match"]
#: From worst to best.
VERDICTS: tuple[Verdict, ...] = get_args(Verdict)

MATCH_DB = 40.0
CLOSE_DB = 20.0
BROKEN_DB = 10.0

_COLLAPSED_SPREAD = 0.1
_LOST_DETAIL_COSINE = 0.5
_ALIKE = 0.75
_BAD_SAMPLE_DB = 6.0
_DRIFT_DB = 6.0
_FEWEST_DRIFT_FRAMES = 8
_ROUNDING_NOISE = 1e-3


class Ruling(NamedTuple):
    """A task's verdict on its outputs, with the findings that explain it."""

    verdict: Verdict
    findings: Sequence[Finding] = ()


def verdict(sqnrs_db: Iterable[float], findings: Iterable[Finding]) -> Verdict:
    """The verdict that SQNRs and findings allow. The worst decides, and NaN reaches no threshold."""
    sqnrs_db, findings = list(sqnrs_db), list(findings)

    def reach(threshold: float) -> bool:
        return all(sqnr >= threshold for sqnr in sqnrs_db)

    warnings = {finding.code for finding in findings if finding.severity == "warning"}
    if not reach(-inf) or any(finding.severity == "error" for finding in findings):
        return "broken"
    if reach(MATCH_DB) and warnings <= {"overflow"}:
        # An attention mask overflows to no effect.
        return "close" if warnings else "match"
    return "close" if reach(CLOSE_DB) and not warnings else "degraded"


def validity_findings(meter: OutputMeter) -> Iterator[Finding]:
    """Findings of non-finite values and wrong shapes."""
    if not meter.finite:
        if meter.reference_non_finite:
            what = f"NaN or infinity in the float reference itself ({meter.reference_non_finite:,} values)"
        else:
            what = f"{meter.non_finite:,} NaN or infinite values"
        yield Finding(
            "non-finite", f"{meter.name} has {what}, first in sample {meter.worst_sample}.", "error"
        )
    if meter.reshaped:
        yield Finding(
            "shape-differs",
            f"{meter.name} has another shape than the reference's in {meter.reshaped} samples, which its "
            "figures leave out.",
            "warning" if meter.total.samples else "error",
        )


def accuracy_findings(meter: OutputMeter) -> Iterator[Finding]:
    """Findings of collapsed outputs, dead channels, changed rankings and large errors."""
    if not (meter.finite and meter.total.samples):
        return
    name, total, spread = meter.name, meter.total, meter.spread_ratio
    if meter.channels and meter.channels.flat:
        yield Finding("collapsed-output", f"{name} is one constant, whatever the input.", "error")
        return
    if spread is not None and spread < _COLLAPSED_SPREAD:
        yield Finding(
            "collapsed-output",
            f"{name} hardly depends on the input: it varies between samples {spread:.1%} as much as the "
            f"reference does, though its cosine is {total.cosine:.4f}.",
            "error",
        )
        return
    if (centred := meter.centred_cosine) is not None and centred < _LOST_DETAIL_COSINE:
        yield Finding(
            "lost-detail",
            f"What differs between samples in {name} is mostly error: without the part that they share, "
            f"its cosine is {centred:.2f}.",
        )
    yield from _channel_findings(meter)
    yield from _ranking_findings(meter)
    if total.sqnr_db < CLOSE_DB:
        wrong_scale = " The cosine is high, so suspect a scale." if total.cosine > 0.9999 else ""
        # Noisy scores that still pick the same class are not yet broken.
        decides_alike = meter.rankings and proportion_interval(meter.top1_hits, meter.rankings)[0] > _ALIKE
        broken = total.sqnr_db < BROKEN_DB and (wrong_scale or not decides_alike)
        yield Finding(
            "large-error",
            f"The error in {name} is {10 ** (-total.sqnr_db / 20):.0%} of the signal "
            f"({total.sqnr_db:.1f} dB).{wrong_scale}",
            "error" if broken else "warning",
        )
    elif meter.worst_sample_mse * total.samples > total.signal * 10 ** (-_BAD_SAMPLE_DB / 10):
        yield Finding(
            "bad-sample",
            f"{name} is far off in sample {meter.worst_sample}: its MSE is {meter.worst_sample_mse:.2g}, "
            f"and the mean is {total.mse:.2g}.",
        )


def _channel_findings(meter: OutputMeter) -> Iterator[Finding]:
    if (channels := meter.channels) is None:
        return

    def listed(indices: Sequence[int]) -> str:
        which = name_some([str(index) for index in indices])
        return f"{meter.name}, {len(indices)} of {channels.count} channels on axis {channels.axis} ({which})"

    cause = "Channels of very different range may be sharing one scale"
    if dead := channels.dead():
        yield Finding(
            "dead-channel",
            f"{listed(dead)}: constant here, but not in the reference. {cause}; give them an output of "
            "their own, or keep the last layers in float.",
            "error" if len(dead) >= channels.count / 10 else "warning",
        )
    elif meter.total.sqnr_db >= CLOSE_DB and not meter.rankings and (weak := channels.weak()):
        worst = channels.sqnr_db(channels.worst())
        yield Finding("weak-channel", f"{listed(weak)}: SQNR as low as {worst:.1f} dB. {cause}.")


def _ranking_findings(meter: OutputMeter) -> Iterator[Finding]:
    if not meter.rankings:
        return
    # The interval's top keeps one near-tie in a few samples from raising an alarm.
    _, at_best = proportion_interval(meter.top1_hits, meter.rankings)
    if at_best < 0.9:
        yield Finding(
            "ranking-changed",
            f"The highest score in {meter.name} is the reference's in only {meter.top1_hits} of "
            f"{meter.rankings} samples.",
            "error" if at_best < 0.5 else "warning",
        )


def drift_findings(name: str, frames: Sequence[Distance]) -> Iterator[Finding]:
    """A finding if the error grows as the state is fed back."""
    if len(frames) < _FEWEST_DRIFT_FRAMES:
        return
    quarter = len(frames) // 4
    early, late = (sum(part, Distance()).sqnr_db for part in (frames[:quarter], frames[-quarter:]))
    if late < min(MATCH_DB, early - _DRIFT_DB):
        yield Finding(
            "drift",
            f"The error in {name} grows as the state is fed back: SQNR falls from {early:.1f} dB in the "
            f"first quarter of the frames to {late:.1f} dB in the last.",
        )


def overflow_findings(overflows: Mapping[str, int]) -> Iterator[Finding]:
    """A finding if values did not fit the number format."""
    if layers := tuple(overflows):
        others = f", then in {name_some(layers[1:])}" if layers[1:] else ""
        yield Finding(
            "overflow",
            f"{sum(overflows.values()):,} values did not fit the number format, first in {layers[0]}"
            f"{others}. Keep those layers in float32, or scale their inputs down.",
            layers=layers,
        )


def stability_findings(change: float) -> Iterator[Finding]:
    """A finding if an output moved between runs of one input: by `change`, as a share of its peak."""
    if change > 0:
        yield Finding(
            "unstable",
            f"One input gave different outputs from run to run, by up to {change:.2g} of their peak value.",
            "error" if change > _ROUNDING_NOISE else "note",
        )
