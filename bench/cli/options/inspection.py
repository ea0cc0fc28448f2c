"""The options that `bench analyze` and `bench compare` share."""

from collections.abc import Callable
from typing import Any

import click

from npubench.bench.cli.options.backend import backend_options, take_options
from npubench.bench.cli.options.common import Command, command_line, progress_option, threads_option
from npubench.bench.cli.options.workload import workload_options

_OPTIONS: list[Callable[[Command], Command]] = [
    workload_options,
    backend_options,
    click.option("--max-samples", type=click.IntRange(1), metavar="N", help="Use only the first N samples."),
    threads_option,
    click.option(
        "--timeout",
        type=click.IntRange(1, 10**6),
        metavar="SECONDS",
        default=300,
        help="Stop a backend's worker if one step takes longer (default 300).",
    ),
    progress_option,
]


def inspection_options(command: Command) -> Command:
    """Add the workload, the settings and the limits of a command that looks inside one backend."""
    for option in reversed(_OPTIONS):
        command = option(command)
    return command


def as_arguments(keywords: dict[str, Any]) -> dict[str, Any]:
    """A command's keywords as its Python function takes them."""
    options = take_options(keywords)
    return keywords | {"options": options, "command": command_line()}
