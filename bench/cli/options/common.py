"""Options that many commands have."""

import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

Command = Callable[..., Any]

threads_option = click.option(
    "--threads", type=click.IntRange(1, 1024), metavar="N", help="Default: one a core."
)
timeout_option = click.option(
    "--timeout",
    type=float,
    metavar="SECONDS",
    help="Stop a backend whose one step takes longer (default 300).",
)
progress_option = click.option(
    "-q", "--quiet", "progress", flag_value=False, default=True, help="Show no progress."
)


def out_option(*names: str) -> Callable[[Command], Command]:
    """Add `--out`, which gives `out` as `output_folder` takes it."""

    def checked(context: click.Context, option: click.Parameter, out: str | None) -> str | bool:
        from npubench.reports.own_files import check_replaceable

        if out:
            check_replaceable(Path(out).expanduser(), names)
        return out or True

    text = "Where the files go (default: a new folder under bench-out/)."
    return click.option("--out", metavar="DIR", callback=checked, help=text)


def gate_options(command: Command) -> Command:
    """Add `--baseline` and `--policy`."""
    baseline = click.option("--baseline", metavar="RESULT", help="Gate against this earlier result.")
    policy = click.option("--policy", metavar="FILE.toml", help="The gate's floors and allowed regressions.")
    return baseline(policy(command))


def command_line() -> list[str]:
    """The command as the user typed it, for a record."""
    return ["bench", *sys.argv[1:]]
