"""The options of `bench run` that apply to suites."""

from collections.abc import Callable
from typing import Any, TypeVar

import click

_Command = TypeVar("_Command", bound=Callable[..., Any])


def suite_options(command: _Command) -> _Command:
    """Give `command` the keywords `scheduler` and `restart` of `npubench.run`."""
    restart = click.option("--restart", is_flag=True, help="Redo the finished cells of an interrupted suite.")
    scheduler = click.option(
        "--scheduler", metavar="ADDRESS", help="Run a suite's cells on the Dask cluster at this address."
    )
    return scheduler(restart(command))
