"""The answer of `bench ab`, in words."""

from rich.console import Console

from npubench.reports.schemas.ab import Comparison
from npubench.reports.terminal.text import plain

_STYLES = {"pass": "bold green", "fail": "bold red", "inconclusive": "bold yellow"}
_VERBS = {"pass": "is within", "fail": "is over", "inconclusive": "may or may not be within"}


def print_comparison(comparison: Comparison) -> None:
    console, answer = Console(soft_wrap=True), comparison.answer
    change, low, high = (f"{(ratio - 1) * 100:+.1f} %" for ratio in (comparison.ratio, *comparison.interval))
    lines = [
        f"{role}  {side.median_ms:.4g} ms  {side.name}, on {side.runtime.get('device')}"
        for role, side in (("OLD", comparison.old), ("NEW", comparison.new))
    ]
    lines.append(
        f"Measured on {comparison.backend} in {len(comparison.pairs)} pairs of processes, "
        f"threads: {comparison.threads}."
    )
    lines += [finding.message for finding in comparison.findings]
    if comparison.folder:
        lines.append(f"Written to {comparison.folder}")
    for line in lines:
        console.print(plain(line))
    console.print(
        f"\n{answer.upper()}: the change of {change} (95 % interval {low} to {high}) {_VERBS[answer]} "
        f"the limit of +{comparison.max_slowdown:g} %.",
        style=_STYLES[answer],
        highlight=False,
    )
    if answer == "inconclusive":
        console.print("Raise --time-budget, or close other programs.")
