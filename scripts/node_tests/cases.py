"""ONNX's node tests, as model files with their inputs and answers."""

import re
import warnings
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from onnx import numpy_helper
from onnx.backend.test.case.node import collect_testcases
from onnx.backend.test.case.test_case import TestCase

_NEWEST_OPSET = 28
# These are valid at that opset too, but have other answers there.
_NEW_MEANINGS = re.compile(r"hammingwindow(_symmetric)?$|mvn_zero_variance$|scatter\w*_mean")


@dataclass(frozen=True)
class Case:
    """A value is an array, or else a sequence or an empty optional."""

    name: str
    file: bytes
    feeds: dict[str, Any]
    expected: dict[str, Any]


def all_cases() -> list[Case]:
    with warnings.catch_warnings(action="ignore"):
        tests = collect_testcases()
    return sorted((case for test in tests for case in _forms(test)), key=lambda case: case.name)


def _forms(test: TestCase) -> Iterator[Case]:
    """With every input fed, and as exporters write it: with all but the first as constants."""
    name = test.name.removeprefix("test_")
    model = test.model if _NEW_MEANINGS.match(name) else _loadable(test.model)
    feeds, expected = (
        {port.name: _value(value) for port, value in zip(ports, values, strict=True)}
        for ports, values in zip((model.graph.input, model.graph.output), test.data_sets[0], strict=True)
    )
    yield Case(name, model.SerializeToString(), feeds, expected)
    constants = [port for port in model.graph.input[1:] if port.type.HasField("tensor_type")]
    if constants:
        feeds, model = dict(feeds), onnx.ModelProto.FromString(model.SerializeToString())
        for port in constants:
            model.graph.input.remove(port)
            model.graph.initializer.append(numpy_helper.from_array(feeds.pop(port.name), port.name))
        # Before version 4, a constant had to be an input too.
        model.ir_version = max(model.ir_version, 4)
        yield Case(f"{name}+constants", model.SerializeToString(), feeds, expected)


def _loadable(model: onnx.ModelProto) -> onnx.ModelProto:
    """At an opset that ONNX Runtime loads, as loading advises, unless an operator is newer than that."""
    older = onnx.ModelProto.FromString(model.SerializeToString())
    for entry in older.opset_import:
        if not entry.domain and entry.version > _NEWEST_OPSET:
            entry.version = _NEWEST_OPSET
            with suppress(onnx.checker.ValidationError, onnx.shape_inference.InferenceError):
                onnx.checker.check_model(older, full_check=True)
                return older
    return model


def _value(value: Any) -> Any:
    if isinstance(value, onnx.TensorProto):
        return numpy_helper.to_array(value)
    return np.asarray(value) if isinstance(value, np.generic) else value
