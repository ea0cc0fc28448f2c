"""From a TARGET and a device to the cost model that a run would use."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Any

from npubench.backends.registry import backend_type, parse_options
from npubench.bench.preparing.data import WorkloadData
from npubench.bench.preparing.schema import Workload
from npubench.bench.settings import BackendOptions, merge_options
from npubench.errors import InputError
from npubench.files import replacing
from npubench.models.inputs import with_shapes
from npubench.models.loading import ModelFile
from npubench.models.model import Model
from npubench.quant.cost.device import CIX, is_built_in, load_device
from npubench.quant.cost.estimate import CostModel, Estimate


def cost_model(workload: Workload, device: str | None, options: BackendOptions | None = None) -> CostModel:
    """`device` is a name or a file. Without it, a cfg means the Cix P1 and the rest the Ascend in use."""
    options = options or {}
    settings = merge_options(workload.backends, options)
    chip = load_device(device).chip if device else None
    for_cix = chip == CIX if chip else "noe" in settings and "ascend" not in settings
    name = "noe" if for_cix else "ascend"
    if others := sorted(merge_options(options).keys() - {name}):
        raise InputError(f"The settings of {others[0]} have no effect on {chip or name}. Check --device.")
    values = settings.get(name, {})
    if chip and (soc := options.get("ascend", {}).get("soc_version")) and load_device(str(soc)).chip != chip:
        raise InputError(f"--device is {chip}, but the SoC is {soc}. Give only one of them.")
    if device:
        values["device_file"] = None if is_built_in(device) else Path(device).expanduser()
        values |= {} if for_cix else {"soc_version": chip}
    backend: Any = backend_type(name)(parse_options(name, values), threads=1)
    found: CostModel = backend.cost_model(_load(workload).graph)
    return found


def write_estimate(estimate: Estimate, workload: Workload, folder: Path) -> dict[str, Any]:
    document = {"workload": workload.name or workload.model.stem} | asdict(estimate)
    with replacing(folder / "estimate.json") as scratch:
        scratch.write_text(json.dumps(document, indent=1) + "\n", "utf-8")
    return document


def _load(workload: Workload) -> Model:
    """Data is opened only where it has to fix a shape, so a cfg's calibration file need not exist."""
    file = ModelFile(workload.model, workload.outputs, workload.input_order)
    given = workload.pin.keys() | workload.state.keys()
    inputs = [spec for spec in with_shapes(file.inputs, workload.shape) if spec.name not in given]
    if all(spec.default_shape for spec in inputs):
        workload = workload.model_copy(update={"input": None, "calib": None})
    data = WorkloadData(workload, file)
    return file.load(data.shapes, workload.pin, data.examples)
