import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from npubench.backends.registry import parse_options
from npubench.bench.suites.parcel import mirrored, pack, unpack
from npubench.bench.workload import prepare, resolve_workload
from npubench.errors import InputError

from support.data_files import stacked
from support.onnx_files import write_onnx

CFG = """[Parser]
input_model = ./model/m.onnx
[Optimizer]
calibration_data = data/calib.npy
opt_config = data/layers.json
"""


def write_files(folder, operator, value, bits):
    for name in ("model", "data"):
        (folder / name).mkdir(parents=True)
    write_onnx(folder / "model/m.onnx", f"g (float[1,2] x) => (float[] y) {{ y = {operator}(x) }}")
    np.save(folder / "data/calib.npy", np.full((1, 2), value, np.float32))
    (folder / "data/layers.json").write_text(json.dumps({"n": {"q_bits_weight": bits}}))


@pytest.fixture
def hub(tmp_path, monkeypatch):
    write_files(tmp_path / "hub", "Relu", 1, 4)
    monkeypatch.chdir(tmp_path / "hub")
    Path("cfg").mkdir()
    Path("cfg/net.cfg").write_text(CFG)
    return tmp_path / "hub"


def used(target="cfg/net.cfg"):
    workload = prepare(resolve_workload(target))
    options = parse_options("noe", workload.options["noe"])
    told = [each for each in (*workload.findings, *options.findings()) if each.code == "cfg-path-ambiguous"]
    bits = options.settings().by_layer["n"]["weight_bits"]
    return workload.model.graph.nodes[0].op, stacked(workload.calibration).max(), bits, len(told)


def test_paths_start_from_the_working_folder(hub):
    assert used() == ("Relu", 1, 4, 0)


def test_files_beside_the_cfg_come_first_and_a_rival_is_named(hub):
    write_files(hub / "cfg", "Abs", 2, 6)
    assert used() == ("Abs", 2, 6, 3)
    for name in ("model", "data"):
        shutil.copytree(hub / "cfg" / name, name, dirs_exist_ok=True)
    assert used() == ("Abs", 2, 6, 0)


def test_a_file_in_neither_place_names_both(hub, monkeypatch):
    Path("cfg/net.cfg").write_text(CFG.partition("opt_config")[0])
    monkeypatch.chdir(hub.parent)
    with pytest.raises(InputError, match="neither beside it nor in the working folder"):
        used("hub/cfg/net.cfg")


def test_a_worker_elsewhere_finds_its_copy_of_the_opt_config(hub, tmp_path, monkeypatch):
    options, root = parse_options("noe", {"cfg": "cfg/net.cfg"}), tmp_path / "worker"
    paths = {key: value for key, value in options if isinstance(value, Path)}
    for file in pack((paths, options.files()), tmp_path / "parcel"):
        mirrored(root, file).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(file, mirrored(root, file))
    monkeypatch.chdir(root)
    shutil.rmtree(hub)
    theirs = parse_options("noe", unpack(tmp_path / "parcel", root)[0])
    assert theirs.settings().by_layer == {"n": {"weight_bits": 4}}
