"""The options that `bench analyze` and `bench compare` share."""

import sys
from typing import Any

import click

from npubench.bench.backend_options import backend_options, take_options
from npubench.bench.workload_options import workload_options

_OPTIONS = [
    workload_options,
    backend_options,
    click.option("--max-samples", type=click.IntRange(1), metavar="N", help="Use only the first N samples."),
    click.option("--threads", type=click.IntRange(1, 1024), metavar="N", help="Default: one a core."),
    click.option(
        "--timeout",
        type=click.IntRange(1, 10**6),
        metavar="SECONDS",
        default=300,
        help="Stop a backend's worker if one step takes longer (default 300).",
    ),
    click.option("--out", metavar="DIR", help="Where the files go (default: a new folder under bench-out/)."),
    click.option("-q", "--quiet", is_flag=True, help="Show no progress."),
]


def inspection_options(command: Any) -> Any:
    for option in reversed(_OPTIONS):
        command = option(command)
    return command


def as_arguments(keywords: dict[str, Any]) -> dict[str, Any]:
    """A command's keywords as its Python function takes them."""
    options, quiet = take_options(keywords), keywords.pop("quiet")
    changed = {"options": options, "out": keywords["out"] or True, "progress": not quiet}
    return keywords | changed | {"command": ["bench", *sys.argv[1:]]}
