"""Latency and accuracy of an ONNX model on edge backends: a function for each command of `bench`."""

import os
from importlib import import_module
from typing import TYPE_CHECKING

# ONNX Runtime reads this once, when it is imported.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

# Each name's module is imported when the name is first used.
_MODULES = {
    "Result": "reports.result",
    "ab": "bench.ab.api",
    "analyze": "bench.analyze.analyze",
    "compare": "bench.compare.compare",
    "estimate": "bench.estimate.estimating",
    "export": "bench.export",
    "gate": "bench.reporting",
    "load_result": "reports.loading",
    "quantize": "bench.quantize",
    "refit": "bench.estimate.refitting",
    "report": "bench.reporting",
    "run": "bench.api",
    "tune": "bench.tune.tune",
}

if TYPE_CHECKING:
    from npubench import errors as errors
    from npubench.bench.ab.api import ab as ab
    from npubench.bench.analyze.analyze import analyze as analyze
    from npubench.bench.api import run as run
    from npubench.bench.compare.compare import compare as compare
    from npubench.bench.estimate.estimating import estimate as estimate
    from npubench.bench.estimate.refitting import refit as refit
    from npubench.bench.export import export as export
    from npubench.bench.quantize import quantize as quantize
    from npubench.bench.reporting import gate as gate
    from npubench.bench.reporting import report as report
    from npubench.bench.tune.tune import tune as tune
    from npubench.reports.loading import load_result as load_result
    from npubench.reports.result import Result as Result

    __version__: str
else:
    __all__ = [*_MODULES, "errors", "__version__"]

    def __getattr__(name: str) -> object:
        if name in _MODULES:
            return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
        if name == "errors":
            return import_module(f"{__name__}.errors")
        if name == "__version__":
            return import_module("importlib.metadata").version(__name__)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__() -> list[str]:
        return __all__
