"""Valid models that exporters seldom write load with the right values, or are refused by name."""

import pickle

import numpy as np
import pytest

from npubench.errors import InputError
from npubench.models.executor import Executor
from npubench.models.loading import load_model

from support.onnx_files import noise, write_onnx


@pytest.mark.parametrize(
    ("node", "fed", "shape"),
    [("ReduceMean(x, n)", 2, (2, 3, 1)), ("CenterCropPad<axes=[1]>(x, n)", 5, (2, 5, 4))],
)
def test_a_shape_that_an_input_decides_is_not_fixed_by_made_up_values(tmp_path, node, fed, shape):
    text = f"g (float[2,3,4] x, int64[1] n) => (int64[3] y) {{ r = {node} y = Shape(r) }}"
    graph = load_model(write_onnx(tmp_path / "m.onnx", text, 18)).graph
    assert tuple(Executor(graph).run({"x": noise(2, 3, 4), "n": np.array([fed])})["y"]) == shape


def test_a_range_may_be_given_a_computed_list_of_one_number(tmp_path):
    text = """g (float[3] x) => (float[3] y) {
        s = Shape(x) n = Abs(s) r = Range(zero, n, one) f = Cast<to=1>(r) y = Add(x, f)
    }"""
    graph = load_model(write_onnx(tmp_path / "m.onnx", text, zero=np.array(0), one=np.array(1))).graph
    assert Executor(graph).run({"x": np.ones(3, np.float32)})["y"].tolist() == [1, 2, 3]


@pytest.mark.parametrize(
    ("ports", "to", "words"),
    [
        ("(float8e5m2[2] x) => (float[2] y)", 1, "input 'x' .* holds float8_e5m2"),
        ("(float[2] x) => (int4[2] y)", 22, "output 'y' .* holds int4"),
        ("(float[2] x) => (string[2] y)", 8, "output 'y' .* holds text"),
    ],
)
def test_an_input_or_output_of_another_type_is_refused_by_name(tmp_path, ports, to, words):
    with pytest.raises(InputError, match=words):
        load_model(write_onnx(tmp_path / "m.onnx", f"g {ports} {{ y = Cast<to={to}>(x) }}", 21, 10))


def test_a_weight_may_pass_through_float8(tmp_path):
    text = "g (float[2] x) => (float[2] y) { e = Cast<to=17>(w) f = Cast<to=1>(e) y = Add(x, f) }"
    graph = load_model(write_onnx(tmp_path / "m.onnx", text, 21, 10, w=np.float32([1.01, 2]))).graph
    assert Executor(graph).run({"x": np.zeros(2, np.float32)})["y"].tolist() == [1, 2]


def test_a_graph_with_large_weights_runs_after_it_crosses_to_a_worker(tmp_path):
    weight, x = noise(256, 256), noise(1, 256)
    path = write_onnx(
        tmp_path / "m.onnx", "g (float[1,256] x) => (float[1,256] y) { y = MatMul(x, w) }", w=weight
    )
    graph = pickle.loads(pickle.dumps(load_model(path).graph))
    np.testing.assert_allclose(Executor(graph).run({"x": x})["y"], x @ weight, atol=1e-3)


def test_a_step_that_is_an_input_is_not_made_up_as_zero(tmp_path):
    text = """g (float[1,32,1] x, int64 a, int64 b, int64 c) => (float[?,?,?,?] y) {
        m = Min(a, b, c) y = STFT(x, m, w)
    }"""
    graph = load_model(write_onnx(tmp_path / "m.onnx", text, 17, w=np.ones(16, np.float32))).graph
    step = dict.fromkeys("abc", np.array(8))
    assert Executor(graph).run({"x": noise(1, 32, 1)} | step)["y"].shape == (1, 3, 9, 2)
