import json
from pathlib import Path

import ncnn
import numpy as np
import onnx
import pytest
from comparing import simulate
from seeded_graphs import Chain

from npubench.backends.ncnn import arm_backend
from npubench.backends.ncnn.arm_backend import NcnnArmBackend
from npubench.backends.ncnn.binding import PARAM, Binding, read_layers
from npubench.backends.ncnn.matching import match_blobs
from npubench.backends.ncnn.options import FLOAT32, NcnnArmOptions, NcnnOptions
from npubench.backends.ncnn.session import NcnnSession
from npubench.backends.registry import parse_options
from npubench.errors import InputError, UnsupportedError
from npubench.models.executor import Executor
from npubench.models.serde import to_proto
from npubench.quant.metrics.outputs import distance

from support.commands import bench
from support.ncnn import codes, compile_graph, conv, cpu, graph_of, normal, run_once

pytestmark = pytest.mark.skipif(arm_backend.IS_NATIVE, reason="an Arm host runs the real build")


def arm(**options):
    return NcnnArmBackend(NcnnArmOptions(**options), threads=1)


def rms_norm(b, x):
    size = b.add("Sqrt", b.add("ReduceMean", b.add("Mul", x, x), axes=[1]))
    return b.add("Div", x, size)


def halving(b, x):
    """14 columns come out, which leaves two over from fours."""
    halved = b.add("Conv", x, normal(8, 1, 3, 3), group=8, strides=[2, 2], pads=[1] * 4)
    return b.add("Conv", halved, normal(8, 8, 1, 1))


WIDE = graph_of(lambda b, x: b.add("Conv", x, normal(16, 16, 3, 3) / 12, pads=[1] * 4), (1, 16, 12, 12))
RMS = graph_of(rms_norm, (1, 8, 4, 4))
HALVING = graph_of(halving, (1, 8, 28, 28))
LARGE = {"x": 300 + np.abs(normal(1, 8, 4, 4))}


def sqnr_db(graph, folder, feeds=None, **options):
    feeds, backend = feeds or {"x": normal(*graph.specs["x"].shape)}, arm(**options)
    (ours,) = run_once(backend, compile_graph(backend, graph, folder), feeds).values()
    (exact,) = Executor(graph, 1).run(feeds).values()
    return distance(exact, ours).sqnr_db


def test_the_defaults_are_ncnn_s_own():
    own = ncnn.Option()
    assert {
        flag: getattr(own, f"use_{flag}") for flag in NcnnOptions().net_flags()
    } == NcnnOptions().net_flags()
    assert NcnnArmBackend.default_threads(1024) == own.num_threads


@pytest.mark.parametrize(
    ("options", "lowest", "highest"),
    [
        ({}, 30, 42),
        ({"winograd": False}, 52, 60),
        ({"masks": "conv*=64"}, 52, 60),
        ({"fp16_arithmetic": False}, 65, 75),
        ({"masks": "conv*=1"}, 65, 75),
        ({"fp16_storage": False, "bf16_storage": True}, 47, 57),
        ({"board": "RaspberryPi4"}, 70, 80),
        (FLOAT32, 110, 200),
    ],
)
def test_each_setting_has_its_own_accuracy(options, lowest, highest, tmp_path):
    assert lowest < sqnr_db(WIDE, tmp_path, **options) < highest


def test_each_item_of_a_batch_is_computed_as_it_would_be_alone(tmp_path):
    def body(b, x):
        return b.add("MaxPool", b.add("Conv", x, normal(16, 16, 3, 3)), kernel_shape=[2, 2])

    x, backend = normal(3, 16, 7, 7), arm()
    batch, single = (compile_graph(backend, graph_of(body, (n, 16, 7, 7)), tmp_path) for n in (3, 1))
    (together,) = run_once(backend, batch, {"x": x}).values()
    alone = [value for item in x for value in run_once(backend, single, {"x": item[None]}).values()]
    np.testing.assert_array_equal(together, np.concatenate(alone))


def test_an_overflow_gives_infinity_and_names_its_node(tmp_path):
    backend = arm()
    artifact = compile_graph(backend, RMS, tmp_path)
    square = RMS.nodes[0]
    seen = backend.inspect(artifact, square.outputs).run(LARGE)
    assert seen.overflows == {square.name: 128}
    assert np.isposinf(seen.tensors[square.outputs[0]]).all()
    assert not seen.tensors[RMS.outputs[0]].any()
    assert not backend.inspect(artifact).run({"x": LARGE["x"] / 10}).overflows


def test_an_overflow_is_seen_behind_the_activation_that_hides_it(tmp_path):
    graph = graph_of(
        lambda b, x: b.add("Relu", b.add("Conv", x, np.full((8, 8, 1, 1), -99, "f4"))), (1, 8, 4, 4)
    )
    assert arm().inspect(compile_graph(arm(), graph, tmp_path)).run(LARGE).overflows == {
        graph.nodes[0].name: 128
    }


@pytest.mark.parametrize("reader", ["Sigmoid", "Neg"])
def test_a_mask_s_minus_infinity_is_an_overflow_only_if_it_gets_out(reader, tmp_path):
    graph = graph_of(lambda b, x: b.add(reader, b.add("Mul", x, np.float32(-1e4))), (1, 8, 4, 4))
    seen = arm().inspect(compile_graph(arm(), graph, tmp_path)).run(LARGE)
    assert seen.overflows == ({graph.nodes[0].name: 128} if reader == "Neg" else {})


def test_infinity_that_float32_gives_too_is_no_overflow(tmp_path):
    graph = graph_of(lambda b, x: b.add("Div", b.add("Exp", x), x), (1, 8, 4, 4))
    seen = arm().inspect(compile_graph(arm(), graph, tmp_path)).run({"x": np.zeros((1, 8, 4, 4), "f4")})
    assert np.isinf(seen.tensors[graph.outputs[0]]).all()
    assert not seen.overflows


def test_the_faulty_depthwise_kernel_spoils_one_column_and_its_mask_avoids_it(tmp_path):
    feeds, artifact = {"x": normal(1, 8, 28, 28)}, compile_graph(arm(), HALVING, tmp_path)
    ((ours,), (exact,)) = run_once(arm(), artifact, feeds).values(), Executor(HALVING, 1).run(feeds).values()
    assert np.flatnonzero(np.abs(ours - exact).max(axis=(0, 1, 2)) > 0.5).tolist() == [13]
    (finding,) = artifact.findings
    masks = finding.message.rpartition("masks=")[2]
    assert finding.code == "arm-kernel-fault"
    assert sqnr_db(HALVING, tmp_path, masks=masks) > 55
    assert not codes(compile_graph(arm(masks=masks), HALVING, tmp_path))
    assert not codes(compile_graph(arm(), graph_of(halving, (1, 8, 28, 26)), tmp_path))


def test_a_layer_masked_to_float32_gets_its_input_widened(tmp_path):
    plain = compile_graph(arm(), HALVING, tmp_path)
    last = read_layers(plain.folder)[-1]
    masked = compile_graph(arm(masks=f"{last.name}=2"), HALVING, tmp_path)
    assert [layer.type for layer in read_layers(masked.folder)[-2:]] == ["Dropout", "Convolution"]

    param = plain.folder / PARAM
    param.write_text(param.read_text().rstrip() + " 31=2\n")
    with pytest.raises(UnsupportedError, match=f"{last.name} is masked to float32.*garbage"):
        compile_graph(arm(param=param), HALVING, tmp_path)


def test_masks_that_name_no_layer_or_no_bits_are_refused(tmp_path):
    with pytest.raises(InputError, match=r"'stem', which is no layer.*conv"):
        compile_graph(arm(masks="stem=1"), WIDE, tmp_path)
    for masks in ("conv_0", "conv_0=256", "conv_0=on"):
        with pytest.raises(InputError, match="LAYER=BITS"):
            parse_options("ncnn-arm", {"masks": masks})


def test_one_conversion_serves_the_family_but_masks_stay_with_their_row(tmp_path):
    folders = [Path(tmp_path, name) for name in "ab"]
    masked = arm(masks="conv*=1").adapt(compile_graph(cpu(fp16_weights=True), WIDE, tmp_path), folders[0])
    assert "31=1" in (masked.folder / PARAM).read_text()
    assert masked.estimate.device == "OrionO6-CPU"
    assert cpu(fp16_weights=True).adapt(masked, folders[1]) is None


def test_an_arm_host_runs_the_real_build_and_reads_overflows_off_it(tmp_path, monkeypatch):
    monkeypatch.setattr(arm_backend, "IS_NATIVE", True)
    backend = arm()
    artifact = compile_graph(backend, RMS, tmp_path)
    assert isinstance(backend.load(artifact), NcnnSession)
    # This host's ncnn is in float32, which has a limit too.
    assert backend.inspect(artifact).run({"x": LARGE["x"] * 1e18}).overflows == {RMS.nodes[0].name: 128}


@pytest.mark.parametrize(
    ("graph", "data", "cause"),
    [
        (HALVING, normal(5, 8, 28, 28), "kernel-fault"),
        (WIDE, normal(5, 16, 12, 12), "fp16-winograd"),
        (RMS, 300 + 50 * normal(5, 8, 4, 4), "fp16-overflow"),
    ],
)
def test_the_analysis_names_the_cause_and_a_fix_that_a_run_confirms(graph, data, cause, tmp_path):
    onnx.save(to_proto(graph), tmp_path / "model.onnx")
    np.save(tmp_path / "data.npy", data)
    common = tmp_path / "model.onnx", "--input", tmp_path / "data.npy", "--backend", "ncnn-arm", "--quiet"
    printed = bench("analyze", *common, "--out", tmp_path / "analysis").output
    analysis = json.loads((tmp_path / "analysis/analysis.json").read_text())
    worst, fix = analysis["layers"][0], analysis["fix"]
    assert (worst["name"], worst["cause"]["code"]) == (graph.nodes[0].name, cause)
    assert (analysis["verdict"] == "match", fix["verdict"]) == (False, "match")
    assert fix["estimate"]["ms"] == min(
        x["estimate"]["ms"] for x in analysis["remedies"] if x["verdict"] == "match"
    )

    pasted = printed[printed.rindex("\n   --set") :].split("\n")[1].split()
    bench("run", *common, *pasted, "--time-budget", 0.01, "--out", tmp_path / "run")
    (row,) = json.loads((tmp_path / "run/result.json").read_text())["runs"]
    assert (row["verdict"], row["outputs"][0]["sqnr_db"]) == ("match", pytest.approx(fix["sqnr_db"]))
    assert fix["settings"][0] in (tmp_path / "analysis/report.html").read_text()


def test_the_layers_that_a_mask_adds_are_not_looked_for_in_the_float32_model(tmp_path, capfd):
    backend = arm(masks="conv*=2")
    artifact = compile_graph(backend, graph_of(lambda b, x: conv(b, b.add("Tanh", x), name="c")), tmp_path)
    assert "_fp32" in (artifact.folder / PARAM).read_text()
    assert match_blobs(artifact.folder, Binding.load(artifact.folder), 1)
    assert "find_blob_index_by_name" not in capfd.readouterr().err


def test_a_concat_of_blobs_with_unlike_axes_follows_ncnn(tmp_path):
    net = Chain(0, rank=2, scale=1)
    rows, columns = net.shape
    net.add("Concat", {0: 1}, bottoms=[net.blob, net.constant(1, rows, 3)])
    (sample, *_) = net.save(tmp_path)
    (result,) = simulate(tmp_path, [sample], NcnnArmOptions())[0].values()
    np.testing.assert_array_equal(result[..., :columns], sample["in0"].astype(np.float16))
    assert result.shape == (1, rows, columns + 3)


@pytest.mark.parametrize("mode", ["linear", "cubic"])
def test_a_resize_by_a_fractional_scale_samples_by_that_scale(mode, tmp_path):
    scales = np.float32([1, 1, 0.6, 1.7])
    graph = graph_of(lambda b, x: b.add("Resize", x, "", scales, mode=mode), (1, 8, 9, 7))
    assert sqnr_db(graph, tmp_path) > 55
