"""The runtimes that a model can be run on, and the interface that a plug-in implements."""

from typing import TYPE_CHECKING

from npubench.lazy import lazy_attributes

__all__ = [
    "Artifact",
    "Backend",
    "Deployment",
    "EstimatedLatency",
    "ExportJob",
    "Facts",
    "Inspection",
    "Inspector",
    "Merged",
    "Options",
    "Quantization",
    "Session",
    "merged_list",
]

if TYPE_CHECKING:
    from npubench.backends.base import (
        Artifact,
        Backend,
        Deployment,
        EstimatedLatency,
        ExportJob,
        Facts,
        Inspection,
        Inspector,
        Options,
        Session,
    )
    from npubench.backends.repeats import Merged, merged_list
    from npubench.quant.comparison.quantization import Quantization
else:
    # A board imports the vendors' clients from this package, and has numpy alone.
    _MODULES = dict.fromkeys(__all__, f"{__name__}.base")
    _MODULES |= dict.fromkeys(("Merged", "merged_list"), f"{__name__}.repeats")
    __getattr__ = lazy_attributes(__name__, _MODULES)


def __dir__() -> list[str]:
    return __all__
