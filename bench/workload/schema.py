"""The settings of a workload, which are also the keys of a workload `.toml`."""

import re
from typing import Annotated, Any, Self

import numpy as np
from pydantic import BeforeValidator, Field, PositiveInt, model_validator

from npubench.bench.workload.prepared import TaskKind
from npubench.models.data.settings import Layout, Located, PathOrArray, Preprocess, Settings, Source


def _split_shape(value: Any) -> Any:
    return re.findall(r"[^xX*,\s\[\]()]+", value) if isinstance(value, str) else value


def _as_numbers(value: Any) -> Any:
    if np.asarray(value).dtype.kind not in "biuf":
        raise ValueError("should be a number or a list of numbers")
    return np.asarray(value).tolist()


class TaskSettings(Settings):
    """A `Task` whose kind and outputs may be left for the model and the labels to decide."""

    kind: TaskKind | None = None
    output: str | None = None
    foreground: str | None = None
    value_range: tuple[float, float] = (0.0, 1.0)

    @model_validator(mode="before")
    @classmethod
    def _from_kind(cls, value: Any) -> Any:
        return {"kind": value} if isinstance(value, str) else value

    @model_validator(mode="after")
    def _check_range(self) -> Self:
        if self.value_range[0] >= self.value_range[1]:
            raise ValueError("value_range must go from low to high")
        return self


class Workload(Settings):
    """A model, its data and what its outputs mean. Nothing here has been opened yet."""

    model: Located
    #: For reports; the model's file name by default.
    name: str | None = None
    #: The float model to score against, if it is not `model`.
    reference: Located | None = None
    trained: bool = True
    input: Source | None = None
    calib: Source | None = None
    #: The layout of the stored arrays, for a source that does not state its own.
    data_layout: Layout | None = None
    labels: PathOrArray | None = None
    #: The names of the model's classes, in order.
    classes: PathOrArray | None = None
    #: Added to each class label.
    label_offset: Annotated[int, Field(ge=-(10**9), le=10**9)] = 0
    shape: dict[str, Annotated[tuple[PositiveInt, ...], BeforeValidator(_split_shape)]] = Field(
        default_factory=dict
    )
    #: Inputs that become constants.
    pin: dict[str, Annotated[Any, BeforeValidator(_as_numbers)]] = Field(default_factory=dict)
    #: Inputs that an output feeds on the next frame.
    state: dict[str, str] = Field(default_factory=dict)
    #: The inputs in the order wanted; any left out follow in the file's order.
    input_order: tuple[str, ...] = ()
    #: The tensors to compute, inner ones included, in place of the file's outputs.
    outputs: tuple[str, ...] = ()
    task: TaskSettings | None = None
    preprocess: Preprocess = Preprocess()
    #: Each backend's settings, which that backend validates.
    backends: dict[str, dict[str, Any]] = Field(default_factory=dict)
