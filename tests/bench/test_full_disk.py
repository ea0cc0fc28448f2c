"""A folder that is full or read-only is named, and exits with 2, since 1 means a failed gate."""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest

import npubench
from npubench.bench.workers.worker import Worker
from npubench.errors import InputError
from npubench.reports.own_files import own_files
from npubench.storage import scratch_folder

from support.commands import bench
from support.disks import no_room
from support.results import result, run

QUICKLY = "--time-budget 0.001 --threads 1"
RUN = f"run NET --backend onnxruntime {QUICKLY}"


@pytest.fixture
def fill(tmp_path, monkeypatch, doubling_model):
    """Makes every write under a folder fail."""
    monkeypatch.chdir(tmp_path)
    np.save("x.npy", np.random.default_rng(0).random((2, 3, 8, 8), np.float32))
    Path("suite.toml").write_text(f"workloads = ['{doubling_model}']\nbackends = ['onnxruntime']")
    result(run()).save(Path("old/result.json"))
    open_file = Path.open

    def fill(folder):
        def opening(path, mode="r", *arguments, **keywords):
            if "w" in mode and path.absolute().is_relative_to(tmp_path / folder):
                no_room()
            return open_file(path, mode, *arguments, **keywords)

        monkeypatch.setattr(Path, "open", opening)

    return fill


@pytest.mark.parametrize(
    "line",
    [
        RUN,
        f"run suite.toml {QUICKLY}",
        "quantize NET --calib x.npy",
        f"tune NET --calib x.npy {QUICKLY}",
        f"tune NET --calib x.npy --backend ascend {QUICKLY}",
        "estimate NET",
        "report old",
    ],
)
def test_a_full_output_folder(line, fill, doubling_model):
    fill("out")
    done = bench(*line.replace("NET", str(doubling_model)).split(), "--out", "out")
    assert (done.exit_code, "Cannot write to out (No space" in done.stderr) == (2, True)
    assert not list(filter(Path.is_file, Path("out").rglob("*")))


@pytest.mark.parametrize(
    ("line", "folder", "remedy"),
    [
        (RUN, "cache", "NPUBENCH_CACHE_DIR"),
        (RUN.replace("NET", "matting"), "cache", "NPUBENCH_CACHE_DIR"),
        (f"run suite.toml {QUICKLY}", "temporary", "TMPDIR"),
    ],
)
def test_another_full_folder_is_not_taken_for_the_output_folder(
    line, folder, remedy, fill, doubling_model, tmp_path, monkeypatch
):
    Path("temporary").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "temporary"))
    monkeypatch.setenv("NPUBENCH_CACHE_DIR", str(tmp_path / "cache"))
    fill(folder)
    done = bench(*line.replace("NET", str(doubling_model)).split())
    assert done.exit_code == 2
    assert f"Cannot write to {tmp_path / folder}" in done.stderr
    assert remedy in done.stderr


def test_a_report_for_standard_output_names_the_temporary_folder(fill, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setattr(tempfile, "TemporaryFile", no_room)
    fill(".")
    done = bench("report", "old", "--out", "-")
    assert (done.exit_code, "TMPDIR" in done.stderr) == (2, True)


def test_copying_a_folder_to_a_full_disk(fill):
    with pytest.raises(InputError, match="Cannot write to out"), own_files(Path("out")) as scratch:
        shutil.copytree("old", scratch, copy_function=no_room, dirs_exist_ok=True)


def test_the_python_api_raises_bad_input(fill, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    fill(".")
    with pytest.raises(InputError, match="TMPDIR"):
        npubench.run("suite.toml")


def test_a_backend_that_fills_the_temporary_folder_has_not_failed():
    with Worker("onnxruntime", 60) as worker, pytest.raises(InputError, match="TMPDIR"):
        worker.call(no_room)


def test_native_code_that_says_nothing_of_a_full_disk_is_found_out(monkeypatch):
    monkeypatch.setattr(tempfile, "TemporaryFile", no_room)
    with pytest.raises(InputError, match="TMPDIR"), scratch_folder():
        pass


@pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/full")
def test_full_standard_output():
    with Path("/dev/full").open("w") as full:
        command = [sys.executable, "-m", "npubench", "models"]
        done = subprocess.run(command, stdout=full, stderr=subprocess.PIPE, text=True)
    assert done.returncode == 2
    assert done.stderr == "Error: Cannot write to standard output (No space left on device).\n"
