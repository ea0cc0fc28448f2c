"""Filling the templates."""

from pathlib import Path

from markupsafe import escape
from pydantic import BaseModel

from npubench.files import replacing


def write_page(name: str, path: Path, **records: BaseModel) -> None:
    text = "".join(f"<pre>{escape(record.model_dump_json(indent=1))}</pre>" for record in records.values())
    with replacing(path) as scratch:
        scratch.write_text(f"<!doctype html><title>{name}</title>{text}", encoding="utf-8")
