import numpy as np
import pytest
from onnx import TensorProto, helper

from npubench.backends.ncnn import conversion, pnnx, rewrites
from npubench.backends.ncnn.binding import PARAM
from npubench.errors import UnsupportedError

from support.ncnn import assert_computes, codes, compile_graph, conv, cpu, graph_of, normal, several


def ints(*values):
    return np.array(values, np.int64)


def tiled_attributes(b, x):
    """StarGAN's input, as PyTorch exports it."""
    planes = b.add("Expand", b.reshape(b.input("attributes", (1, 2)), (1, 2, 1, 1)), ints(1, 1, 1, 1))
    return b.add(
        "Conv", b.add("Concat", x, b.add("Tile", planes, ints(1, 1, 6, 8)), axis=1), normal(3, 6, 1, 1)
    )


def shuffled(b, x, order, shape):
    return b.reshape(b.add("Transpose", b.reshape(x, (1, 4, 3, 2, 4, 2)), perm=order), shape)


def unbound(b, x):
    """A ViT's query, key and value, as PyTorch's default exporter writes them."""
    stacked = b.add("MatMul", b.reshape(conv(b, x), (1, 24, 8)), normal(8, 12))
    stacked = b.add("Transpose", b.reshape(stacked, (1, 24, 3, 2, 2)), perm=[2, 0, 3, 1, 4])
    return [
        b.add("Squeeze", b.add("Slice", stacked, ints(n), ints(n + 1), ints(0)), ints(0)) for n in range(3)
    ]


REWRITTEN = {
    "stargan": tiled_attributes,
    "tile": lambda b, x: b.add("Tile", conv(b, x), ints(1, 2, 1, 3)),
    "same-lower": lambda b, x: b.add("Conv", x, normal(4, 4, 3, 3), strides=[2, 2], auto_pad="SAME_LOWER"),
    "same-pool": lambda b, x: b.add("MaxPool", x, kernel_shape=[3, 3], strides=[2, 2], auto_pad="SAME_UPPER"),
    "uneven-deconv": lambda b, x: b.add(
        "ConvTranspose", x, normal(4, 4, 3, 3), strides=[2, 2], pads=[0, 1, 1, 0]
    ),
    "default-resize": lambda b, x: b.add("Resize", conv(b, x), "", np.array([1, 1, 2, 3], np.float32)),
    "strided-slice": lambda b, x: b.add("Slice", conv(b, x), ints(1), ints(8), ints(3), ints(2)),
    "depth-to-space": lambda b, x: b.add("DepthToSpace", b.add("Conv", x, normal(8, 4, 1, 1)), blocksize=2),
    "space-to-depth": lambda b, x: b.add("SpaceToDepth", conv(b, x), blocksize=2),
    "channel-swap": lambda b, x: b.add("Gather", conv(b, x), ints(-1, 1, 0), axis=1),
    "one-axis-sum": lambda b, x: b.reduce("ReduceSum", conv(b, x), [2]),
    "default-transpose": lambda b, x: b.add("Transpose", x),
    "pass-through": lambda b, x: b.add("Identity", x),
    "input-as-output": lambda b, x: [x, b.add("Tanh", x)],
    "unread-input-as-output": lambda b, x: [conv(b, x), b.input("other", (1, 5))],
    "output-twice": lambda b, x: [y := conv(b, x), b.add("Identity", y)],
    "gemm-untransposed": lambda b, x: [y := conv(b, x), b.add("Gemm", b.add("Flatten", y), normal(192, 10))],
    "gemm-scaled": lambda b, x: b.add(
        "Gemm", b.add("Flatten", conv(b, x)), normal(10, 192), normal(1, 10), transB=1, alpha=0.5, beta=2.0
    ),
    "same-average": lambda b, x: b.add(
        "AveragePool", x, kernel_shape=[3, 3], strides=[2, 2], auto_pad="SAME_UPPER"
    ),
    "uneven-average": lambda b, x: b.add(
        "AveragePool", x, kernel_shape=[2, 3], pads=[1, 2, 0, 0], count_include_pad=1
    ),
    "same-deconv": lambda b, x: b.add(
        "ConvTranspose", x, normal(4, 4, 3, 3), strides=[2, 2], auto_pad="SAME_UPPER"
    ),
    "sized-deconv": lambda b, x: b.add(
        "ConvTranspose", x, normal(4, 4, 3, 3), strides=[2, 2], output_shape=[12, 16]
    ),
    "default-pad": lambda b, x: b.add("Pad", conv(b, x), ints(0, 1, 0, 0, 0, 2, 0, 0)),
    "reversed-channels": lambda b, x: b.add("Slice", conv(b, x), ints(-1), ints(-99), ints(1), ints(-1)),
    "first-of-batch": lambda b, x: b.add("Gather", conv(b, x), np.int64(0)),
    "patches": lambda b, x: shuffled(b, conv(b, x), [0, 2, 4, 3, 5, 1], (1, 12, 16)),
    "max-of-three": lambda b, x: b.add("Max", x, conv(b, x), b.add("Abs", x)),
    "mean-and-softsign": lambda b, x: b.add("Softsign", b.add("Mean", x, conv(b, x))),
    "equal-split": lambda b, x: [b.add("Abs", y) for y in several(b, 2, "Split", conv(b, x), axis=1)],
    "attention-guard": lambda b, x: b.add(
        "Where", b.add("IsNaN", y := b.add("Softmax", x)), np.float32(0), y
    ),
    "unbind": unbound,
    "as-strided": lambda b, x: b.add("Gather", b.reshape(x, [-1]), np.arange(192).reshape(1, 8, 24)),
    "max-of-two-axes": lambda b, x: b.reduce("ReduceMax", conv(b, x), [2, 3], keepdims=False),
    "tiled-batch": lambda b, x: b.add("Tile", conv(b, x), ints(2, 1, 1, 1)),
    "unit-length": lambda b, x: b.add("LpNormalization", b.add("Relu", x), axis=1),
}


@pytest.mark.parametrize("body", REWRITTEN.values(), ids=REWRITTEN)
def test_what_pnnx_breaks_is_rewritten(body, tmp_path):
    graph = graph_of(body)
    artifact = compile_graph(cpu(), graph, tmp_path)
    assert codes(artifact) == ["rewritten-for-pnnx"]
    assert_computes(cpu(), artifact, graph)


ALONG_THE_BATCH = {
    "last-item": lambda b, x: b.add("Gather", x, np.int64(-1), axis=0),
    "softmax": lambda b, x: b.add("Softmax", x, axis=0),
    "joined": lambda b, x: conv(b, b.add("Concat", x, b.add("Abs", x), axis=0)),
    "mean": lambda b, x: b.reduce("ReduceMean", x, [0]),
}


@pytest.mark.parametrize("body", ALONG_THE_BATCH.values(), ids=ALONG_THE_BATCH)
def test_work_along_the_batch_axis_is_rewritten(body, tmp_path):
    graph = graph_of(lambda b, x: body(b, conv(b, x)), (3, 4, 6, 8))
    assert_computes(cpu(), compile_graph(cpu(), graph, tmp_path), graph)


SECOND_TRY = {
    "negative-base": lambda b, x: [b.add("Pow", conv(b, x), np.float32(power)) for power in (3, -1)],
    "large-softplus": lambda b, x: b.add("Softplus", b.add("Mul", x, np.float32(1000))),
    "uneven-split": lambda b, x: several(b, 3, "Split", conv(b, x), axis=3, num_outputs=3),
    "max-over-an-axis": lambda b, x: b.reduce("ReduceMax", conv(b, x), [1]),
}


@pytest.mark.parametrize("body", SECOND_TRY.values(), ids=SECOND_TRY)
def test_a_conversion_that_fails_is_tried_with_further_rewrites(body, tmp_path):
    graph = graph_of(body, opset=20)
    artifact = compile_graph(cpu(), graph, tmp_path)
    assert codes(artifact) == ["rewritten-for-pnnx"]
    assert_computes(cpu(), artifact, graph)


def test_a_pixel_unshuffle_keeps_its_own_layer(tmp_path):
    graph = graph_of(lambda b, x: shuffled(b, conv(b, x), [0, 1, 3, 5, 2, 4], (1, 16, 3, 4)))
    assert "Reorg" in (compile_graph(cpu(), graph, tmp_path).folder / PARAM).read_text()


LAYOUTS = {
    "trailing-permute": (
        lambda b, x: b.reshape(b.add("Transpose", conv(b, x), perm=[0, 2, 3, 1]), (1, -1, 2)),
        (1, 4, 6, 8),
    ),
    "moved-batch": (
        lambda b, x: b.add("MatMul", b.add("Transpose", x, perm=[1, 0, 2]), normal(8, 4)),
        (1, 3, 8),
    ),
    "batch-of-three": (conv, (3, 4, 5, 5)),
    "rank-1": (lambda b, x: b.add("Abs", x), (5,)),
    "rank-2": (lambda b, x: b.add("Gemm", x, normal(5, 3), normal(3)), (2, 5)),
    "rank-5": (lambda b, x: b.add("Abs", x), (2, 3, 2, 3, 5)),
    "idle-input": (lambda b, x: b.add("Relu", b.input("y", (1, 3))), (1, 2)),
}


@pytest.mark.parametrize(("body", "shape"), LAYOUTS.values(), ids=LAYOUTS)
def test_layouts_are_the_models_own(body, shape, tmp_path):
    graph = graph_of(body, shape)
    assert_computes(cpu(), compile_graph(cpu(), graph, tmp_path), graph)


def test_integer_inputs_index_a_short_table_or_are_cast(tmp_path):
    def body(b, x):
        tokens = b.add("Gather", normal(3, 4), b.input("ids", (1, 5), np.int64), axis=0)
        mask = b.cast(b.add("Unsqueeze", b.input("mask", (1, 5), np.int64), ints(2)), np.float32)
        return b.add("Add", b.add("Mul", tokens, mask), x)

    graph = graph_of(body, (1, 5, 4))
    feeds = {"x": normal(1, 5, 4), "ids": ints([2, 0, 1, 1, 2]), "mask": ints([1, 1, 3, 0, 1])}
    assert_computes(cpu(), compile_graph(cpu(), graph, tmp_path), graph, feeds)


REFUSED = {
    "missing-layer": (
        lambda b, x: conv(b, b.add("ThresholdedRelu", conv(b, x), name="odd one")),
        r"layer ThresholdedRelu, which ncnn lacks, at node 'odd one'",
    ),
    "other-values": (
        lambda b, x: conv(
            b,
            b.add(
                "Resize",
                conv(b, x),
                "",
                np.array([1, 1, 2, 2], np.float32),
                mode="linear",
                coordinate_transformation_mode="asymmetric",
                name="up",
            ),
        ),
        r"something else than the model from node 'up' \(Resize\) on\. In float32, .* differs",
    ),
    "integer-output": (lambda b, x: b.add("ArgMax", x, name="best"), r"'best' \(ArgMax\) .* int64"),
    "rank-6": (lambda b, x: b.reshape(x, (1, 2, 2, 2, 3, 8)), "at most 5 axes"),
}


@pytest.mark.parametrize(("body", "message"), REFUSED.values(), ids=REFUSED)
def test_refusals_name_the_cause(body, message, tmp_path):
    with pytest.raises(UnsupportedError, match=message):
        compile_graph(cpu(), graph_of(body), tmp_path)


def test_a_branch_that_a_setting_decides_asks_for_a_pin(tmp_path):
    def branch(op):
        result = helper.make_tensor_value_info(op, TensorProto.FLOAT, (1, 4, 6, 8))
        return helper.make_graph([helper.make_node(op, ["x"], [op])], op, [], [result])

    def body(b, x):
        is_wide = b.add("Equal", b.input("rate", (), np.int64), np.int64(16000))
        return b.add("If", is_wide, then_branch=branch("Abs"), else_branch=branch("Neg"))

    with pytest.raises(UnsupportedError, match=r"no control flow\. Choose its branch with --pin rate=VALUE"):
        compile_graph(cpu(), graph_of(body), tmp_path)


def test_a_crash_of_pnnx_names_the_node(tmp_path, monkeypatch):
    program = tmp_path / "pnnx"
    program.write_text(f'#!/bin/sh\ngrep -q Tanh "$1" && kill -SEGV $$\nexec "{pnnx.find_pnnx()}" "$@"\n')
    program.chmod(0o755)
    monkeypatch.setattr(pnnx, "find_pnnx", lambda: program)
    graph = graph_of(lambda b, x: conv(b, b.add("Tanh", conv(b, x), name="culprit")))
    with pytest.raises(UnsupportedError, match=r"pnnx crashes \(SIGSEGV\) at node 'culprit' \(Tanh\)"):
        compile_graph(cpu(), graph, tmp_path)


@pytest.mark.parametrize(
    ("rule", "body", "message"),
    [
        (
            "Split",
            lambda b, x: conv(b, b.add("Add", *several(b, 2, "Split", conv(b, x), axis=2, name="culprit"))),
            r"node 'culprit' \(Split\) does not run: ncnn crashes \(SIGSEGV\)",
        ),
        (
            "RNN",
            lambda b, x: b.add(
                "RNN",
                b.reshape(x, (24, 1, 8)),
                normal(1, 2, 8),
                normal(1, 2, 2),
                hidden_size=2,
                name="culprit",
            ),
            r"node 'culprit' \(RNN\) does not run",
        ),
    ],
    ids=["crash", "no-load"],
)
def test_a_model_that_ncnn_cannot_run_names_the_node(rule, body, message, tmp_path, monkeypatch):
    monkeypatch.delitem(rewrites._RULES, rule)
    with pytest.raises(UnsupportedError, match=message):
        compile_graph(cpu(), graph_of(body), tmp_path)


def test_a_fault_that_only_real_data_shows_is_caught(tmp_path, monkeypatch):
    def lose_the_abs(folder):
        outcome = pnnx.run_pnnx(folder)
        (folder / PARAM).write_text((folder / PARAM).read_text().replace("UnaryOp", "Noop"))
        return outcome

    monkeypatch.setattr(conversion, "run_pnnx", lose_the_abs)
    with pytest.raises(UnsupportedError, match="something else"):
        compile_graph(cpu(), graph_of(lambda b, x: b.add("Abs", x), (1, 9)), tmp_path, [{"x": normal(1, 9)}])


def test_a_warning_of_pnnx_is_a_finding(tmp_path):
    artifact = compile_graph(cpu(), graph_of(lambda b, x: b.add("ReduceMean", conv(b, x))), tmp_path)
    assert codes(artifact) == ["converter-warning"]
    assert "along batch axis" in artifact.findings[0].message
