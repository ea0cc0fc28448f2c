"""A tuned folder keeps what the user wrote there, and can be handed on."""

import shutil
from pathlib import Path

import numpy as np
import pytest

from npubench.bench.workload import prepare, resolve_workload
from npubench.models.builder import GraphBuilder
from npubench.quant.targets.noe.cfg import read_cfg

from support.commands import bench
from support.graphs import save
from support.onnx_files import noise

RELEASED = Path(__file__).parents[2] / "released" / "0.1.0"


def write_model(path="net.onnx", x="x", y="y"):
    builder = GraphBuilder()
    builder.add("Gemm", builder.input(x, (1, 4)), noise(4, 4), name="fc", output=y)
    save(builder.finish([y]), path)


@pytest.fixture(autouse=True)
def _project(tmp_path, monkeypatch):
    (tmp_path / "secret-client" / "models").mkdir(parents=True)
    monkeypatch.chdir(tmp_path / "secret-client")
    monkeypatch.setenv("NPUBENCH_CACHE_DIR", str(tmp_path / "cache"))
    write_model()
    np.save("x.npy", noise(4, 4))


def tune(*words, target="net.onnx", out="tuned"):
    return bench(
        "tune", target, "--calib", "x.npy", "--time-budget", 1e-3, "--threads", 1, "--out", out, *words
    )


def contents(folder="tuned"):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir()}


@pytest.mark.parametrize(
    ("first", "second", "name"),
    [
        ("noe", "ascend", "keep_dtype.cfg"),
        ("ascend", "ascend", "keep_dtype.cfg"),
        ("noe", "noe", "tuned.cfg"),
    ],
)
def test_a_file_that_the_user_wrote_or_edited_is_kept(first, second, name):
    tune("--backend", first)
    Path("tuned", name).write_text("fc\n")
    done = tune("--backend", second)
    assert (done.exit_code, f"tuned/{name}" in done.stderr) == (2, True)
    assert Path("tuned", name).read_text() == "fc\n"


def test_an_earlier_tuning_s_data_does_not_stay_beside_the_new():
    builder = GraphBuilder()
    builder.add("Add", builder.input("a", (1, 4)), builder.input("b", (1, 4)), output="y")
    save(builder.finish(["y"]), "two.onnx")
    np.savez("two.npz", a=noise(4, 4), b=noise(4, 4))
    assert (
        bench("tune", "two.onnx", "--calib", "two.npz", "--time-budget", 1e-3, "--out", "tuned").exit_code
        == 0
    )
    tune()
    assert [path.name for path in Path("tuned").glob("tuned-*")] == ["tuned-calib.npy"]


def test_the_other_backend_s_file_is_no_obstacle():
    tune()
    Path("tuned/keep_dtype.cfg").write_text("fc\n")
    assert tune().exit_code == 0
    assert Path("tuned/keep_dtype.cfg").read_text() == "fc\n"


@pytest.mark.parametrize("backend", ["noe", "ascend"])
def test_ctrl_c_leaves_the_folder_as_it_was_and_the_command_runs_again(backend, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    def interrupted():
        with monkeypatch.context() as patch:
            patch.setattr("npubench.reports.schemas.tuning.Tuning.save", interrupt)
            return tune("--backend", backend).exit_code

    assert (interrupted(), Path("tuned").exists()) == (130, False)
    assert tune("--backend", backend).exit_code == 0
    before = contents()
    np.save("x.npy", noise(4, 4, seed=1))
    assert (interrupted(), contents()) == (130, before)


def reference_of(cfg):
    return prepare(resolve_workload(cfg)).reference.path.resolve()


def test_a_folder_outside_the_project_does_not_name_it_and_finds_the_original_after_a_move(tmp_path):
    original = Path("net.onnx").rename("models/net.onnx").absolute()
    tune(target="models/net.onnx", out="../outside")
    assert not [name for name, data in contents("../outside").items() if b"secret-client" in data]
    (tmp_path / "far").mkdir()
    assert reference_of(Path("../outside").rename(tmp_path / "far" / "moved") / "tuned.cfg") == original


def test_a_project_that_moves_whole_needs_no_cache(tmp_path, monkeypatch):
    Path("net.onnx").rename("models/net.onnx")
    tune(target="models/net.onnx")
    shutil.rmtree(tmp_path / "cache")
    moved = Path.cwd().rename(tmp_path / "moved")
    monkeypatch.chdir(tmp_path)
    assert reference_of(moved / "tuned" / "tuned.cfg") == moved / "models" / "net.onnx"


def test_tuning_a_released_file_again_drops_its_path():
    shutil.copytree(RELEASED / "tuned", "old")
    assert b"/home/user" in contents("old")["tuned.onnx"]
    assert bench("tune", "old/tuned.cfg", "--time-budget", 1e-3, "--out", "tuned").exit_code == 0
    assert b"/home/user" not in contents()["tuned.onnx"]


def test_the_user_s_cfg_lends_no_folder_or_control_character():
    text = (
        f"[Parser]\ninput_model = net.onnx\nmodel_name = a\x1bb\n[GBuilder]\noutputs = {Path.cwd()}/net.cix"
    )
    Path("build.cfg").write_text(text)
    tune(target="build.cfg")
    cfg = read_cfg(Path("tuned/tuned.cfg"))
    assert (cfg.parser["model_name"], cfg.builder["outputs"]) == ("a_b", "net.cix")


@pytest.mark.parametrize("name", ["a\x1b[2Jb", "a\nb", "a\x0cb", "a\u2028b", "a,b", "'a'"])
def test_any_tensor_name_gives_a_plain_cfg_that_opens(name):
    write_model(x=name, y=f"{name}{name}")
    assert tune().exit_code == 0
    assert Path("tuned/tuned.cfg").read_text().replace("\n", "").isprintable()
    graph = prepare(resolve_workload("tuned/tuned.cfg")).model.graph
    assert (graph.inputs, graph.outputs) == ([name], [f"{name}{name}"])
