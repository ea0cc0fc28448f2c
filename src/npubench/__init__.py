"""Latency and accuracy of an ONNX model on edge backends."""

import os
from importlib import import_module
from typing import TYPE_CHECKING

# ONNX Runtime reads this once, when it is imported.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

__all__ = ["ab", "export", "run"]
_MODULES = {"ab": "npubench.bench.ab.api", "export": "npubench.bench.export", "run": "npubench.bench.api"}

if TYPE_CHECKING:
    from npubench.bench.ab.api import ab
    from npubench.bench.api import run
    from npubench.bench.export import export
else:

    def __getattr__(name: str) -> object:
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(_MODULES[name]), name)
