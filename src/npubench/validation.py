"""Reading a user's TOML file, and wording what pydantic found wrong with settings."""

import tomllib
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from npubench.errors import InputError

if TYPE_CHECKING:
    from pydantic import ValidationError

_LARGEST_TOML_BYTES = 16 << 20


class Problem(NamedTuple):
    """One fault in some settings: the dotted `key`, the `value` given, and a `reason` with no full stop."""

    key: str
    value: Any
    reason: str
    unknown: bool
    missing: bool


def problems(error: "ValidationError") -> list[Problem]:
    """The faults that a validation found, in the order of the fields."""
    return [
        Problem(
            ".".join(map(str, each["loc"])),
            each["input"],
            each["msg"].removeprefix("Value error, ").rstrip("."),
            unknown=each["type"] == "extra_forbidden",
            missing=each["type"] == "missing",
        )
        for each in error.errors()
    ]


def read_toml(path: Path, what: str) -> dict[str, Any]:
    """The tables of a TOML file. `what` names its kind in messages, such as "policy"."""
    try:
        if path.stat().st_size > _LARGEST_TOML_BYTES:
            raise InputError(f"{path} is over the limit of {_LARGEST_TOML_BYTES >> 20} MB for a {what} file.")
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise InputError(f"Cannot read the {what} {path}: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        raise InputError(
            f"The {what} {path} is not UTF-8 text, as TOML must be. Save it as UTF-8."
        ) from error
    except tomllib.TOMLDecodeError as error:
        is_path = "\\" in str(error) or "hex" in str(error)
        hint = " Write paths with / or in 'single quotes'." if is_path else ""
        raise InputError(f"The {what} {path} is not valid TOML: {error}.{hint}") from error
