"""The options of every command that can gate a result."""

from collections.abc import Callable

import click


def gate_options(command: Callable[..., None]) -> Callable[..., None]:
    baseline = click.option("--baseline", metavar="RESULT", help="Gate against this earlier result.")
    policy = click.option("--policy", metavar="FILE.toml", help="The gate's floors and allowed regressions.")
    return baseline(policy(command))
