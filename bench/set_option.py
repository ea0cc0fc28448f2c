"""The `--set` option of commands that work for one backend."""

from collections.abc import Callable
from typing import Any

import click


def set_option(text: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Gives the command `settings`. A key may start with the backend's name, as `bench run` has it."""
    return click.option("--set", "settings", metavar="KEY=VALUE", multiple=True, callback=_pairs, help=text)


def _pairs(context: click.Context, option: click.Parameter, texts: tuple[str, ...]) -> dict[str, str]:
    if malformed := [text for text in texts if "=" not in text]:
        raise click.BadParameter(f"expected KEY=VALUE, got {malformed[0]!r}")
    pairs = (text.partition("=") for text in texts)
    return {
        key.strip().removeprefix("noe.").removeprefix("ascend."): value.strip() for key, _, value in pairs
    }
