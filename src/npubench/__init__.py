"""Latency and accuracy of an ONNX model on edge backends."""

import os
from typing import TYPE_CHECKING

from npubench.lazy import lazy_attributes

# ONNX Runtime reads this once, when it is imported.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

__all__ = ["ab", "export", "run"]
_MODULES = {"ab": "npubench.bench.ab.api", "export": "npubench.bench.export", "run": "npubench.bench.api"}

if TYPE_CHECKING:
    from npubench.bench.ab.api import ab
    from npubench.bench.api import run
    from npubench.bench.export import export
else:
    __getattr__ = lazy_attributes(__name__, _MODULES)
