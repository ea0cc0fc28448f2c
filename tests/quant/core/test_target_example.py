"""The target of docs/adding-a-target.md, registered as its page says."""

import json
import re
import tomllib

import numpy as np
import pytest

import npubench
from npubench.backends import registry
from npubench.errors import InputError
from npubench.models.executor import Executor

from support.commands import bench
from support.manual import ROOT
from support.noe import GOLDEN

CASE = GOLDEN / "04_residual_add"
DATA = {"calib": CASE / "calib.npy", "input": CASE / "inputs.npz", "threads": 1}


@pytest.fixture
def registered(tmp_path, monkeypatch):
    page = dict(
        re.findall(r"```(python|toml)\n(.*?)```", (ROOT / "docs/adding-a-target.md").read_text(), re.S)
    )
    ((name, location),) = tomllib.loads(page["toml"])["project"]["entry-points"]["npubench.backends"].items()
    site = tmp_path / "site"
    for path, text in {
        "my_package/target.py": page["python"],
        "my_package-1.dist-info/METADATA": "Metadata-Version: 2.1\nName: my_package\nVersion: 1\n",
        "my_package-1.dist-info/entry_points.txt": f"[npubench.backends]\n{name} = {location}",
    }.items():
        (site / path).parent.mkdir(parents=True, exist_ok=True)
        (site / path).write_text(text)
    monkeypatch.syspath_prepend(site)
    registry.backend_locations.cache_clear()
    yield
    registry.backend_locations.cache_clear()


@pytest.mark.usefixtures("registered")
def test_it_quantizes_and_runs(tmp_path):
    out = tmp_path / "out"
    done = bench(
        "quantize", CASE / "model.onnx", "--calib", DATA["calib"], "--backend", "plain", "--out", out
    )
    assert done.exit_code == 0, done.output
    assert "Not scored" in done.output
    scale = json.loads((out / "model.table").read_text())["x"]
    assert scale == pytest.approx(abs(np.load(DATA["calib"])).max() / 127)
    record = json.loads((out / "quant.json").read_text())
    assert record["tensors"]["x"]["scale"] == pytest.approx(1 / scale)
    assert record["scored_on"] is None

    feeds = {"x": np.load(DATA["calib"])[:1]}
    wanted, found = (
        Executor(file, 1).run(feeds)["add8"] for file in (CASE / "model.onnx", out / "model.qdq.onnx")
    )
    assert 0 < np.linalg.norm(found - wanted) < 0.05 * np.linalg.norm(wanted)

    result = npubench.run(CASE / "model.onnx", backend="plain", time_budget=0.001, **DATA)
    assert [run.status for run in result.runs if run.backend == "plain"] == ["ok"]


@pytest.mark.parametrize(
    ("backend", "message"),
    [
        ("onnxruntime", "has no quantizer"),
        ("ascend", "has no quantizer"),
        ("neo", "no backend 'neo'"),
    ],
)
def test_a_backend_without_a_target_is_refused(tmp_path, backend, message):
    with pytest.raises(InputError, match=message):
        npubench.quantize(CASE / "model.onnx", backend=backend, out=tmp_path / "out", **DATA)
    assert not list(tmp_path.glob("out/*"))
