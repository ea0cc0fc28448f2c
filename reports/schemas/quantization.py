"""The contents of `quant.json`."""

from pathlib import Path
from typing import Any, Literal

from pydantic import Field, JsonValue, SerializerFunctionWrapHandler, model_serializer

from npubench.findings import Finding
from npubench.reports.schemas.base import Document, Record


class QuantizedTensor(Record):
    """A tensor's format and range, in cixbuild's convention: real = (q + zp) / scale."""

    scale: float
    zp: int
    dtype: str
    qmin: int | None = None
    qmax: int | None = None
    min: float | None = None
    max: float | None = None
    smallest: float | None = None
    """The least value seen, which decides the sign."""
    cosine: float | None = None
    """Against float. Only inputs and outputs have this and `mse`."""
    mse: float | None = None

    @model_serializer(mode="wrap")
    def _only_what_was_set(self, dump: SerializerFunctionWrapHandler) -> dict[str, Any]:
        return {key: value for key, value in dump(self).items() if key in self.model_fields_set}


class QuantizedModel(Document):
    """What `bench quantize` made of a model."""

    FILE = "quant.json"

    settings: dict[str, str]
    inputs: list[str]
    outputs: list[str]
    quantized_share: float
    """The share of the arithmetic that runs on integers."""
    tensors: dict[str, QuantizedTensor]
    layers: list[dict[str, JsonValue]]
    scored_on: str | None
    """None where the target has no simulator to score."""
    findings: list[Finding]
    buffers: list[tuple[Literal["in", "out"], str, QuantizedTensor]] = Field(default=[], exclude=True)
    """Each input and output as the chip holds it, quantized or not. Not stored."""
    samples: int = Field(default=0, exclude=True)
    files: list[Path] = Field(default=[], exclude=True)
