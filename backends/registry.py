"""Finding backends by name. None is imported until it is asked for."""

from collections.abc import Mapping
from functools import cache
from importlib.metadata import entry_points
from pkgutil import resolve_name
from typing import Any

from pydantic import ValidationError

from npubench.backends.base import Backend, Options
from npubench.errors import InputError, UnavailableError

REFERENCE = "onnxruntime"
ENTRY_POINT_GROUP = "npubench.backends"

_BUILT_IN = {
    REFERENCE: "npubench.backends.onnxruntime:OnnxRuntimeBackend",
    "ascend": "npubench.backends.ascend.backend:AscendBackend",
    "noe": "npubench.backends.noe.backend:NoeBackend",
    "ncnn-cpu": "npubench.backends.ncnn.backend:NcnnCpuBackend",
    "ncnn-gpu": "npubench.backends.ncnn.backend:NcnnGpuBackend",
    "ncnn-arm": "npubench.backends.ncnn.arm_backend:NcnnArmBackend",
}


@cache
def backend_locations() -> dict[str, str]:
    added = sorted((entry.name, entry.value) for entry in entry_points(group=ENTRY_POINT_GROUP))
    return _BUILT_IN | {name: location for name, location in added if name not in _BUILT_IN}


def backend_names() -> list[str]:
    return list(backend_locations())


def backend_type(name: str) -> type[Backend[Any]]:
    location = _BUILT_IN.get(name) or backend_locations()[name]
    try:
        found: type[Backend[Any]] = resolve_name(location)
    except ImportError as error:
        raise UnavailableError(f"{location} cannot be imported ({error}); install what it needs.") from error
    return found


def parse_options(name: str, values: Mapping[str, Any]) -> Options:
    """The backend's settings, with its defaults for those not in `values`."""
    options_type: type[Options] = backend_type(name).options_type
    try:
        options = options_type.model_validate(values)
    except ValidationError as error:
        problem = error.errors()[0]
        setting = ".".join(map(str, (name, *problem["loc"])))
        if problem["type"] == "extra_forbidden":
            known = ", ".join(options_type.model_fields) or "none"
            raise InputError(f"There is no setting {setting}. The settings of {name} are: {known}.") from None
        reason = problem["msg"].removeprefix("Value error, ").rstrip(".")
        raise InputError(f"The setting {setting} cannot be {problem['input']!r}: {reason}.") from None
    for path in options.files():
        if not path.is_file():
            raise InputError(f"The settings of {name} need the file {path}, which does not exist.")
    return options
