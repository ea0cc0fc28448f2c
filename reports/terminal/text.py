"""The text and tables that every command prints with."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path

from rich.console import Console
from rich.table import Table
from rich.text import Text

from npubench.findings import Finding
from npubench.reports.formatting import visible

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
    """An empty table whose cells fold, except in the columns of numbers named in `right`."""
    result = Table(box=None, pad_edge=False, header_style="bold")
    for header in headers:
        whole = header in right
        result.add_column(plain(header), justify="right" if whole else "left", no_wrap=whole, overflow="fold")
    return result


def _two_columns(rows: Iterable[tuple[Text, Text]]) -> Table:
    grid = table("", "")
    grid.show_header, grid.columns[0].no_wrap = False, True
    for row in rows:
        grid.add_row(*row)
    return grid


def labelled(lines: Mapping[str, str]) -> Table:
    """Lines of text, each after its label."""
    return _two_columns((Text(label, "bold"), plain(text)) for label, text in lines.items())


def notices(entries: Iterable[tuple[str, str, str]]) -> Table:
    """A table of levels, whom each concerns (or "") and messages. Notes go first, so worse is seen last."""
    return _two_columns(
        (Text(level, STYLES[level]), Text.assemble(plain(subject and f"{subject}: ", "bold"), plain(message)))
        for level, subject, message in sorted(entries, key=lambda entry: entry[0] != "note")
    )


def print_footer(console: Console, findings: Sequence[Finding], files: Iterable[Path]) -> None:
    """Print the findings and the files, with which a command that writes files ends."""
    if findings:
        console.print()
        console.print(notices((finding.severity, "", finding.message) for finding in findings))
    console.print()
    for path in files:
        console.print(plain(f"Wrote {path}"), soft_wrap=True)


def print_folder(console: Console, folder: Path | None) -> None:
    """Print where a command's record went, if anywhere."""
    if folder:
        console.print(plain(f"\nWritten to {folder}"), soft_wrap=True)
