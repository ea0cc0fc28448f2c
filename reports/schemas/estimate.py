"""The contents of `estimate.json`."""

from typing import Literal

from npubench.reports.schemas.base import Document, Record


class LayerCost(Record):
    """The estimated time of one fused layer."""

    name: str
    op: str
    nodes: list[str]
    """The ONNX nodes that it stands for."""
    precision: str
    ms: float
    bound: str
    """The largest of `parts_ms`."""
    parts_ms: dict[str, float]
    """The time that each resource needs. On an NPU some of them overlap."""
    macs: int
    weight_bytes: int
    ddr_bytes: int


class EstimateRecord(Document):
    """One inference on the real chip, by a cost model. A file with no version is of version 1."""

    FILE = "estimate.json"

    schema_version: Literal[1] = 1
    workload: str
    device: str
    ms: float
    low_ms: float
    high_ms: float
    caveats: list[str]
    macs: int
    weight_bytes: int
    peak_activation_bytes: int
    ddr_bytes: int
    layers: list[LayerCost]
    """In running order."""
    threads: int | None = None
    """For a CPU."""
