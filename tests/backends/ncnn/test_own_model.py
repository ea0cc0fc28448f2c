import numpy as np
import pytest

from npubench.errors import BackendError, InputError, UnsupportedError

from support.ncnn import assert_computes, codes, compile_graph, cpu, graph_of, normal

WEIGHT = normal(2, 4, 1, 1)
GRAPH = graph_of(lambda b, x: b.add("Relu", b.add("Conv", x, WEIGHT), output="y"))
PARAM = "7767517\n2 2\nInput in 0 1 {0}\nConvolution conv 1 1 {0} {1} 0=2 1=1 6=8 9=1\n"
PLAIN = PARAM.format("x", "y")
# A zero tag says that float32 values follow.
BIN = bytes(4) + WEIGHT.tobytes()


def adopt(folder, text, weights=BIN, graph=GRAPH):
    param = folder / "模型 dir-1" / "my-net.v1.param"
    param.parent.mkdir()
    param.write_bytes(text.encode())
    param.with_suffix(".bin").write_bytes(weights)
    return compile_graph(cpu(param=param), graph, folder)


@pytest.mark.parametrize(
    "text",
    [
        PLAIN,
        PARAM.format("in0", "out0"),
        PARAM.format("data", "prob"),
        "\ufeff" + PLAIN.replace("\n", "\r\n"),
    ],
    ids=["onnx-names", "pnnx-names", "other-names", "saved-by-notepad"],
)
def test_a_users_conversion_runs_under_the_models_names(text, tmp_path):
    artifact = adopt(tmp_path, text)
    assert artifact.facts["precision"]["fp16_weights"] is None
    assert_computes(cpu(), artifact, GRAPH)


def test_a_conversion_that_keeps_the_first_axis_is_recognised(tmp_path):
    graph = graph_of(lambda b, x: b.add("Softmax", x, axis=0, output="y"), (3, 5))
    artifact = adopt(tmp_path, "7767517\n2 2\nInput in 0 1 x\nSoftmax s 1 1 x y 0=0 1=1\n", b"", graph)
    assert_computes(cpu(), artifact, graph)


def test_fp16_weights_that_lose_everything_are_measured_with_a_finding(tmp_path):
    def body(b, x):
        return b.add("Mul", b.add("Conv", x, WEIGHT / 1e6, name="faint"), np.float32(1e6))

    graph = graph_of(body)
    param = compile_graph(cpu(fp16_weights=True), graph, tmp_path).folder / "model.ncnn.param"
    (finding,) = compile_graph(cpu(param=param), graph, tmp_path).findings
    assert (finding.code, finding.layers) == ("fp16-weights-flushed", ("faint",))


def test_pnnxs_own_forms_of_a_state_and_of_a_mask_are_recognised(tmp_path):
    def body(b, x):
        masked = b.add("Mul", x, b.cast(b.input("mask", (3, 1, 6), np.int64), np.float32))
        state = b.input("h", (2, 1, 5))
        weights = normal(2, 5, 6), normal(2, 5, 5), normal(2, 10)
        return b.add("RNN", masked, *weights, "", state, hidden_size=5, direction="bidirectional")

    graph = graph_of(body, (3, 1, 6))
    param = compile_graph(cpu(), graph, tmp_path).folder / "model.ncnn.param"
    feeds = {"x": normal(3, 1, 6), "mask": np.full((3, 1, 6), 2), "h": normal(2, 1, 5)}
    assert_computes(cpu(), compile_graph(cpu(param=param), graph, tmp_path), graph, feeds)


def test_an_int8_conversion_is_measured_with_a_note(tmp_path):
    scales = np.array([2, 2, 127], np.float32)
    weights = (
        (0x000D4B38).to_bytes(4, "little") + np.rint(WEIGHT * 2).astype(np.int8).tobytes() + scales.tobytes()
    )
    assert codes(adopt(tmp_path, PLAIN.replace("9=1", "8=2 9=1"), weights)) == ["int8-conversion"]


@pytest.mark.parametrize(
    ("text", "weights", "error", "message"),
    [
        (PLAIN.replace("Convolution", "pnnx.Expression"), BIN, UnsupportedError, r"conv \(pnnx.Expression\)"),
        (PLAIN.replace(" 9=1", ""), BIN, BackendError, "'y' differs"),
        (PLAIN.replace("9=1", "9=1 3=2"), BIN, BackendError, r"shape \(2, 3, 4\) in place of \(1, 2, 6, 8\)"),
        (PLAIN, BIN[:20], BackendError, "could not load the weights"),
        (PLAIN.replace("2 2", "3 3") + "Input more 0 1 extra\n", BIN, InputError, r"inputs \['x', 'extra'\]"),
        (PLAIN.replace("2 2", "3 3"), BIN, InputError, "announces 3 layers and has 2"),
        (PLAIN.replace("Convolution", "Slice").replace("0=2 1=1", "1=0"), b"", BackendError, "ncnn crashes"),
        ("hello", BIN, InputError, "not an ncnn .param"),
    ],
    ids=[
        "missing-layer",
        "other-values",
        "other-shape",
        "short-bin",
        "other-inputs",
        "cut-off",
        "crash",
        "no-param",
    ],
)
def test_a_wrong_conversion_is_refused(text, weights, error, message, tmp_path):
    with pytest.raises(error, match=message):
        adopt(tmp_path, text, weights)
