"""`bench estimate` and `bench refit` for a board that runs ncnn."""

import json
from pathlib import Path

import numpy as np
import pytest

from npubench.backends.ncnn.arm_backend import NcnnArmBackend
from npubench.backends.ncnn.options import NcnnArmOptions
from npubench.models.loading import load_model
from npubench.quant.core.work import multiply_accumulates
from npubench.quant.cost.ncnn.benchmarks import BenchncnnRun, benchmark_works, run_timings
from npubench.quant.cost.ncnn.device import board_cpu, board_device, load_ncnn_device

from support.commands import bench
from support.costs import conv, network, ones
from support.graphs import save
from support.ncnn import compile_graph, normal

MODELS = ("squeezenet", "mobilenet", "shufflenet", "googlenet", "resnet18", "resnet18_int8", "vgg16")


def mixed(net, x):
    x = net.add("Relu", net.add("Conv", x, normal(16, 8, 3, 3), pads=[1] * 4, name="stem"), name="relu")
    x = conv(net, x, 16, 16, group=16, strides=[2, 2], name="depthwise")
    x = net.add("ConvTranspose", x, normal(16, 4, 2, 2), strides=[2, 2], name="up")
    x = net.add("MatMul", net.reshape(x, (1, 4, 64)), normal(64, 6), name="tokens")
    x = net.add("MatMul", x, net.add("Transpose", x, perm=[0, 2, 1]), name="scores")
    return net.add("Gemm", net.add("Flatten", x), normal(5, 16), normal(5), transB=1, name="head")


@pytest.fixture(autouse=True)
def _folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save(network(lambda net, x: net.add("Conv", x, ones(8, 8, 1, 1), name="only"), (1, 8, 8, 8)), "net.onnx")


def said(*arguments, code=0):
    result = bench(*arguments)
    assert result.exit_code == code, result.output
    return " ".join(result.output.split())


def estimated(*arguments):
    said("estimate", *arguments, "--out", "out")
    return json.loads(Path("out/estimate.json").read_text())


def test_layers_have_the_names_and_the_macs_of_their_nodes():
    graph = network(mixed, (1, 8, 8, 8))
    output = said(
        "estimate", save(graph, "mixed.onnx"), "--device", "RK3588-CPU", "--threads", 2, "--out", "out"
    )
    assert "mixed on RK3588-CPU with 2 threads" in output
    layers = json.loads(Path("out/estimate.json").read_text())["layers"]
    macs = {node.name: multiply_accumulates(node, graph) for node in graph.nodes}
    assert layers[0]["nodes"] == ["stem", "relu"]
    assert [x["macs"] for x in layers] == [sum(macs[name] for name in x["nodes"]) for x in layers]
    assert sum(layer["macs"] for layer in layers) == sum(macs.values())


def test_a_row_carries_the_estimate_of_the_command():
    settings = {"board": "RK3568", "board_threads": 2, "masks": "*=3"}
    row = compile_graph(
        NcnnArmBackend(NcnnArmOptions(**settings), 1), load_model(Path("net.onnx")).graph, Path()
    )
    document = estimated("net.onnx", *(f"--set=ncnn-arm.{key}={value}" for key, value in settings.items()))
    assert vars(row.estimate).items() <= document.items()
    assert (document["device"], document["threads"]) == ("RK3568-CPU", 2)
    assert document["layers"][0]["precision"] == "float32"


def test_the_users_own_int8_param_is_followed():
    Path("own.param").write_text(
        "7767517\n2 2\nInput in 0 1 in0\nConvolution c 1 1 in0 out0 0=8 1=1 6=64 8=2"
    )
    # The tag of int8 weights, the weights, and the scales of the eight filters and of the input.
    parts = np.uint32([0x000D4B38]), np.ones(64, np.int8), np.ones(9, np.float32)
    Path("own.bin").write_bytes(b"".join(part.tobytes() for part in parts))
    document = estimated("net.onnx", "--ncnn", "own.param")
    assert (document["device"], document["threads"], document["weight_bytes"]) == ("OrionO6-CPU", 8, 64)
    assert [layer["precision"] for layer in document["layers"]] == ["int8"]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--device", "Jetson"], "RaspberryPi5-CPU"),
        (["--device", "Ascend310", "--threads", 2], "no effect on Ascend310"),
        (["--device", "RK3588-CPU", "--soc", "Ascend310"], "no effect"),
        (["--device", "RK3588-CPU", "--set", "ncnn-gpu.winograd=false"], "no effect"),
        (["--device", "RK3588-CPU", "--set", "ncnn.board=RK3568"], "only one"),
        (["--set", "ncnn-gpu.board=RK3568"], "No timing of the GPU"),
    ],
)
def test_mistakes(arguments, words):
    assert words in said("estimate", "net.onnx", *arguments, code=2)


def times(device, threads, models=MODELS):
    run = BenchncnnRun(threads, device.is_gpu, dict.fromkeys(models, 1.0))
    found = run_timings([run], device, benchmark_works())
    return {x.name.split()[0]: x.demand.ms(device.parameters).sum() for x in found}


def output(device, threads, powersave=0, slower=1):
    """What benchncnn would print on `device`, with the prompt before it."""
    header = {
        "loop_count": 4,
        "num_threads": threads,
        "powersave": powersave,
        "gpu_device": device.is_gpu - 1,
    }
    lines = [f"me@board:~$ ./benchncnn 4 {threads}", *(f"{key} = {value}" for key, value in header.items())]
    for name, ms in times(device, threads).items():
        lines.append(f"{name:>20}  min = {ms * slower:7.2f}  max = {ms * 9:7.2f}  avg = {ms * 5:7.2f}")
    return "\n".join(lines) + "\n"


def refit(text, device="RaspberryPi5-CPU", *more, code=0):
    Path("log.txt").write_bytes(text if isinstance(text, bytes) else text.encode())
    return said("refit", "log.txt", "--device", device, "--out", "mine.json", *more, code=code)


def test_a_refit_predicts_models_that_it_was_not_given():
    truth = board_cpu("RK3568")
    assert "left out" in refit(output(truth, 1) + output(truth, 4))
    mine, unseen = board_cpu("mine.json"), ("resnet50", "mobilenet_v2", "yolov4-tiny")
    assert times(mine, 4, unseen) == pytest.approx(times(truth, 4, unseen), rel=0.2)
    assert (mine.timed_threads, mine.fp16, board_device("mine.json", gpu=True)) == ([1, 4], True, None)
    assert estimated("net.onnx", "--device", "mine.json")["device"] == "mine-CPU"


def test_a_gpu_and_its_cpu_are_refitted_from_one_log():
    gpu = load_ncnn_device("RK3588-GPU")
    refit(output(gpu, 1, slower=3) + output(gpu.host, 4, slower=2), "RK3588-GPU")
    mine = board_device("mine.json", gpu=True)
    assert times(mine, 1)["vgg16"] == pytest.approx(3 * times(gpu, 1)["vgg16"], rel=0.1)
    assert times(mine.host, 4)["vgg16"] == pytest.approx(2 * times(gpu.host, 4)["vgg16"], rel=0.1)


def test_the_big_cores_follow_the_fastest_run_unless_given():
    truth = board_cpu("RaspberryPi4").model_copy(update={"big_cores": 6})
    for more, cores in (((), 6), (("--big-cores", 2), 2)):
        refit(output(truth, 1) + output(truth, 6), "RaspberryPi4-CPU", *more)
        assert (board_cpu("mine.json").big_cores, board_cpu("mine.json").fp16) == (cores, False)


def test_noise_around_the_runs_changes_nothing():
    device = board_cpu("RK3588")
    clean = output(device, 4)
    others = output(device, 4, powersave=1, slower=4) + output(load_ncnn_device("RK3588-GPU"), 1)
    own = "  my.param  min = 3.00  max = 4.00  avg = 3.50\n"
    stamped = "".join(f"\x1b[0m[12:00:01] {line}\n\n" for line in clean.splitlines())
    files = set()
    for text in (
        clean,
        f"### Mine\n```\n{others}{clean}{own}^C\n```".replace("\n", "\r\n").encode("utf-8-sig"),
        stamped.replace(" ", "\xa0").encode("utf-16"),
    ):
        refit(text)
        files.add(Path("mine.json").read_text())
    assert len(files) == 1


HEADER = "num_threads = 4\ngpu_device = -1\n"
LINE = "vgg16 min = 100.0 max = 101.0 avg = 100.5\n"


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("", "2>&1"),
        (LINE, "line 1: this run lacks"),
        (HEADER + LINE + LINE, "line 4: this run lacks"),
        (HEADER + LINE.replace("100.0", "nan"), "line 3: min must be"),
        (HEADER + LINE + "resnet50 min = 0.00 max = 0.01", "resnet50 (threads: 4) took 0 ms"),
        (HEADER.replace("-1", "0") + LINE, "ends in -GPU"),
        (HEADER + LINE.replace("vgg16", "my.param"), "my.param"),
    ],
)
def test_a_bad_log_is_refused(text, words):
    assert words in refit(text, code=2)
    assert not Path("mine.json").exists()
