"""A recurrent model's state starts again with each clip of a folder."""

import numpy as np
import pytest

import npubench
from npubench.bench.analyze.analyze import analyze
from npubench.bench.workload import prepare, resolve_workload
from npubench.quant.judge import float_answers

from support.data_files import grey_images, stacked
from support.onnx_files import write_onnx

SUM = """g (float[1,1,2,2] x, float[1,1,2,2] h) => (float[1,1,2,2] y, float[1,1,2,2] next) {
    next = Add(x, h)
    y = Relu(next)
}"""


def described(tmp_path, files):
    """Each file holds flat frames at the given levels."""
    for name, levels in files.items():
        path = tmp_path / "data" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if path.suffix == ".png":
            grey_images(path.parent, {path.name: levels[0]})
        else:
            np.save(path, np.float32(levels).repeat(4).reshape(-1, 1, 2, 2))
    keywords = {"input": tmp_path / "data", "state": {"h": "next"}, "scale": 255}
    return write_onnx(tmp_path / "sum.onnx", SUM), keywords


@pytest.mark.parametrize(
    ("files", "sums", "calibration_states"),
    [
        ({"a.npy": [1, 2, 4], "b.npy": [8, 16]}, [1, 3, 7, 8, 24], [1, 3, 8]),
        ({"a.npy": [1], "b.npy": [8, 16]}, [1, 8, 24], [1, 8]),
        ({"a/1.png": [1], "a/2.png": [2], "b/1.png": [4], "b/2.png": [8]}, [1, 3, 4, 12], [1, 4]),
        ({"a/1.npy": [1], "a/2.npy": [2], "b/1.npy": [4]}, [1, 3, 4], [1, 4]),
        ({"1.npy": [1], "2.npy": [2], "3.npy": [4]}, [1, 3, 7], [1, 3]),
        ({"1/x.npy": [1], "2/x.npy": [2], "3/x.npy": [4]}, [1, 3, 7], [1, 3]),
    ],
)
def test_tuning_and_calibration_start_each_clip_afresh(tmp_path, files, sums, calibration_states):
    model, keywords = described(tmp_path, files)
    workload = prepare(resolve_workload(model, **keywords))
    assert stacked(workload.calibration, "h")[:, 0, 0, 0, 0].tolist() == calibration_states
    assert len(workload.calibration) == len(calibration_states)
    totals = float_answers(
        lambda feeds: {"next": feeds["x"] + feeds["h"]}, workload.evaluation, workload.state
    )
    assert [answer.outputs["next"].max() for answer in totals] == sums


def test_the_reference_and_each_backend_start_each_clip_afresh(tmp_path):
    model, keywords = described(tmp_path, {"a.npy": [1, 2], "b.npy": [8, 16]})
    usual = {"time_budget": 0.001, "threads": 1, "out": tmp_path / "out", "save_outputs": True}
    result = npubench.run(model, backend="onnxruntime,ascend", **keywords, **usual)
    saved = [np.load(result.folder / run.files["outputs"])["y"].reshape(4, -1)[:, 0] for run in result.runs]
    assert np.array(saved).tolist() == [[1, 3, 8, 24]] * 2


def test_the_same_frames_in_other_clips_are_other_data(tmp_path):
    digests = set()
    for last in "ab":
        model, keywords = described(tmp_path / last, {"a/1.png": [1], "a/2.png": [2], f"{last}/3.png": [4]})
        digests.add(prepare(resolve_workload(model, **keywords)).evaluation.digest())
    assert len(digests) == 2


def test_analysis_starts_each_clip_afresh(tmp_path):
    # Carried over, the first clip's state would swallow the second's frames in float16.
    model, keywords = described(tmp_path, {"a.npy": [2048, 2048], "b.npy": [1, 1]})
    analysis = analyze(model, backend="ascend", threads=1, effects=False, sweep=False, **keywords)
    assert [output.mse for output in analysis.outputs] == [0, 0]
