"""No command overwrites a user's file, or another command's, in --out."""

import os
import shutil
from itertools import permutations
from pathlib import Path

import numpy as np
import pytest

from npubench.bench.output_folder import output_folder
from npubench.errors import InputError
from npubench.reports.html import write_analysis_report, write_report, write_tuning_report
from npubench.reports.loading import load_result
from npubench.reports.own_files import mark_of, own_files

from support.commands import bench
from support.results import analysis, result, run, tuning


@pytest.fixture(autouse=True)
def _saved(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    result(run()).save(Path("old/result.json"))
    analysis(["/stem/Conv"]).save(Path("old/analysis.json"))


@pytest.mark.parametrize(
    ("line", "name"),
    [
        ("run", "result.json"),
        ("run", "report.html"),
        ("run --baseline old", "junit.xml"),
        ("run --baseline old", "report.md"),
        ("run --save-outputs", "outputs/noe.npz"),
        ("run", "pictures/reference.png"),
        ("ab a.onnx b.onnx", "ab.json"),
        ("analyze", "analysis.json"),
        ("compare --outputs x", "compare.json"),
        ("tune", "tuned.onnx"),
        ("tune --backend ascend", "keep_dtype.cfg"),
        ("estimate", "estimate.json"),
        ("quantize", "quant.json"),
        ("quantize", "matting.qdq.onnx"),
        ("report old --format csv", "result.csv"),
        ("report old --format junit", "junit.xml"),
        ("report old/analysis.json", "report.html"),
    ],
)
def test_a_user_s_file_is_refused_and_kept(line, name):
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_text('{"schema_version": 1}')
    done = bench(*line.split(), "--out", ".")
    assert (done.exit_code, f"did not write {name}" in done.stderr) == (2, True)
    assert Path(name).read_text() == '{"schema_version": 1}'


def test_a_run_leaves_no_earlier_result_s_reports_and_no_path_of_the_project(doubling_model):
    assert bench("report", "old", "--format", "all").exit_code == 0
    Path("old/result.csv").write_text("mine")
    model = shutil.copy(doubling_model, "net.onnx")
    done = bench("run", model, "--backend", "onnxruntime", "--time-budget", 0.001, "--out", "old")
    assert done.exit_code == 0
    assert {it.name for it in Path("old").iterdir()} == {
        "result.json",
        "report.html",
        "analysis.json",
        "result.csv",
    }
    assert load_result("old").workloads[0].model.path == "net.onnx"


@pytest.mark.parametrize("source", ["old", "old/analysis.json"])
def test_every_report_replaces_itself(source):
    assert [bench("report", source, "--format", "all", "--out", ".").exit_code for _ in "ab"] == [0, 0]


@pytest.mark.parametrize("order", list(permutations(["result", "analysis", "tuning"])))
def test_pages_share_a_folder_in_any_order(order):
    write = {
        "result": lambda path: write_report(result(run()), path),
        "analysis": lambda path: write_analysis_report(analysis(["/stem/Conv"]), path),
        "tuning": lambda path: write_tuning_report(tuning(), path),
    }
    for name in order * 2:
        assert mark_of(write[name](Path("report.html"))) == name
    pages = {path.name: mark_of(path) for path in Path().glob("*.html")}
    assert pages == {"report.html": "result", "analysis.html": "analysis", "tune.html": "tuning"}


@pytest.mark.parametrize(
    "line",
    [
        "run NET --backend onnxruntime",
        "run suite.toml",
        "ab NET NET",
        "analyze NET --backend ascend",
        "compare NET --input x.npy --outputs x.npy",
        "tune NET --calib x.npy",
        "estimate NET",
        "export NET --backend ascend",
        "quantize NET",
        "report old",
    ],
)
def test_a_folder_takes_one_command_at_a_time(line, doubling_model):
    np.save("x.npy", np.ones((1, 3, 8, 8), np.float32))
    Path("suite.toml").write_text(f"workloads = ['{doubling_model}']")
    with output_folder("busy", "") as folder:
        done = bench(*line.replace("NET", str(doubling_model)).split(), "--out", "busy")
        assert (done.exit_code, "Another command is writing to busy" in done.stderr) == (2, True)
        assert not list(folder.iterdir())


def test_an_earlier_run_s_outputs_go_unless_they_are_edited_or_read(doubling_model, fake_backends):
    def run_on(*words):
        options = "--time-budget", 0.001, "--threads", 1, "--save-outputs", "--out", "out"
        assert bench("run", doubling_model, *words, *options).exit_code == 0

    np.savez("x.npz", x=np.ones((1, 3, 8, 8), np.float32))
    run_on("--backend", "fake-a,fake-b,fake-c", "--input", "x.npz")
    Path("out/outputs/fake-b.npz").write_text("mine")
    run_on("--backend", "onnxruntime", "--input", "out/outputs/fake-c.npz")
    assert {x.stem for x in Path("out/outputs").iterdir()} == {"fake-b", "fake-c", "onnxruntime"}


def write(**files):
    with own_files(Path("old"), "result.json") as scratch:
        for name, text in files.items():
            (scratch / f"{name}.cfg").write_text(text)


def test_no_file_moves_in_if_one_would_replace_an_edit():
    write(a="1", b="1")
    Path("old/b.cfg").write_text("mine")
    with pytest.raises(InputError, match=r"b\.cfg has changed"):
        write(a="2", b="2")
    assert [Path("old", name).read_text() for name in ("a.cfg", "b.cfg")] == ["1", "mine"]


def test_files_stay_ours_when_moving_in_is_interrupted(monkeypatch):
    write(a="1", b="1")
    move = Path.replace

    def interrupted(path, target):
        if target.name == "b.cfg":
            raise KeyboardInterrupt
        return move(path, target)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):  # noqa: PT012
        patch.setattr(Path, "replace", interrupted)
        write(a="2", b="2")
    write(a="3", b="3")
    assert [Path("old", name).read_text() for name in ("a.cfg", "b.cfg")] == ["3", "3"]


def test_without_a_manifest_only_files_from_before_the_record_are_ours():
    Path("old/a.cfg").write_text("0.2.0")
    written = Path("old/a.cfg").stat().st_ctime_ns
    os.utime("old/result.json", ns=(written - 1, written - 1))
    with pytest.raises(InputError, match="did not write"):
        write(a="new")
    os.utime("old/result.json", ns=(written, written))
    write(a="new")
    assert Path("old/a.cfg").read_text() == "new"
