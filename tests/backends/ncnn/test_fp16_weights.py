import shutil
import subprocess

import numpy as np
import pytest

from npubench.backends.ncnn.binding import PARAM, SOURCE, WEIGHTS, Binding
from npubench.backends.ncnn.matching import match_blobs
from npubench.backends.ncnn.pnnx import find_pnnx

from support.ncnn import codes, compile_graph, conv, cpu, graph_of, normal, run_once

# Ties, both ends of the range, and subnormal numbers.
EDGES = [
    1 + 2**-11,
    -1 - 3 * 2**-11,
    1 + 2**-11 - 2**-23,
    65519,
    65520,
    -7e4,
    6.1034e-5,
    2**-14,
    1e-6,
    -1e-9,
    0,
]


def test_the_files_are_those_that_pnnx_writes_by_default(tmp_path):
    def body(b, x):
        odd = normal(3, 1, 3, 3) * 10.0 ** np.linspace(-6, 5, 27, dtype=np.float32).reshape(3, 1, 3, 3)
        odd.flat[: len(EDGES)] = EDGES
        # A bias of one zero looks like a tag.
        single = b.add("Conv", conv(b, x), normal(1, 4, 1, 1), np.zeros(1, np.float32))
        steps = b.add("Add", b.reshape(x, (24, 1, 8)), normal(8))
        hidden = b.add("LSTM", steps, normal(1, 12, 8), normal(1, 12, 3), normal(1, 24), hidden_size=3)
        tokens = b.add("Gather", normal(9, 5), b.input("ids", (1, 2), np.int64))
        return [b.add("Conv", single, odd), hidden, b.add("MatMul", tokens, normal(5, 3))]

    ours = compile_graph(cpu(fp16_weights=True), graph_of(body), tmp_path).folder
    shutil.copy(ours / SOURCE, tmp_path / SOURCE)
    subprocess.run([find_pnnx(), SOURCE], cwd=tmp_path, capture_output=True, check=True)
    for name in (PARAM, WEIGHTS):
        assert (ours / name).read_bytes() == (tmp_path / name).read_bytes()


@pytest.mark.parametrize(
    ("weight", "code", "result"), [(1e5, "fp16-weights-overflow", np.inf), (1e-5, "fp16-weights-flushed", 0)]
)
def test_a_weight_outside_fp16_runs_as_deployed_and_is_named(weight, code, result, tmp_path):
    kernel = np.full((1, 1, 1, 1), weight, np.float32)
    graph = graph_of(lambda b, x: b.add("Conv", x, kernel, name="culprit", output="y"), (1, 1, 2, 2))
    artifact = compile_graph(cpu(fp16_weights=True), graph, tmp_path)
    assert [(each.code, each.layers) for each in artifact.findings] == [(code, ("culprit",))]
    assert (run_once(cpu(), artifact, {"x": np.ones((1, 1, 2, 2))})["y"] == result).all()
    assert list(match_blobs(artifact.folder, Binding.load(artifact.folder), 1)) == ["y"]


def test_a_vanishing_bias_is_no_finding(tmp_path):
    graph = graph_of(lambda b, x: b.add("Add", b.add("MatMul", x, normal(8, 4)), normal(4) / 1e7), (1, 3, 8))
    assert codes(compile_graph(cpu(fp16_weights=True), graph, tmp_path)) == []
