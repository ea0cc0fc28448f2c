"""`bench estimate` and `bench refit`, and the same estimate in a backend's artifact."""

import json
from pathlib import Path

import onnx
import pytest
from click.testing import CliRunner

from npubench.backends.registry import backend_type, parse_options
from npubench.bench.cli import main
from npubench.bench.estimate.estimating import estimate
from npubench.models.data.synthetic import RandomDataset
from npubench.models.loading import load_model
from npubench.quant.cost.device import load_device
from npubench.quant.cost.estimate import NpuCostModel
from npubench.reports.schemas.estimate import EstimateRecord

from support.costs import chain, conv, network
from support.graphs import save

CFG = """[Common]
mode = build
[Parser]
model_type = onnx
input_model = net.onnx
[Optimizer]
calibration_data = absent.npy
activation_bits = 8 & <{conv0}:16>
trigger_float_op = disable & <{conv2}:float16_preferred>
"""


@pytest.fixture(autouse=True)
def _folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save(chain(32, 16), Path("net.onnx"))
    Path("build.cfg").write_text(CFG)
    Path("keep.txt").write_text("conv1\n")


def bench(*arguments, code=0):
    result = CliRunner().invoke(main, arguments, catch_exceptions=False)
    assert result.exit_code == code, result.output
    return " ".join(result.output.split())


def estimated(*arguments):
    bench("estimate", *arguments, "--out", "out")
    return json.loads(Path("out/estimate.json").read_text())


def precisions(document):
    return [layer["precision"] for layer in document["layers"] if layer["op"] == "Conv"]


def compiled(name, **settings):
    model, folder = load_model(Path("net.onnx")), Path("artifact")
    folder.mkdir()
    backend = backend_type(name)(parse_options(name, settings), threads=1)
    return vars(backend.compile(model, RandomDataset(model.graph.input_specs), folder).estimate)


def refit(*timings, device="Ascend310B4", code=0):
    return bench("refit", *timings, "--device", device, "--out", "board.json", code=code)


def test_the_terminal_shows_totals_layers_and_names_as_text():
    save(network(lambda net, x: conv(net, x, 32, 32, name="[red]a")), Path("net.onnx"))
    output = bench("estimate", "net.onnx", "--device", "Ascend310")
    for words in (
        "net on Ascend310",
        "2.36 M MACs",
        "18.4 kB of weights",
        "DDR traffic",
        "[red]a Conv",
        "unlike",
    ):
        assert words in output


def test_a_cfg_needs_no_calibration_and_agrees_with_the_backend():
    document = estimated("build.cfg")
    assert (document["device"], precisions(document)) == ("CixP1", ["int16", "int8", "float16"])
    assert document["ms"] > estimated("net.onnx", "--device", "CixP1")["ms"]
    assert compiled("noe", cfg="build.cfg").items() <= document.items()


def test_keep_dtype_and_the_soc_agree_with_the_backend():
    document = estimated("net.onnx", "--device", "310B1", "--set", "ascend.keep_dtype=keep.txt")
    assert (document["device"], precisions(document)) == ("Ascend310B1", ["float16", "float32", "float16"])
    assert compiled("ascend", soc_version="Ascend310B1", keep_dtype="keep.txt").items() <= document.items()


def test_a_dynamic_shape_has_to_be_given():
    model = onnx.load("net.onnx")
    for value in (*model.graph.input, *model.graph.output):
        value.type.tensor_type.shape.dim[2].dim_param = "height"
    onnx.save(model, "net.onnx")
    assert "--shape" in bench("estimate", "net.onnx", code=2)
    assert estimated("net.onnx", "--shape", "x=1x32x8x16")["macs"] == 3 * 32 * 32 * 9 * 8 * 16


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--device", "Ascend910"], "Choose from"),
        (["--device", "CixP1", "--set", "ascend.keep_dtype=keep.txt"], "no effect"),
        (["--device", "Ascend310", "--soc", "Ascend310B1"], "only one"),
    ],
)
def test_mistakes(arguments, words):
    assert words in bench("estimate", "net.onnx", *arguments, code=2)


def test_a_refit_predicts_a_model_that_it_was_not_given():
    base = load_device("Ascend310B4")
    slower = base.parameters.model_copy(update={"launch_cycles": 15000, "matrix_efficiency": 0.3})
    board, lines = base.model_copy(update={"parameters": slower}), ["model,ms"]
    for index, sizes in enumerate(
        [(16, 8, 12), (32, 16, 2), (64, 64, 3), (128, 32, 2), (48, 96, 1), (16, 32, 6)]
    ):
        lines.append(
            f"{save(chain(*sizes), Path(f'{index}.onnx'))},{NpuCostModel(chain(*sizes), board).estimate().ms}"
        )
    Path("times.csv").write_text("\n".join(lines))
    assert "left out" in refit("times.csv")
    truth, document = (
        NpuCostModel(chain(32, 16), board).estimate().ms,
        estimated("net.onnx", "--device", "board.json"),
    )
    assert estimated("net.onnx", "--device", "Ascend310B4")["ms"] < 0.6 * truth
    assert document["ms"] == pytest.approx(truth, rel=0.1)
    assert "no published timing" not in " ".join(document["caveats"])
    assert compiled("ascend", device_file="board.json").items() <= document.items()


def test_a_cix_refit_reaches_the_backend_and_no_other_chip():
    Path("times.csv").write_text("model,ms\nnet.onnx,0.3\n")
    assert "too few" in refit("times.csv", device="CixP1")
    assert compiled("noe", device_file="board.json")["ms"] == pytest.approx(0.3, rel=0.1)
    assert "describes CixP1" in bench(
        "estimate", "net.onnx", "--set", "ascend.device_file=board.json", code=2
    )


def summary(path, args=("ais_bench", "--model=/root/net.om"), throughput=2000):
    times = {"min": 0.4, "max": 9, "mean": 0.5, "median": 0.25}
    Path(path).write_text(json.dumps({"args": args, "NPU_compute_time": times, "throughput": throughput}))


def test_every_way_to_state_a_timing_gives_one_device():
    summary("run_summary.json")
    Path("plain.csv").write_text("model,ms\nnet.onnx,0.25")
    Path("excel.csv").write_bytes("Model;ms;note\r\nnet.onnx;0,25;é\r\n;;\r\n".encode("utf-8-sig"))
    Path("unicode.txt").write_bytes("fps\tmodel\r\n4000\tnet.onnx\r\n".encode("utf-16"))
    files = set()
    for source in ("plain.csv", "excel.csv", "unicode.txt", "run_summary.json", "net.onnx=run_summary.json"):
        refit(source)
        files.add(Path("board.json").read_text())
    assert len(files) == 1


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("", "names the columns"),
        ("net.onnx,1\n", "names the columns"),
        ("model,ms\nnet.onnx,nan", "line 2: ms must be"),
        ("model,ms\nnet.onnx", "line 2: ms must be"),
        ("model,ms\nnet.onnx,1,5", "more cells"),
        ("model;fps\nnet.onnx;1,250", "decimals or thousands"),
        ("model,ms\nnet.onnx,250", "Check the unit"),
        ("model,ms\nabsent.onnx,1", "line 2: Cannot read"),
        ("model,ms,shape\nnet.onnx,1,1x32x16x16", "NAME="),
    ],
)
def test_a_bad_table_is_refused(text, words):
    Path("times.csv").write_text(text)
    assert words in refit("times.csv", code=2)
    assert not Path("board.json").exists()


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"args": ["bench", "msame", "--model", "net.om"]}, "times the simulator"),
        ({"args": ["ais_bench", "--model", "other.om"]}, "Say which model"),
        ({"throughput": 8000}, "batch of 4"),
    ],
)
def test_a_misleading_summary_is_refused(changes, words):
    summary("run_summary.json", **changes)
    assert words in refit("run_summary.json", code=2)


def test_a_refit_overwrites_nothing_but_a_device_file():
    summary("board.json")
    assert "not a device file" in refit("board.json", code=2)
    assert "NPU_compute_time" in Path("board.json").read_text()


def test_the_function_returns_what_the_command_stores_and_a_file_needs_no_version():
    document, record = estimated("net.onnx"), estimate("net.onnx")
    assert (record.folder, record.model_dump()) == (None, document)
    assert (document.pop("schema_version"), document.pop("threads")) == (1, None)
    assert EstimateRecord.model_validate(document) == record
