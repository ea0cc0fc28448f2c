"""The simulators stand in for boards, and each mistake is made on their outputs."""

import json
from types import SimpleNamespace

import numpy as np
import pytest
from click.testing import CliRunner

from npubench.bench.analyze.backend import loaded
from npubench.bench.cli import main
from npubench.bench.compare.board_files import find_parts
from npubench.bench.compare.compare import compare_with
from npubench.bench.progress import Progress
from npubench.bench.workload import prepare, resolve_workload
from npubench.errors import InputError
from npubench.models.builder import GraphBuilder

from support.ascend import sqrt_of_square
from support.commands import bench
from support.graphs import save

SAMPLES = 12


@pytest.fixture(scope="module")
def board(tmp_path_factory):
    """Two images of one size and a vector, from a worker that all the tests share."""
    folder, random, builder = tmp_path_factory.mktemp("board"), np.random.default_rng(0), GraphBuilder()
    x = builder.input("x", (1, 3, 6, 8))
    for name in ("a", "b"):
        weight = random.normal(size=(3, 3, 1, 1)).astype(np.float32)
        builder.add("Conv", x, weight, np.full(3, 2, np.float32), output=name)
    weight = random.normal(size=(144, 10)).astype(np.float32)
    builder.add("MatMul", builder.add("Flatten", x), weight, output="scores")
    model, data = save(builder.finish(["a", "b", "scores"]), folder / "model.onnx"), folder / "x.npy"
    inputs = (random.random((SAMPLES, 3, 6, 8)) * 3 - 1).astype(np.float32)
    np.save(data, inputs)
    workload = prepare(resolve_workload(model, input=data))
    with loaded("noe", workload, {}, 1, 60) as lane:

        def run(inputs):
            results = [lane.run({"x": np.ascontiguousarray(row[None], np.float32)}) for row in inputs]
            return {name: np.concatenate([x[name] for x in results]) for name in results[0]}

        def compare(*paths, stated=None, samples=SAMPLES):
            parts = find_parts(list(map(str, paths)), workload.model.graph.outputs)
            return compare_with(workload, lane, parts, stated or {}, samples, 1, Progress())

        ports, real = lane.compiled.artifact.facts["tensors"], run(inputs)
        raw = {
            k: np.rint(x * ports[k]["scale"] - ports[k]["zp"]).astype(ports[k]["dtype"].lower())
            for k, x in real.items()
        }
        yield SimpleNamespace(**{key: value for key, value in locals().items() if not key.startswith("_")})


def mistakes(comparison):
    return {x.name: [cause.code for cause in x.mistakes] for x in comparison.outputs if x.mistakes}


def compare_npz(board, folder, arrays):
    np.savez(folder / "board.npz", **arrays)
    return board.compare(folder / "board.npz")


def write_files(folder, arrays, pattern):
    folder.mkdir(parents=True, exist_ok=True)
    for index, values in enumerate(arrays.values()):
        for sample, row in enumerate(values):
            path = folder / pattern.format(sample=sample, index=index)
            write = {".npy": np.save, ".txt": lambda path, x: np.savetxt(path, x.reshape(2, -1))}
            write.get(path.suffix, lambda path, x: x.tofile(path))(path, row)


@pytest.mark.parametrize(
    ("pattern", "form"),
    [
        ("in{sample}_output_{index}.bin", "real"),
        ("in{sample}_output_{index}.txt", "real"),
        ("{sample}_{index}.npy", "real"),
        ("frame{sample}-output{index}.bin", "raw"),
        ("frame{sample}-output{index}.npy", "raw"),
    ],
)
def test_each_tools_folder_is_read(pattern, form, board, tmp_path):
    write_files(tmp_path / "20260101_120000", getattr(board, form), pattern)
    (tmp_path / "20260101_120000_summary.json").write_text("{}")
    comparison = board.compare(tmp_path)
    assert comparison.agreement == "agrees"
    for output in comparison.outputs:
        assert output.against_simulator.mse == 0
        assert output.mse == output.simulator.mse > 0


def test_one_output_alone_in_one_raw_file(board, tmp_path):
    board.raw["b"].tofile(tmp_path / "b.bin")
    comparison = board.compare(f"b={tmp_path / 'b.bin'}", samples=5)
    assert [(x.name, x.against_simulator.mse) for x in comparison.outputs] == [("b", 0)]
    assert "missing-outputs" in [finding.code for finding in comparison.findings]


WRONG = {
    "nhwc": (lambda x, q, port: x.transpose(0, 2, 3, 1), ["swapped-layout"]),
    "bgr": (lambda x, q, port: x[:, ::-1], ["swapped-channels"]),
    "both": (lambda x, q, port: x[:, ::-1].transpose(0, 2, 3, 1), ["swapped-layout", "swapped-channels"]),
    "integers": (lambda x, q, port: q.astype(np.float32), ["missed-scale"]),
    "no zero": (lambda x, q, port: q / np.float32(port["scale"]), ["missed-zero-point"]),
    "unsigned": (lambda x, q, port: q.view(np.uint8), ["wrong-sign"]),
    "late": (lambda x, q, port: np.concatenate([0 * x[:1], x[:-1]]), ["sample-order"]),
}


@pytest.mark.parametrize("name", WRONG)
def test_a_mistake_in_reading_is_named(name, board, tmp_path):
    make, expected = WRONG[name]
    wrong = make(board.real["a"], board.raw["a"], board.ports["a"])
    comparison = compare_npz(board, tmp_path, board.real | {"a": wrong})
    assert (comparison.agreement, mistakes(comparison)) == ("mistake", {"a": expected})
    assert comparison.outputs[0].corrected_sqnr_db > 100


@pytest.mark.parametrize(("form", "other"), [("real", "b"), ("raw", "b"), ("raw", "scores")])
def test_swapped_outputs_are_named(form, other, board, tmp_path):
    arrays = getattr(board, form)
    write_files(tmp_path, arrays | {"a": arrays[other], other: arrays["a"]}, "{sample}_{index}.bin")
    assert mistakes(board.compare(tmp_path)) == {name: ["swapped-outputs"] for name in ("a", other)}


@pytest.mark.parametrize(
    ("code", "make"),
    [
        ("input-swapped-channels", lambda x, port: x[:, ::-1]),
        ("input-swapped-layout", lambda x, port: x.transpose(0, 2, 3, 1).reshape(x.shape)),
        ("input-missed-zero-point", lambda x, port: x + port["zp"] / port["scale"]),
    ],
)
def test_a_mistake_in_feeding_is_named(code, make, board, tmp_path):
    comparison = compare_npz(board, tmp_path, board.run(make(board.inputs, board.ports["x"])))
    assert mistakes(comparison) == {name: [code] for name in board.real}


def test_a_chip_that_rounds_differently_is_not_blamed(board, tmp_path):
    random = np.random.default_rng(1)
    noisy = {
        k: x + random.uniform(-0.5, 0.5, x.shape) / board.ports[k]["scale"] for k, x in board.real.items()
    }
    assert compare_npz(board, tmp_path, noisy).agreement == "agrees"


@pytest.mark.parametrize("value", [0, 50])
def test_what_no_mistake_explains_never_agrees(value, board, tmp_path):
    wrong = board.real["a"].copy()
    wrong[-3:] = value
    comparison = compare_npz(board, tmp_path, board.real | {"a": wrong})
    assert (comparison.agreement, mistakes(comparison)) == ("differs", {})


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize(("where", "share"), [(np.s_[:], "All 1,728"), (np.s_[-1, 0, 0, 0], "1 of 1,728")])
def test_nan_and_infinity_are_named(value, where, share, board, tmp_path):
    wrong = board.real["a"].copy()
    wrong[where] = value
    comparison = compare_npz(board, tmp_path, board.real | {"a": wrong, "b": board.real["b"][:, ::-1]})
    assert [x.agreement for x in comparison.outputs] == ["non-finite", "mistake", "agrees"]
    assert (comparison.agreement, comparison.verdict) == ("non-finite", "broken")
    cause = comparison.outputs[0].non_finite_cause
    assert (cause.code, cause.message.startswith(share)) == ("non-finite-on-board", True)


@pytest.mark.parametrize(
    ("peak", "words"),
    [(3, "wrong type"), (300, "fp16-overflow"), (1e30, "non-finite-in-float")],
)
def test_the_advice_on_infinity_follows_the_simulator_and_the_float_model(peak, words, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save(sqrt_of_square(), "net.onnx")
    np.save("x.npy", np.float32([[1, 2, 2, peak]]))
    np.save("y.npy", np.float32([[1, 2, 2, np.inf]]))
    flags = (
        "--input x.npy --outputs y.npy --set ascend.soc_version=Ascend310B1 --set ascend.overflow_mode=inf"
    )
    said = " ".join(bench("compare", "net.onnx", *flags.split()).stdout.split())
    assert words in said
    assert "non-finite: The board gave NaN" in said
    assert "compiler" not in said


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda real: {k: x[:5] for k, x in real.items()}, "--max-samples 5"),
        (lambda real: real | {"a": real["a"][..., :7]}, r"a \[1, 3, 6, 8\] has 144"),
        (lambda real: {"first": real["a"]}, "outputs are a, b, scores"),
        (lambda real: real | {"a": real["a"].astype(object)}, "pickled"),
    ],
)
def test_outputs_that_do_not_fit_are_refused(change, words, board, tmp_path):
    with pytest.raises(InputError, match=words):
        compare_npz(board, tmp_path, change(board.real))


def test_two_runs_in_one_folder_are_refused(board, tmp_path):
    for name in ("one", "two"):
        (tmp_path / name).mkdir()
    with pytest.raises(InputError, match="several runs: one, two"):
        board.compare(tmp_path)


def test_the_command_finds_the_chip_and_takes_the_boards_own_scale(board, tmp_path):
    write_files(
        tmp_path / "board",
        board.raw | {"a": np.rint(board.real["a"] * 1000).astype(np.int16)},
        "{sample}_{index}.bin",
    )
    arguments = [board.model, "--input", board.data, "--outputs", tmp_path / "board", "--out", tmp_path]
    result = CliRunner().invoke(main, ["compare", *map(str, arguments), "--quantization", "a=1000,0,int16"])
    assert result.exit_code == 0, result.output
    assert "simulated" in result.output
    record = json.loads((tmp_path / "compare.json").read_text())
    assert (record["backend"], record["agreement"]) == ("noe", "agrees")
