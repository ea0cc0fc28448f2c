import json

import numpy as np
import pytest

from npubench.bench.harness.scorecard import TaskScores
from npubench.models.data.dataset import Sample
from npubench.quant.judge import FloatAnswer

from support.commands import bench
from support.onnx_files import write_onnx
from support.tasks import bound

RANDOM = np.random.default_rng(0)
ANSWERS = RANDOM.integers(1, 9, 100)
GUESSES = RANDOM.integers(0, 10, 100)


def scored(labels, answers=ANSWERS, trained=True):
    scores = TaskScores(bound("classification", trained, y=(np.size(answers[0]), 10)), labels)
    for index, answer in enumerate(answers):
        outputs = {"y": np.eye(10)[np.ravel(answer)]}
        scores.add(FloatAnswer(Sample({}, index=index), outputs), outputs)
    return scores


def told(*data):
    return " ".join(f"{finding.code}: {finding.message}" for finding in scored(*data).findings())


@pytest.mark.parametrize(
    ("labels", "trained", "vouched"),
    [
        (np.where(np.arange(100) < 80, ANSWERS, GUESSES), True, ["y"]),
        (GUESSES, False, []),
        (np.where(np.arange(100) < 30, ANSWERS, ANSWERS - 1), True, []),
        (None, True, []),
    ],
    ids=["fitting", "chance", "offset", "none"],
)
def test_only_labels_that_fit_the_float_model_vouch_for_it(labels, trained, vouched):
    assert scored(labels, trained=trained).vouched_outputs() == vouched


@pytest.mark.parametrize("offset", [1, -1])
@pytest.mark.parametrize("shape", [(100,), (25, 4)])
def test_labels_that_are_off_by_one_are_named_with_the_fix(offset, shape):
    labels = np.where(np.arange(100) < 70, ANSWERS - offset, GUESSES)
    assert told(labels.reshape(shape), ANSWERS.reshape(shape)).endswith(f"--label-offset {offset}.")


@pytest.mark.parametrize(
    "labels",
    [GUESSES, 9 - ANSWERS, np.array([0, 1, 2, 8, 7, 3, 4, 5, 6, 9])[ANSWERS]],
    ids=["shuffled", "reversed", "mostly-renumbered"],
)
def test_labels_for_other_data_or_classes_are_named(labels):
    assert told(labels).startswith("labels-do-not-fit")


@pytest.mark.parametrize("right", [30, 60, 100])
def test_a_model_that_is_only_weak_raises_no_doubt(right):
    assert told(np.where(np.arange(100) < right, ANSWERS, GUESSES)) == ""


def test_the_advice_gives_the_right_score(tmp_path):
    model = write_onnx(tmp_path / "m.onnx", "g (float[1,10] x) => (float[] y) { y = Relu(x) }")
    np.savez(tmp_path / "data.npz", x=np.eye(10, dtype=np.float32)[ANSWERS[:8]], labels=ANSWERS[:8] - 1)
    words = [
        "run",
        model,
        "--input",
        tmp_path / "data.npz",
        "--labels",
        tmp_path / "data.npz",
        "--threads",
        1,
    ]
    for offset, top1 in ((0, 0), (1, 1)):
        out = tmp_path / str(offset)
        bench(
            *words, "--label-offset", offset, "--backend", "onnxruntime", "--time-budget", 0.01, "--out", out
        )
        (row,) = json.loads((out / "result.json").read_text())["runs"]
        codes = [finding["code"] for finding in row["findings"]]
        assert (row["task_metrics"][0]["value"], "labels-offset" in codes) == (top1, not offset)
