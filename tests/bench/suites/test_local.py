import socket

import numpy as np
import pytest
from click.testing import CliRunner

import npubench
from npubench.bench.cli import main
from npubench.bench.suites import runner
from npubench.bench.workload import resolve_workload
from npubench.errors import InputError
from npubench.reports.result import Result

SWEEP = """
workloads = [{model = "double.onnx", input = "x.npy"}]
backends = ["fake-a"]
[settings]
time_budget = 0.005
threads = 1
fake.bias = [1, 2, 3]
"""


def bench(*arguments):
    return CliRunner().invoke(main, ["run", *map(str, arguments)], catch_exceptions=False)


def test_a_matrix_gives_one_result_and_one_report(suite, tmp_path):
    path = suite("""
        workloads = ["own.toml", {model = "double.onnx", input = "x.npy", name = "<b>/.."}]
        backends = ["onnxruntime", "fake-a"]
        [settings]
        time_budget = 0.005
        "fake-a.bias" = [0.5, 2]
    """)
    path.with_name("own.toml").write_text("model = 'double.onnx'\ninput = 'x.npy'\nbackends.fake-a.bias = 9")
    assert bench(path, "--out", "out", "--save-outputs", "--threads", 1).exit_code == 0

    result = Result.model_validate_json((tmp_path / "out" / "result.json").read_bytes())
    rows = [("onnxruntime", None, 0), ("fake-a", "bias=0.5", 0.25), ("fake-a", "bias=2", 4)]
    assert [
        (run.workload, run.backend, run.variant, round(run.outputs[0].mse, 4)) for run in result.runs
    ] == [(name, *row) for name in ("own", "<b>/..") for row in rows]
    assert {run.host for run in result.runs} == {socket.gethostname()}
    assert (result.settings["time_budget"], result.settings["threads"]) == (0.005, 1)
    saved = np.load(tmp_path / "out" / result.runs[-1].files["outputs"])["y"]
    np.testing.assert_allclose(saved, np.load(path.with_name("x.npy")) * 2 + 2)
    assert sorted(file.name for file in (tmp_path / "out").iterdir()) == [
        "cells",
        "report.html",
        "result.json",
    ]


def test_the_command_s_settings_replace_the_suite_s(suite):
    result = npubench.run(suite(SWEEP), backend="fake-b", options={"fake": {"bias": 4}}, max_samples=2)
    assert [(run.backend, run.variant, run.options["bias"], run.samples) for run in result.runs] == [
        ("fake-b", None, 4, 2)
    ]


@pytest.fixture
def interrupted(suite, monkeypatch):
    """Runs the sweep up to a Ctrl-C in its third cell, and gives a list of the cells that start after."""
    started, run_job = [], runner.run_job

    def counting(job, *arguments):
        started.append(job.name.split(".")[1])
        if started == ["1", "2", "3"] and not counting.interrupted:
            counting.interrupted = True
            started.clear()
            raise KeyboardInterrupt
        return run_job(job, *arguments)

    counting.interrupted = False
    monkeypatch.setattr(runner, "run_job", counting)
    assert bench(suite(SWEEP)).exit_code == 130
    return started


def test_the_same_command_resumes_and_a_finished_suite_runs_anew(interrupted, suite, tmp_path):
    done = bench(suite(SWEEP))
    assert (done.exit_code, interrupted, "2 of 3 cells" in done.stderr) == (0, ["3"], True)
    (saved,) = tmp_path.glob("bench-out/*/result.json")
    mses = [run.outputs[0].mse for run in Result.model_validate_json(saved.read_bytes()).runs]
    assert mses == pytest.approx([1, 4, 9])
    bench(suite(SWEEP), "--out", saved.parent)
    assert interrupted == ["3", "1", "2", "3"]


def test_a_cell_whose_record_is_damaged_is_redone(interrupted, suite, tmp_path):
    (entry,) = (x for x in tmp_path.glob("bench-out/*/.unfinished*/*") if "bias=2" in x.read_text())
    entry.write_text(entry.read_text().replace('"samples": 3', '"samples": 7'))
    bench(suite(SWEEP))
    assert interrupted == ["2", "3"]


def test_a_smaller_suite_leaves_none_of_the_larger_one_s_cells(suite, tmp_path):
    for text in (SWEEP.replace(", 3]", "]"), SWEEP.replace("[1, 2, 3]", "[5]")):
        result = npubench.run(suite(text), out="out", save_outputs=True)
    assert list(tmp_path.glob("out/**/*.npz")) == [tmp_path / "out" / result.runs[0].files["outputs"]]
    assert len(list(tmp_path.glob("out/cells/*"))) == 1


def test_a_cell_whose_settings_changed_is_redone(interrupted, suite):
    bench(suite(SWEEP.replace("[1, 2,", "[1, 5,")))
    assert interrupted == ["2", "3"]


@pytest.mark.parametrize("restart", [True, False])
def test_new_data_or_restart_redoes_every_cell(restart, interrupted, suite):
    if not restart:
        np.save(suite(SWEEP).with_name("x.npy"), np.ones((3, 3, 8, 8), np.float32))
    npubench.run(suite(SWEEP), out=True, restart=restart)
    assert interrupted == ["1", "2", "3"]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("workloads = []", "at least 1"),
        ("workloads = ['double.onnx']\nbackend = 'noe'", "unknown key `backend`"),
        ("workloads = ['double.onnx', 'double.onnx']", "Two workloads"),
        ("workloads = ['double.onnx', 'absent.onnx']", "absent.onnx"),
        ("workloads = [{model = 'double.onnx', inptu = 'x.npy'}]", "did you mean `input`"),
        ("workloads = ['nightly.toml']", "is a suite"),
        (SWEEP + "thread = 2", "unknown setting `thread`"),
        (SWEEP + "timeout = [5, -1]", "timeout cannot be -1"),
        (SWEEP + "fake.fualt = 'x'", "no setting"),
        (SWEEP + "fake.fault = []", "is empty"),
        (SWEEP + f"timeout = {list(range(1, 400))}", "over the limit"),
    ],
)
def test_a_bad_suite_is_refused_before_any_cell_runs(text, cause, suite, tmp_path, monkeypatch):
    monkeypatch.delattr(runner, "run_job")
    done = bench(suite(text), "--out", "out")
    assert (done.exit_code, cause in done.stderr) == (2, True)
    assert not (tmp_path / "out").exists()


def test_other_commands_say_that_they_take_no_suite(suite):
    with pytest.raises(InputError, match="only `bench run`"):
        resolve_workload(suite(SWEEP))
