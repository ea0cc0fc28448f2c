"""Names and figures as every report spells them."""

from math import isnan

SPOILT = "NaN"
EXACT_DB = 200

TASK_LABELS = {
    "top1": "top-1",
    "top5": "top-5",
    "psnr": "PSNR dB",
    "ssim": "SSIM",
    "mae": "MAE",
    "iou": "IoU",
}


def visible(value: object) -> str:
    """Control characters are spelt out, so that none acts on a terminal, a page or a parser."""
    text = str(value)
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() or c == "\n" else repr(c)[1:-1] for c in text)


def one_line(value: object) -> str:
    return visible(value).replace("\n", "\\n")


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def cosine(value: float | None) -> str:
    return SPOILT if value is None or isnan(value) else f"{value:.6f}"


def error(value: float | None) -> str:
    return SPOILT if value is None or isnan(value) else f"{value:.1e}" if value else "0"


def decibels(value: float | None) -> str:
    return SPOILT if value is None or isnan(value) else "exact" if value >= EXACT_DB else f"{value:.1f}"


def share(value: float | None) -> str:
    return "" if value is None else f"{value:.1%}"


def score(value: float | None, metric: str) -> str:
    if value is None or metric == "psnr":
        return decibels(value)
    return share(value) if metric.startswith("top") else f"{value:.4f}"
