"""Things that a reader must know before trusting a number."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

Severity = Literal["note", "warning", "error"]


@dataclass(frozen=True)
class Finding:
    """`code` is stable, for programs. `layers` holds the ONNX node names concerned, in graph order."""

    code: str
    message: str
    severity: Severity = "warning"
    layers: tuple[str, ...] = ()


def name_some(names: Sequence[str], most: int = 3) -> str:
    """The first few names for a message, and how many are left out."""
    shown = ", ".join(names[:most])
    return shown if len(names) <= most else f"{shown} and {len(names) - most} more"
