"""Holding the float model's own answers to the baseline's. Backends follow a ruined model faithfully."""

from math import dist, hypot

from npubench.reports.gate.outcome import Check
from npubench.reports.result import Signature

FLOAT_CHANGE = "max_float_change"
# Between what 1 % of noise in every weight does to trained models, and what BGR for RGB does.
DEFAULT_FLOAT_CHANGE = 0.4

# Variation between samples that is this small beside the values is mostly float32's rounding.
_LEAST_VARIATION = 1e-4
_ADVICE = (
    "The float model itself answers otherwise on the same data{how}. If it was only exported again, check "
    "the export. If it was retrained, give --labels to both runs, set {key} in a policy, or renew the "
    "baseline."
)


def check_float_change(now: Signature, then: Signature, limit: float) -> Check:
    """Hold the distance between two signatures to `limit`."""
    change, how = _float_change(now, then)
    holds = change <= limit
    advice = "" if holds else _ADVICE.format(how=how, key=FLOAT_CHANGE)
    bound = f"at most {limit:.0%} by {FLOAT_CHANGE} = {limit:g}"
    return Check("pass" if holds else "fail", "float model's change", f"{change:.1%}", bound, "", advice)


def _float_change(now: Signature, then: Signature) -> tuple[float, str]:
    """The largest change in any view, as a share of the baseline's answers, and a clause that names it."""
    size = hypot(*_numbers(then.values))
    views = {
        "": _change(now.values, then.values),
        ", in what differs between samples": _change(now.variation, then.variation, size * _LEAST_VARIATION),
    }
    if now.channels and then.channels and now.shape == then.shape:
        views[", in its fainter channels"] = _change(now.channels, then.channels)
    if now.classes and then.classes:
        views[", in the classes that it lists"] = _share_that_differ(_change(now.classes, then.classes))
    # The plain view explains a change unless another shows twice as much.
    how = max(views, key=lambda view: views[view] * (1 if view else 2))
    change = max(views.values())
    return (_share_that_differ(change) if now.ids and then.ids else change), how


def _share_that_differ(change: float) -> float:
    """An id that differs adds 2 to the squared distance."""
    return min(change**2 / 2, 1)


def _change(now: str, then: str, least_size: float = 0) -> float:
    after, before = _numbers(now), _numbers(then)
    size = max(hypot(*before), least_size) or hypot(*after)
    return dist(after, before) / size if size else 0.0


def _numbers(sketch: str) -> list[float]:
    return [float(number) for number in sketch.split()]
