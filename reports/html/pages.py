"""Filling the templates."""

import json
import shlex
from datetime import UTC, datetime
from functools import cache
from pathlib import Path

from jinja2 import Environment, FileSystemBytecodeCache, FileSystemLoader, StrictUndefined
from markupsafe import Markup

from npubench.files import replacing
from npubench.reports import figures, summary, text
from npubench.reports.html import charts

_FOLDER = Path(__file__).parent


def write_page(name: str, path: Path, **values: object) -> None:
    page = _environment().get_template(f"{name}.html").render(values)
    with replacing(path) as scratch:
        scratch.write_text(page, encoding="utf-8")


@cache
def _environment() -> Environment:
    environment = Environment(
        loader=FileSystemLoader(_FOLDER),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=_shown,
        # Compiling the templates takes longer than all else in a report.
        bytecode_cache=FileSystemBytecodeCache(pattern="npubench-%s"),
    )
    formats = (figures.cosine, figures.count, figures.decibels, figures.error, figures.score, figures.share)
    filters = (*formats, text.duration, text.figure, text.size, setting, moment)
    environment.filters |= {function.__name__: function for function in filters}
    environment.filters["shell"] = shlex.join
    assets = {name: Markup((_FOLDER / f"page.{name}").read_text(encoding="utf-8")) for name in ("css", "js")}
    environment.globals |= {"charts": charts, "summary": summary, **assets}
    return environment


def _shown(value: object) -> object:
    if type(value) is str:
        return figures.visible(value)
    return "" if value is None else value


def setting(value: object) -> str:
    if isinstance(value, dict):
        return ", ".join(f"{key} {setting(each)}" for key, each in value.items())
    if isinstance(value, list):
        return ", ".join(map(setting, value))
    if isinstance(value, float):
        return f"{value:g}"
    return value if isinstance(value, str) else json.dumps(value)


def moment(time: datetime) -> str:
    return f"{time.astimezone(UTC):%Y-%m-%d %H:%M} UTC"
