"""From a TARGET and a device to the estimate that a run would carry."""

import json
from dataclasses import asdict
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from npubench.backends.registry import backend_type, parse_options
from npubench.bench.settings import ALL, BackendOptions, family, merge_options
from npubench.bench.workload.data import WorkloadData
from npubench.bench.workload.schema import Workload
from npubench.errors import InputError
from npubench.files import replacing
from npubench.models.data.synthetic import RandomDataset
from npubench.models.inputs import with_shapes
from npubench.models.loading import ModelFile
from npubench.models.model import Model
from npubench.quant.cost.device import CIX, is_built_in, load_device
from npubench.quant.cost.estimate import CostModel, Estimate
from npubench.quant.cost.ncnn.device import board_device, is_ncnn_device, load_ncnn_device

_NCNN = "ncnn"


def estimate_workload(
    workload: Workload, device: str | None, options: BackendOptions, threads: int | None = None
) -> Estimate:
    """Without a `device`, threads or settings of ncnn's mean the CPU of its board."""
    if is_ncnn_device(device) if device else threads or _NCNN in map(family, options):
        return _ncnn_estimate(workload, device, options, threads)
    if threads:
        raise InputError(
            f"--threads is for a board that runs ncnn, and has no effect on {load_device(str(device)).name}."
        )
    return cost_model(workload, device, options).estimate()


def _ncnn_estimate(
    workload: Workload, name: str | None, options: BackendOptions, threads: int | None
) -> Estimate:
    """It takes the settings of the row that carries this device's estimate."""
    from npubench.backends.ncnn.binding import Binding
    from npubench.backends.ncnn.estimate import board_estimate

    device = load_ncnn_device(name) if name else None
    row = "ncnn-gpu" if (device.is_gpu if device else "ncnn-gpu" in options) else "ncnn-arm"
    values = merge_options(workload.backends, options).get(row, {})
    if others := sorted(options.keys() - {ALL, _NCNN, row}):
        raise InputError(f"The settings of {others[0]} have no effect here. Set those of {_NCNN} or {row}.")
    settings: Any = parse_options(row, values)
    of_board = board_device(settings.board, gpu=row == "ncnn-gpu")
    if device and device != of_board and "board" in merge_options(options).get(row, {}):
        raise InputError(
            f"--device is {device.name}, but the board is {settings.board}. Give only one of them."
        )
    if not (device := device or of_board):
        raise InputError(f"No timing of the GPU of {settings.board} is known. Fit it with `bench refit`.")
    model = _load(workload)
    # Every row runs one conversion. ncnn-cpu needs no Vulkan and takes int8, but only ncnn-arm writes masks.
    converting = row if values.get("masks") else "ncnn-cpu"
    values["board"] = name or settings.board
    kind = backend_type(converting)
    shared = {key: value for key, value in values.items() if key in kind.options_type.model_fields}
    converter = kind(parse_options(converting, shared), threads=1)
    with TemporaryDirectory() as scratch:
        folder = converter.compile(model, RandomDataset(model.graph.input_specs), Path(scratch)).folder
        threads = threads or settings.board_threads
        return board_estimate(folder, Binding.load(folder), device, threads, settings, name_nodes=True)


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
