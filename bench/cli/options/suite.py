"""The options of `bench run` that apply to suites."""

from collections.abc import Callable
from functools import wraps
from typing import Any

import click
from click.core import ParameterSource


def suite_options(command: Callable[..., Any]) -> Callable[..., Any]:
    """Give `command` the keywords `scheduler` and `restart` of `npubench.run`."""

    @click.option("--scheduler", metavar="ADDRESS", help="Run a suite's cells on this Dask cluster.")
    @click.option("--restart", is_flag=True, help="Redo the finished cells of an interrupted suite.")
    @wraps(command)
    def without_defaults(**keywords: Any) -> Any:
        # Only a value that the user typed replaces a suite's.
        for name in ("time_budget", "timeout"):
            if click.get_current_context().get_parameter_source(name) is ParameterSource.DEFAULT:
                keywords[name] = None
        return command(**keywords)

    return without_defaults
