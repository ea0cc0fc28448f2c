"""Words and figures for a terminal."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path

from rich.console import Console
from rich.table import Table
from rich.text import Text

from npubench.findings import Finding
from npubench.reports.figures import visible

STYLES = {
    **dict.fromkeys(("match", "close", "pass"), "green"),
    **dict.fromkeys(("degraded", "warning", "unavailable", "unsupported", "inconclusive"), "yellow"),
    **dict.fromkeys(("broken", "error", "failed", "timeout", "fail"), "bold red"),
    "note": "dim",
}


def plain(value: object, style: str = "") -> Text:
    """Users' text as text: never markup, and never a control sequence."""
    return Text(visible(value), style)


def table(*headers: str, right: Collection[str] = ()) -> Table:
    """Cells fold rather than lose their ends. The columns in `right` hold figures, which stay whole."""
    result = Table(box=None, pad_edge=False, header_style="bold")
    for header in headers:
        figure = header in right
        result.add_column(header, justify="right" if figure else "left", no_wrap=figure, overflow="fold")
    return result


def labelled(lines: Mapping[str, str]) -> Table:
    grid = table("", "")
    grid.show_header, grid.columns[0].no_wrap = False, True
    for label, text in lines.items():
        grid.add_row(Text(label, "bold"), plain(text))
    return grid


def notices(entries: Iterable[tuple[str, str, str]]) -> Table:
    """An entry is a level, whom it concerns (or "") and a message. Notes go first, so worse is seen last."""
    grid = table("", "")
    grid.show_header, grid.columns[0].no_wrap = False, True
    for level, subject, message in sorted(entries, key=lambda entry: entry[0] != "note"):
        prefix = plain(f"{subject}: " if subject else "", "bold")
        grid.add_row(Text(level, STYLES[level]), Text.assemble(prefix, plain(message)))
    return grid


def print_footer(console: Console, findings: Sequence[Finding], files: Iterable[Path]) -> None:
    """How a command that writes files ends."""
    if findings:
        console.print()
        console.print(notices((finding.severity, "", finding.message) for finding in findings))
    console.print()
    for path in files:
        console.print(plain(f"Wrote {path}"), soft_wrap=True)


def figure(value: float) -> str:
    """Three significant digits, without an exponent."""
    return (
        f"{value:.{0 if abs(value) >= 99.95 else 1 if abs(value) >= 9.995 else 2 if abs(value) >= 1 else 3}f}"
    )


def duration(ms: float) -> str:
    return f"{figure(ms / 1e3)} s" if ms >= 1e3 else f"{figure(ms)} ms"


def size(count: int) -> str:
    for unit, scale in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if count >= scale:
            return f"{figure(count / scale)} {unit}"
    return f"{count} B"
