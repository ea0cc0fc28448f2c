"""The options that give backends their settings."""

import json
from collections.abc import Callable
from typing import Any, TypeVar

import click

_Command = TypeVar("_Command", bound=Callable[..., Any])

# Each flag's backend, setting, value's name and help.
_SHORTHANDS = {
    "ncnn": ("ncnn", "param", "FILE.param", "Check your own ncnn conversion"),
    "aipp": ("ascend", "insert_op_conf", "FILE", "An AIPP configuration"),
    "soc": ("ascend", "soc_version", "NAME", "The Ascend chip"),
}


def backend_options(command: _Command) -> _Command:
    """Give `command` the keywords that `take_options` reads."""
    for flag, (family, key, metavar, text) in reversed(_SHORTHANDS.items()):
        command = click.option(f"--{flag}", metavar=metavar, help=f"{text} ({family}.{key}).")(command)
    text = "A backend's setting; `bench backends --settings` lists them."
    return click.option("--set", "options", metavar="BACKEND.KEY=VALUE", multiple=True, help=text)(command)


def take_options(keywords: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """Remove those keywords, and give the settings by backend."""
    options: dict[str, dict[str, Any]] = {}
    for text in keywords.pop("options"):
        name, equals, value = text.partition("=")
        backend, _, key = name.strip().partition(".")
        if not (backend and key and equals):
            raise click.BadParameter(f"expected BACKEND.KEY=VALUE, got {text!r}", param_hint="'--set'")
        options.setdefault(backend, {})[key.replace("-", "_")] = _typed(value.strip())
    for flag, (family, key, _, _) in _SHORTHANDS.items():
        if (value := keywords.pop(flag)) is not None:
            options.setdefault(family, {})[key] = value
    return options


def _typed(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError:
        return text
