"""The figures that a policy can bound, and the keys that bound them."""

from collections.abc import Callable
from dataclasses import dataclass
from math import inf, nan
from typing import Any, Literal

from npubench.reports.result import Run

VERDICTS = ("broken", "degraded", "close", "match")


@dataclass(frozen=True)
class Figure:
    """`absolute` is the key of its floor or ceiling, and `regression` that of its allowed change.

    `read` takes an output or a run. It gives None where the figure does not apply, and NaN where it is
    spoilt. `default` is the regression that is allowed where no rule says otherwise.
    """

    title: str
    of: Literal["output", "run"]
    read: Callable[[Any], float | None]
    absolute: str
    regression: str
    default: float | None = None
    unit: str = ""
    span: tuple[float, float] = (0, inf)

    @property
    def higher_is_better(self) -> bool:
        return self.absolute.startswith("min_")


def _or_nan(value: float | None) -> float:
    return nan if value is None else value


def _task(name: str) -> Callable[[Run], float | None]:
    return lambda run: next((_or_nan(it.value) for it in run.task_metrics if it.name == name), None)


def _measured_ms(run: Run) -> float | None:
    return run.latency.median_ms if run.latency and run.latency.kind == "measured" else None


_SHARE = (0, 1)
_DECIBELS = (-200, 200)

# fmt: off

ESTIMATE = Figure("estimated time on the chip", "run", lambda it: it.estimate and it.estimate.ms,
                  "max_estimate_ms", "max_estimate_increase_percent", None, " ms")
LATENCY = Figure("measured latency", "run", _measured_ms,
                 "max_latency_ms", "max_latency_increase_percent", None, " ms")
FIGURES = (
    Figure("SQNR", "output", lambda it: _or_nan(it.sqnr_db),
           "min_sqnr_db", "max_sqnr_drop_db", 1, " dB", _DECIBELS),
    Figure("cosine", "output", lambda it: _or_nan(it.cosine),
           "min_cosine", "max_cosine_drop", 0.003, span=(-1, 1)),
    Figure("MSE", "output", lambda it: _or_nan(it.mse), "max_mse", "max_mse_increase_percent", 50),
    Figure("largest error", "output", lambda it: _or_nan(it.max_error),
           "max_error", "max_error_increase_percent"),
    Figure("worst channel's SQNR", "output", lambda it: it.worst_channel and it.worst_channel.sqnr_db,
           "min_channel_sqnr_db", "max_channel_sqnr_drop_db", 6, " dB", _DECIBELS),
    Figure("top-1 agreement", "output", lambda it: it.top1_agreement,
           "min_top1_agreement", "max_top1_agreement_drop", 0.02, span=_SHARE),
    Figure("top-1", "run", _task("top1"), "min_top1", "max_top1_drop", 0.02, span=_SHARE),
    Figure("top-5", "run", _task("top5"), "min_top5", "max_top5_drop", 0.02, span=_SHARE),
    Figure("PSNR", "run", _task("psnr"), "min_psnr_db", "max_psnr_drop_db", 1, " dB", _DECIBELS),
    Figure("SSIM", "run", _task("ssim"), "min_ssim", "max_ssim_drop", 0.01, span=_SHARE),
    Figure("IoU", "run", _task("iou"), "min_iou", "max_iou_drop", 0.01, span=_SHARE),
    Figure("MAE", "run", _task("mae"), "max_mae", "max_mae_increase", 0.002),
    ESTIMATE,
    LATENCY,
)
# fmt: on

BY_KEY = {key: figure for figure in FIGURES for key in (figure.absolute, figure.regression)}
DEFAULTS = {figure.regression: figure.default for figure in FIGURES if figure.default is not None}
