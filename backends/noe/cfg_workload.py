"""A cixbuild `.cfg` as a TARGET."""

import os
import re
from pathlib import Path
from typing import Any

from npubench.errors import InputError
from npubench.files import relative
from npubench.findings import Finding
from npubench.quant.targets.noe.cfg import Cfg, read_cfg

# How each of the vendor's dataset classes reads `calibration_data`.
_DATASETS: dict[str, dict[str, Any]] = {
    "numpydataset": {},
    "numpymultiinputdataset": {},
    "numpyzippeddataset": {"skip_prefix": "shape"},
    "numpymultiinputwithoutbatchdimdataset": {"sample_axis": False},
    "numpynhwc2nchwdataset": {"layout": "nhwc"},
    "numpynchw2nhwcdataset": {"layout": "nchw"},
}


def workload_settings(path: Path, own_calibration: bool) -> dict[str, Any]:
    """The keys of a workload file that the cfg stands for."""
    cfg = read_cfg(path)
    # Refuse what cannot be honoured now, before any backend starts work.
    cfg.settings({})
    inputs, shapes = cfg.names("input"), cfg.shapes
    if inputs and shapes and len(inputs) != len(shapes):
        raise InputError(f"{path} lists {len(inputs)} names in input, but {len(shapes)} in input_shape.")
    if any(0 in shape for shape in shapes):
        raise InputError(f"{path}: every size in input_shape must be at least 1.")
    workload = {
        "model": cfg.model,
        "name": cfg.parser.get("model_name", path.stem),
        "input_order": inputs,
        "outputs": cfg.names("output"),
        "shape": dict(zip(inputs, shapes, strict=False)),
        "backends": {"noe": {"cfg": str(relative(path))}},
    }
    return workload | (_calibration(cfg) if own_calibration else {})


def path_findings(path: Path, used: list[Path]) -> list[Finding]:
    """What to know of where the cfg's model and calibration data were found, if they are among `used`."""
    cfg = read_cfg(path)
    names = filter(None, (cfg.parser.get("input_model"), cfg.optimizer.get("calibration_data")))
    findings: list[Finding] = []
    for name in (name for name in names if cfg.file(name) in used):
        if not cfg.file(name).exists():
            raise InputError(
                f"{path} names {name}, which is neither beside it nor in the working folder. Run this from "
                "the folder where cixbuild would run."
            )
        findings += cfg.path_findings(name)
    return findings


def _calibration(cfg: Cfg) -> dict[str, Any]:
    if "calibration_data" not in cfg.optimizer:
        return {}
    dataset = cfg.optimizer.get("dataset", "numpydataset")
    if dataset.lower() not in _DATASETS:
        raise InputError(
            f"In {cfg.path}: dataset = {dataset} is not read. Save the preprocessed samples as .npy or .npz, "
            f"and use one of {', '.join(_DATASETS)}."
        )
    # As cixbuild reads it, whatever the options say of the other data.
    path = cfg.file(cfg.optimizer["calibration_data"])
    source = {"path": path, "bind": "order", "as_stored": True, "layout": "model"}
    return {"calib": source | _DATASETS[dataset.lower()]}


def portable_copy(path: Path) -> bytes | None:
    """The cfg with `opt_config` starting from its own folder: another machine lacks our working folder."""
    if not (layers := read_cfg(path).opt_config):
        return None
    route = os.fsencode(os.path.relpath(layers, path.parent))
    return re.sub(rb"(?im)^([ \t]*opt_config[ \t]*[=:]).*", lambda x: x[1] + route, path.read_bytes())
