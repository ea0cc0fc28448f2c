"""The `bench run` command that checks what tuning gained."""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from npubench.bench.workload.schema import Workload
from npubench.files import relative
from npubench.findings import Finding

# Keys of a workload file that no option stands for.
_OF_PREPROCESSING = {"pad", "layout"}
_OF_DATA = {"bind", "skip_prefix", "sample_axis", "as_stored"}


def run_command(
    target: str | Path | None, backend: str, keywords: Mapping[str, Any], settings: Mapping[str, Any]
) -> list[str]:
    """A `bench run` command. `keywords` are workload options, as `resolve_workload` takes them."""
    words = ["bench", "run", *([str(target)] if target else []), "--backend", backend]
    for key, value in keywords.items():
        for text in _option_values(
            value["path"] if key in ("input", "calib") and _is_table(value) else value
        ):
            words += [f"--{key.replace('_', '-')}", text]
    for key, value in settings.items():
        words += ["--set", f"{backend}.{key}={value if isinstance(value, str | Path) else json.dumps(value)}"]
    return words


def beyond_cfg(described: Workload) -> dict[str, Any]:
    """The workload options that the tuned files do not hold. Shapes, pins and the reference are in them."""
    keywords = described.preprocess.model_dump(exclude_unset=True, exclude=_OF_PREPROCESSING)
    keywords["state"] = described.state
    if source := described.input:
        layout = source.layout or described.data_layout
        keywords |= {"input": {"path": source.path}, "data_layout": None if layout == "model" else layout}
    return keywords


def unstated_findings(described: Workload) -> Iterator[Finding]:
    """A warning about the keys of a workload file that the command cannot give."""
    stated = described.preprocess.model_dump(exclude_defaults=True, include=_OF_PREPROCESSING)
    stated |= described.input.model_dump(exclude_defaults=True, include=_OF_DATA) if described.input else {}
    if stated:
        yield Finding(
            "check-needs-workload-file",
            f"No option stands for {', '.join(stated)}. To check the gain, copy the workload file, make "
            "tuned.cfg its `model`, and remove `calib`, `shape`, `pin` and `backends`.",
        )


def _is_table(value: Any) -> bool:
    return isinstance(value, dict) and "path" in value


def _option_values(value: Any) -> list[str]:
    """One text for each time that the option is given."""
    if isinstance(value, dict):
        return [f"{name}={_spelt(each)}" for name, each in value.items()]
    return [] if value is None else [_spelt(value)]


def _spelt(value: Any) -> str:
    if isinstance(value, list | tuple):
        return ",".join(map(str, value))
    if hasattr(value, "shape"):
        # A command cannot hold an array that was given in memory.
        return "FILE.npy" if value.shape else str(value)
    return str(relative(value) if isinstance(value, Path) else value)
