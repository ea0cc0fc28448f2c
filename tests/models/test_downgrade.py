import numpy as np
import onnx
import pytest

from npubench.errors import UnsupportedError
from npubench.models.downgrade import downgrade
from npubench.models.executor import Executor
from npubench.models.serde import to_proto

from support.graphs import model_of
from support.ncnn import graph_of, normal, several


def ints(*values):
    return np.array(values, np.int64)


CASES = {
    "gelu": (13, lambda b, x: b.add("Gelu", b.add("Gelu", x), approximate="tanh")),
    "layer-norm": (13, lambda b, x: b.add("LayerNormalization", x, normal(8), normal(8))),
    "group-norm": (18, lambda b, x: b.add("GroupNormalization", x, normal(4), normal(4), num_groups=2)),
    "rms-norm": (13, lambda b, x: b.add("RMSNormalization", x, normal(8))),
    "attention": (18, lambda b, x: b.add("Attention", x, x, x, is_causal=1)),
    "activations": (13, lambda b, x: b.add("Mish", b.add("HardSwish", x))),
    "reduce": (13, lambda b, x: b.add("Sub", b.reduce("ReduceMean", x, [-1, 1]), b.add("ReduceMax", x))),
    "split": (13, lambda b, x: several(b, 3, "Split", x, axis=3, num_outputs=3)),
    "reshape": (13, lambda b, x: b.add("Reshape", x, ints(-1, 8), allowzero=1)),
    "resize": (
        13,
        lambda b, x: b.add("Resize", x, "", "", ints(9, 5), axes=[3, 2], mode="linear", antialias=0),
    ),
    "pad": (13, lambda b, x: b.add("Pad", x, ints(1, 0, 2, 3), "", ints(-1, 1))),
    "pool": (13, lambda b, x: b.add("AveragePool", x, kernel_shape=[2, 2], dilations=[1, 1])),
    "grid-sample": (18, lambda b, x: b.add("GridSample", x, normal(1, 3, 3, 2), mode="cubic")),
    "dft": (18, lambda b, x: b.add("DFT", b.reshape(x, (1, 4, 24, 2)))),
    "cast": (13, lambda b, x: b.add("Cast", x, to=onnx.TensorProto.INT32, saturate=1)),
}


@pytest.mark.parametrize(("opset", "body"), CASES.values(), ids=CASES)
def test_an_older_graph_is_valid_and_gives_the_same(opset, body, tmp_path):
    graph, feeds = model_of(graph_of(body, opset=23), tmp_path).graph, {"x": normal(1, 4, 6, 8)}
    older, origins = downgrade(graph, opset)
    assert older.opset == opset
    onnx.checker.check_model(to_proto(older), full_check=True)
    assert {origins.get(node.name, node.name) for node in older.nodes} == {node.name for node in graph.nodes}
    actual = Executor(older, 1).run(feeds)
    for name, expected in Executor(graph, 1).run(feeds).items():
        np.testing.assert_allclose(actual[name], expected, atol=1e-5, rtol=1e-5, strict=True)


def test_a_layer_norm_is_centred_before_it_is_squared(tmp_path):
    """ONNX's own definition takes the difference of two large squares."""
    graph = graph_of(lambda b, x: b.add("LayerNormalization", x, normal(6, 8), axis=2, output="y"), opset=17)
    older, _ = downgrade(model_of(graph, tmp_path).graph, 13)
    x = normal(1, 4, 6, 8)
    expected = Executor(graph, 1).run({"x": x})["y"]
    np.testing.assert_allclose(
        Executor(older, 1, optimise=False).run({"x": x + 3000})["y"], expected, atol=1e-2
    )


@pytest.mark.parametrize(
    "body",
    [
        lambda b, x: b.add("GridSample", x, normal(1, 3, 3, 2), name="new"),
        lambda b, x: b.add("Pad", x, ints(1, 1), "", ints(3), mode="wrap", name="new"),
        lambda b, x: b.add("Resize", x, "", "", ints(1, 4, 2, 2), mode="linear", antialias=1, name="new"),
        lambda b, x: b.add("AveragePool", x, kernel_shape=[2, 2], dilations=[2, 1], name="new"),
    ],
    ids=["operator", "mode", "attribute", "dilation"],
)
def test_what_the_older_opset_cannot_say_is_named(body, tmp_path):
    with pytest.raises(UnsupportedError, match=r"Node 'new' .* no form at opset 13"):
        downgrade(model_of(graph_of(body, opset=20), tmp_path).graph, 13)
