import hashlib
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from click.testing import CliRunner
from PIL import Image
from safetensors.numpy import save

from npubench.bench.cli import main
from npubench.files import cache_root
from npubench.models.executor import Executor
from npubench.models.loading import load_model
from npubench.models.zoo import recipes
from npubench.models.zoo.catalog import BUILT_INS, DEFAULT
from npubench.models.zoo.weights import download_weights


def matte_errors(remember):
    matting = BUILT_INS[DEFAULT]
    graph = load_model(matting.model_path()).graph
    executor, errors = Executor(graph, 1), []
    feeds = {spec.name: np.zeros(spec.shape, np.float32) for spec in graph.input_specs}
    for path, truth in zip(
        sorted(matting.data_path("input").iterdir()), np.load(matting.labels_path()), strict=True
    ):
        feeds["in0"] = np.asarray(Image.open(path), np.float32).transpose(2, 0, 1)[None] / 255
        outputs = executor.run(feeds)
        if remember:
            feeds |= {name: outputs[source] for name, source in matting.settings["state"].items()}
        errors.append(np.abs(outputs["out1"] - truth).mean())
    return np.array(errors)


def test_the_default_is_small_and_mattes_a_backdrop_that_it_never_saw():
    assert BUILT_INS[DEFAULT].model_path().stat().st_size < 1_000_000
    assert matte_errors(remember=True).max() < 0.006


def test_the_default_gains_from_its_state():
    assert matte_errors(remember=True).mean() < matte_errors(remember=False).mean()


def test_a_damaged_model_or_clip_is_made_again(tmp_path, monkeypatch):
    matting = BUILT_INS[DEFAULT]
    made = matting.model_path(), matting.labels_path()
    shutil.copytree(cache_root() / "zoo", tmp_path / "zoo")
    monkeypatch.setenv("NPUBENCH_CACHE_DIR", str(tmp_path))
    for locate, whole in zip((matting.model_path, matting.labels_path), made, strict=True):
        with locate().open("r+b") as file:
            file.seek(-200, 2)
            file.write(b"rot")
        assert locate().read_bytes() == whole.read_bytes()


def test_damaged_weights_are_downloaded_again(tmp_path, monkeypatch):
    whole = save({"w": np.ones(4, np.float32)})
    blob = tmp_path / hashlib.sha256(whole).hexdigest()
    blob.write_bytes(whole[:-1] + b"\0")

    def download(repository, name, force_download=False):
        if force_download:
            blob.write_bytes(whole)
        return blob

    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    download_weights("a/b")
    assert blob.read_bytes() == whole


def test_runs_at_once_build_a_model_once(tmp_path, monkeypatch):
    monkeypatch.setenv("NPUBENCH_CACHE_DIR", str(tmp_path))
    build, builds = recipes.GRAPHS[DEFAULT], []
    monkeypatch.setitem(recipes.GRAPHS, DEFAULT, lambda: builds.append(1) or build())
    with ThreadPoolExecutor(3) as pool:
        contents = set(pool.map(lambda _: BUILT_INS[DEFAULT].model_path().read_bytes(), range(3)))
    assert len(builds) == len(contents) == 1


def test_an_interrupted_build_leaves_nothing(tmp_path, monkeypatch):
    def interrupt(name, path):
        path.write_bytes(b"half")
        raise KeyboardInterrupt

    monkeypatch.setenv("NPUBENCH_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(recipes, "write_model", interrupt)
    with pytest.raises(KeyboardInterrupt):
        BUILT_INS[DEFAULT].model_path()
    assert not list(tmp_path.rglob("*.onnx"))


def test_a_download_without_a_network_says_what_to_do(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setenv("NPUBENCH_CACHE_DIR", str(tmp_path))
    program = "from npubench.models.zoo.catalog import BUILT_INS; BUILT_INS['resnet18'].model_path()"
    error = subprocess.run(
        [sys.executable, "-c", program], capture_output=True, text=True
    ).stderr.splitlines()[-1]
    assert "InputError: Cannot download timm/resnet18.a1_in1k" in error
    assert "HF_HOME" in error


def test_bench_models_lists_every_recipe_and_says_which_are_untrained():
    rows = [line.split() for line in CliRunner().invoke(main, ["models"]).output.splitlines()[1:]]
    assert [row[0] for row in rows] == list(recipes.GRAPHS)
    assert [row[0] for row in rows if row[1] == "untrained"] == ["rvm-resnet50", "stargan"]


def test_no_built_in_changes_a_backend_s_defaults():
    assert [name for name, built_in in BUILT_INS.items() if "backends" in built_in.settings] == []
