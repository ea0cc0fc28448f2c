"""No command overwrites a user's file, or another command's, in --out."""

import shutil
from itertools import permutations
from pathlib import Path

import pytest

from npubench.reports.html import write_analysis_report, write_report
from npubench.reports.loading import load_result
from npubench.reports.own_files import mark_of
from npubench.reports.tuning import write_tuning_report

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
