"""Latency and accuracy of an ONNX model on edge backends."""

import os
from typing import TYPE_CHECKING

# ONNX Runtime reads this once, when it is imported.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

__all__ = ["run"]

if TYPE_CHECKING:
    from npubench.bench.api import run
else:

    def __getattr__(name: str) -> object:
        if name != "run":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from npubench.bench.api import run

        return run
