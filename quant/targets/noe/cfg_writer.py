"""Writing a cixbuild `.cfg`, with its calibration data."""

import configparser
import json
import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from npubench.files import replacing
from npubench.models.graph import Graph, Tensors
from npubench.quant.targets.noe.cfg import Cfg
from npubench.quant.targets.noe.settings import OptimizerSettings

_TARGET = "X2_1204MP3"


def calibration_path(path: Path, graph: Graph) -> Path:
    """Where the data goes for the cfg at `path`."""
    return path.with_name(f"{path.stem}-calib.{'npy' if len(graph.inputs) == 1 else 'npz'}")


def write_cfg(
    path: Path,
    model: Path,
    graph: Graph,
    settings: OptimizerSettings,
    samples: Sequence[Tensors],
    like: Cfg | None,
) -> list[Path]:
    """Write a cfg for `model` and its calibration data, and return the files.

    They and `model` share a folder, and name each other without it. `like` is the user's own cfg, whose build
    target and model name are kept.
    """
    data, files = calibration_path(path, graph), [path]
    _write_samples(data, graph, samples)
    optimizer = {
        "calibration_data": data.name,
        "dataset": "numpydataset" if data.suffix == ".npy" else "numpymultiinputdataset",
        "calibration_batch_size": "1",
        **settings.text,
    }
    if settings.by_layer and like and like.opt_config:
        files.append(path.with_name(f"{path.stem}-layers.json"))
        with replacing(files[-1]) as scratch:
            scratch.write_bytes(like.opt_config.read_bytes())
        optimizer["opt_config"] = files[-1].name
    name = _portable(like.parser.get("model_name", path.stem)) if like else path.stem
    parser = {
        "model_type": "onnx",
        "model_name": name,
        "input_model": model.name,
        **_ports(graph),
    }
    builder = {"target": _TARGET, "outputs": f"{name}.cix"}
    builder |= {key: _portable(value) for key, value in like.builder.items()} if like else {}
    ini = configparser.ConfigParser(interpolation=None)
    ini.read_dict(
        {"Common": {"mode": "build"}, "Parser": parser, "Optimizer": optimizer, "GBuilder": builder}
    )
    with replacing(path) as scratch, scratch.open("w", encoding="utf-8") as file:
        ini.write(file)
    return [*files, data]


def _ports(graph: Graph) -> dict[str, str]:
    """A list cannot hold every name. Without it, the model's own order and shapes hold."""
    ports: dict[str, str] = {}
    if all(map(_can_be_listed, graph.inputs)):
        shapes = ",".join(json.dumps(spec.shape) for spec in graph.input_specs)
        ports |= {"input": ",".join(graph.inputs), "input_shape": shapes}
    if all(map(_can_be_listed, graph.outputs)):
        ports["output"] = ",".join(graph.outputs)
    return ports


def _can_be_listed(name: str) -> bool:
    return name.isprintable() and not re.search(r""",|(^|\s)[#;]|^[\s"']|[\s"']$""", name)


def _portable(value: str) -> str:
    """A value of the user's own cfg, without their folders or a control character."""
    value = Path(value).name if re.match(r"~|/|\.\./", value) else value
    return "".join(each if each.isprintable() else "_" for each in value)


def _write_samples(path: Path, graph: Graph, samples: Sequence[Tensors]) -> None:
    arrays = [np.concatenate([np.atleast_1d(feeds[name]) for feeds in samples]) for name in graph.inputs]
    with replacing(path) as scratch:
        if len(arrays) == 1:
            np.save(scratch, arrays[0])
        else:
            # The vendor binds arrays by order, whatever their keys.
            np.savez(scratch, *arrays)
