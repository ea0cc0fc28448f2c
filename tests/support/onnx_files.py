"""ONNX files written as exporters write them, from ONNX's text syntax."""

import numpy as np
import onnx
from onnx import numpy_helper


def write_onnx(path, text, opset=13, ir_version=8, domains=(), **weights):
    """`text` is a graph, and then any functions. `domains` are imported at version 1."""
    imports = ", ".join([f'"" : {opset}', *(f'"{domain}" : 1' for domain in domains)])
    model = onnx.parser.parse_model(f"<ir_version: {ir_version}, opset_import: [{imports}]> {text}")
    model.graph.initializer.extend(numpy_helper.from_array(value, name) for name, value in weights.items())
    onnx.save(model, path)
    return path


def noise(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)
