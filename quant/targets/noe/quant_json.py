"""`quant.json`: the record of a plan, from which its ranges can be used again."""

import json
from math import inf, isfinite
from pathlib import Path
from typing import Any

from npubench.errors import InputError
from npubench.findings import name_some
from npubench.quant.targets.noe.findings import is_approximate, quantized_share
from npubench.quant.targets.noe.network import LayerGraph
from npubench.quant.targets.noe.plan import QuantPlan
from npubench.quant.targets.noe.ranges import Range, tensor_settings
from npubench.quant.targets.noe.settings import Settings
from npubench.quant.targets.noe.step import LayerPlan

SCHEMA_VERSION = 1


def describe_plan(plan: QuantPlan) -> dict[str, Any]:
    graph = plan.network.graph
    return {
        "schema_version": SCHEMA_VERSION,
        "settings": plan.settings.describe(),
        "inputs": graph.inputs,
        "outputs": graph.outputs,
        "quantized_share": quantized_share(plan),
        "tensors": {name: _describe_tensor(plan, name) for name in plan.formats},
        "layers": [
            _describe_layer(step, rule.type)
            for step, rule in zip(plan.steps, plan.network.rules, strict=True)
        ],
    }


def _describe_tensor(plan: QuantPlan, name: str) -> dict[str, Any]:
    span, stored = plan.ranges[name], plan.formats[name]
    ends = {"min": span.low, "max": span.high, "smallest": span.smallest}
    described: dict[str, Any] = {key: value if isfinite(value) else None for key, value in ends.items()}
    if float_type := plan.float_types.get(name):
        return {"scale": 1.0, "zp": 0, "dtype": float_type.upper()} | described
    qmin, qmax = stored.limits
    return {
        "scale": float(stored.scale),
        "zp": stored.zero,
        "dtype": stored.dtype.name.upper(),
        "qmin": qmin,
        "qmax": qmax,
    } | described


def _describe_layer(step: LayerPlan, vendor_type: str) -> dict[str, Any]:
    return {
        "name": step.layer.name,
        "type": vendor_type,
        "nodes": [node.name for node in step.layer.source],
        "outputs": [name for name in step.layer.outputs if name],
        "arithmetic": step.float_type or ("approximate" if is_approximate(step) else "exact"),
        "channels_sharing_a_scale": step.weights.scales.pooled or None if step.weights else None,
    }


def read_ranges(path: Path, network: LayerGraph, settings: Settings) -> dict[str, Range]:
    try:
        saved = json.loads(path.read_bytes())
        if saved["schema_version"] > SCHEMA_VERSION:
            raise InputError(
                f"{path} has format version {saved['schema_version']}; upgrade npubench to read it."
            )
        ranges = {name: _read_range(name, tensor) for name, tensor in saved["tensors"].items()}
    except OSError as error:
        raise InputError(f"Cannot read the ranges {path}: {error.strerror}.") from error
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise InputError(f"{path} is not a quant.json as `bench quantize` writes it: {error}.") from error
    if missing := [name for name in tensor_settings(network, settings) if name not in ranges]:
        raise InputError(
            f"{path} has no range for {name_some(missing)}, so it is another model's. Calibrate this one."
        )
    return ranges


def _read_range(name: str, tensor: dict[str, Any]) -> Range:
    if tensor["min"] is None:
        return Range(-inf, inf, -inf)
    low, high = float(tensor["min"]), float(tensor["max"])
    if not low <= high:
        raise ValueError(f"the min of {name} is above its max")
    return Range(min(low, 0), max(high, 0), float(tensor["smallest"]))
