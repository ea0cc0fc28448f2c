import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

import npubench

TESTS = """
import pytest

def test_good(npu_workload, benchmark):
    run = npu_workload({model!r}, backend="fake-a", time_budget=0.02, output="y", min_cosine=0.999)
    assert run.verdict == "match"
    benchmark.extra_info["rounds_ms"] = run.latency.round_medians_ms
    with pytest.raises(pytest.fail.Exception, match="once in a test"):
        npu_workload({model!r}, backend="fake-a")

def test_bad(npu_workload):
    npu_workload({model!r}, backend="fake-a", time_budget=0.02, options={{"fake": {{"bias": 0.3}}}},
    min_sqnr_db=30)

def test_misspelt(npu_workload):
    npu_workload({model!r}, backend="fake-a", min_cosin=0.9)
"""


def test_the_fixture_asserts_accuracy_and_feeds_pytest_benchmark(fake_backends, doubling_model, tmp_path):
    (tmp_path / "test_model.py").write_text(TESTS.format(model=str(doubling_model)))
    path = os.pathsep.join(map(str, (fake_backends, Path(__file__).parents[1])))

    def run_pytest(*arguments):
        command = [sys.executable, "-m", "pytest", *arguments]
        environment = os.environ | {"PYTHONPATH": path}
        return subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)

    said = run_pytest("--benchmark-json=times.json").stdout
    assert "2 failed, 1 passed" in said
    # The signal's power is about 4/3, and the error's 0.09.
    assert "double, fake-a, y: SQNR: 11." in said
    assert "limit: at least 30 dB" in said
    assert "Did you mean min_cosine?" in said
    saved = json.loads((tmp_path / "times.json").read_text())
    good = saved["benchmarks"][0]
    assert (good["group"], good["extra_info"]["verdict"]) == ("double (simulator)", "match")
    assert good["stats"]["data"] == [ms / 1e3 for ms in good["extra_info"]["rounds_ms"]]
    assert [it["name"] for it in saved["benchmarks"]] == ["test_good", "test_bad"]
    assert "was not used" not in said
    assert 0 < good["stats"]["median"] < 0.1

    good["stats"]["median"] /= 1000
    (tmp_path / "fast.json").write_text(json.dumps(saved))
    done = run_pytest("-k", "good", "--benchmark-compare=./fast.json", "--benchmark-compare-fail=median:100%")
    assert (done.returncode, "Performance has regressed" in done.stdout + done.stderr) == (1, True)


def test_the_plugin_imports_nothing_heavy():
    code = (
        "import sys, pytest; had = set(sys.modules); import npubench.bench.pytest_plugin; "
        "print(*set(sys.modules) - had)"
    )
    imported = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert sorted(imported) == ["npubench", "npubench.bench", "npubench.bench.pytest_plugin"]


@pytest.mark.parametrize(
    ("keywords", "said"),
    [({"backend": "ncnn"}, "one backend"), ({"backend": "noe", "max_sqnr_drop_db": 1}, "from a baseline")],
)
def test_a_call_that_could_not_be_judged_fails_before_it_runs(npu_workload, keywords, said):
    with pytest.raises(pytest.fail.Exception, match=said):
        npu_workload(**keywords)


@pytest.fixture
def biased(fake_backends, doubling_model):
    """A run that is `degraded` at a bias of 0.3, and `broken` at 3."""
    usual = {"target": doubling_model, "backend": "fake-a", "time_budget": 0.001, "threads": 1}
    return lambda bias: usual | {"options": {"fake": {"bias": bias}}}


@pytest.mark.parametrize(
    "limits", [{"max_estimate_ms": 9, "output": "y"}, {"max_latency_ms": 1e6}, {"min_cosine": False}]
)
def test_only_a_limit_on_accuracy_replaces_the_default_one(npu_workload, biased, limits):
    with pytest.raises(pytest.fail.Exception, match="verdict: degraded"):
        npu_workload(**biased(0.3), **limits)


def test_a_broken_run_that_its_baseline_accepts_warns(npu_workload, biased, tmp_path):
    npubench.run(**biased(3), out=tmp_path)
    with pytest.warns(UserWarning, match="fake-a is broken, as in the baseline"):
        npu_workload(**biased(3), baseline=tmp_path)
