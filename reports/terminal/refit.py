"""A refit on a terminal."""

from rich.console import Console

from npubench.reports.formatting import three_digits
from npubench.reports.schemas.refit import Refit
from npubench.reports.terminal.text import notices, plain, table


def print_refit(fit: Refit) -> None:
    """Print each timing beside its estimates, then the range and the caveats."""
    columns = ["measured", "before", "after", *["left out"] * (fit.timings[0].left_out_ms is not None)]
    rows = table("model (times in ms)", *columns, right=columns)
    for timing in fit.timings:
        times = (timing.measured_ms, timing.before_ms, timing.after_ms, timing.left_out_ms)
        rows.add_row(plain(timing.name), *(three_digits(ms) for ms in times if ms is not None))
    console = Console(highlight=False)
    console.print(rows)
    console.print(f"\nThe range is {fit.low:.2f} to {fit.high:.2f} times the estimate.")
    console.print(notices(("warning", "", caveat) for caveat in fit.caveats))
    console.print(plain(f"Wrote {fit.file}"), soft_wrap=True)
