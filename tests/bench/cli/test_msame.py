import json
import re
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner

from npubench.bench.cli import main
from npubench.bench.output_folder import output_folder

from support.ascend import build_om, scaling

X = np.arange(6, dtype=np.float32).reshape(2, 3)


@pytest.fixture(autouse=True)
def _files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    build_om(scaling(shape=(2, 3)), tmp_path / "net")
    X.tofile("x.bin")


def msame(flags):
    return CliRunner().invoke(main, f"msame --model net.om --output out {flags}")


def test_one_file_gives_msames_folder_and_a_summary():
    result = msame("--input x.bin --outfmt TXT --loop 3")
    (file,) = Path("out").glob("*/*")
    assert re.fullmatch(r"out/\d{8}_\d{6}/net_output_0.txt", file.as_posix())
    assert file.read_text() == "0 2 4\n6 8 10\n"
    assert result.stdout.count("Inference time:") == 3
    assert "without first time" in result.stdout
    summary = json.loads(Path(f"{file.parent}_summary.json").read_text())
    assert summary["filesinfo"] == {"0": {"infiles": ["x.bin"], "outfiles": [str(file)]}}
    assert summary["throughput"] == pytest.approx(2000 / np.mean(summary["npu_compute_time_list"]))
    assert (summary["NPU_compute_time"]["count"], summary["H2D_latency"]["count"]) == (3, 1)


def test_folders_and_arrays():
    Path("in").mkdir()
    np.save("in/a.npy", np.asfortranarray(X))
    (-X).tofile("in/b.bin")
    assert msame("--input in --outfmt npy --output_dirname run").exit_code == 0
    np.testing.assert_array_equal([np.load(f"out/run/{x}_output_0.npy") for x in "ab"], [2 * X, -2 * X])


def test_zeros_are_fed_and_no_run_overwrites_another():
    msame("--input x.bin")
    msame("")
    assert [np.fromfile(file, "f4").sum() for file in sorted(Path("out").glob("*/*.bin"))] == [30, 0]


def test_a_named_folder_takes_one_run_at_a_time():
    with output_folder("out/run", ""):
        result = msame("--input x.bin --output_dirname run")
        assert (result.exit_code, list(Path("out/run").iterdir())) == (2, [])
    assert "Another command is writing to out/run" in result.stderr
    assert msame("--input x.bin --output_dirname run").exit_code == 0


def test_gears(tmp_path):
    build_om(scaling(shape=(1, 3)), tmp_path / "net", input_shape="x:-1,3", dynamic_batch_size="2,8")
    assert msame("--input x.bin --dymBatch 2 --output_dirname run").exit_code == 0
    assert Path("out/run/net_output_0.bin").read_bytes() == (2 * X).tobytes()
    assert "gears, which are: 2; 8" in msame("--dymBatch 3").stderr


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--input short.bin", "has 12 bytes, but x takes 24"),
        ("--input integers.npy", "holds int32"),
        ("--input turned.npy", "[3, 2]"),
        ("--input objects.npy", "Cannot read"),
        ("--input absent.bin", "Cannot read"),
        ("--input x.bin,x.bin", "1 inputs"),
        ("--model x.bin", "not a simulated .om"),
        ("--loop 101", "101"),
        ("--dump true", "not simulated"),
    ],
)
def test_bad_input(flags, cause):
    X[0].tofile("short.bin")
    for name, values in [("integers", X.astype("i4")), ("turned", X.T), ("objects", X.astype(object))]:
        np.save(name, values)
    result = msame(flags)
    assert (result.exit_code, cause in result.stderr, Path("out").exists()) == (2, True, False)
