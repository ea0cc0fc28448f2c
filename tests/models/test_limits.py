"""Small files that describe huge tensors are refused before the memory is taken."""

import subprocess
import sys

import numpy as np
import pytest

from npubench.errors import InputError
from npubench.models.loading import load_model

from support.onnx_files import noise, write_onnx

_LOAD_EACH = """
import resource, sys
from pathlib import Path
resource.setrlimit(resource.RLIMIT_AS, (3 << 30, 3 << 30))
from npubench.errors import InputError
from npubench.models.loading import load_model
for path in sys.argv[1:]:
    try:
        load_model(Path(path))
        print("loaded")
    except InputError as error:
        print(error)
print(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])
"""
AT_ONCE, CONSTANTS, OUTPUTS = "limit of 4 GB at once", "GB of constants, over the", "limit of 268,435,456"


def summed(nodes, inputs="float[1,1] x"):
    return f"g ({inputs}) => (float y) {{ {nodes} \n y = ReduceSum<keepdims=0>(big) }}"


def ints(name, *values):
    return f"{name} = Constant<value_ints={list(values)}>()\n"


def forty(step):
    return summed(
        ints("n", 4_000_000) + "s0 = Identity(x)\n" + "".join(map(step, range(40))) + "big = Abs(s40)"
    )


HUGE = ints("n", 100_000, 100_000)
BRANCH = "b () => (float z) { %s a = Expand(x, n) z = ReduceSum<keepdims=0>(a) }"
BRANCHES = "c = Cast<to=9>(x) big = If(c) <then_branch = {0}, else_branch = {0}>"
CASES = {
    "constants": (forty(lambda i: f"c{i} = ConstantOfShape(n) s{i + 1} = Add(s{i}, c{i})\n"), CONSTANTS),
    "copies of one constant": (
        forty(
            lambda i: f"c{i} = {f'Neg(c{i - 1})' if i else 'ConstantOfShape(n)'} s{i + 1} = Add(s{i}, c{i})\n"
        ),
        CONSTANTS,
    ),
    "a constant that is summed": (
        summed(ints("n", 500_000_000) + "c = ConstantOfShape(n) s = ReduceSum(c) big = Add(x, s)"),
        CONSTANTS,
    ),
    "Expand": (summed(HUGE + "big = Expand(x, n)"), AT_ONCE),
    "Tile": (summed(HUGE + "big = Tile(x, n)"), AT_ONCE),
    "Pad": (summed(ints("n", 0, 0, 100_000, 100_000) + "big = Pad(x, n)"), AT_ONCE),
    "Resize": (summed(HUGE + "big = Resize(x, , , n)"), AT_ONCE),
    "OneHot": (
        summed(
            ints("n", 10**10)
            + "v = Constant<value_floats=[0.0, 1.0]>() i = Cast<to=7>(x) big = OneHot(i, n, v)"
        ),
        AT_ONCE,
    ),
    "Range": (
        summed(
            "a = Constant<value_int=1>() b = Constant<value_int=10000000000>() r = Range(a, b, a) "
            "f = Cast<to=1>(r) big = Add(x, f)"
        ),
        AT_ONCE,
    ),
    "broadcast": (summed("t = Transpose(x) big = Add(x, t)", "float[1,100000] x"), AT_ONCE),
    "a computed shape": (
        summed(HUGE + "m = Abs(n) c = ConstantOfShape(m) s = Shape(c) big = Expand(x, s)"),
        AT_ONCE,
    ),
    "a shape beside a sequence": (
        summed(
            HUGE + "q = SequenceConstruct(n) i = Constant<value_int=0>() m = SequenceAt(q, i) "
            "c = ConstantOfShape(m) big = Add(x, c)"
        ),
        AT_ONCE,
    ),
    "a shape from the data": (
        summed(HUGE + "c = Ceil(x) k = Cast<to=7>(c) j = Squeeze(k) m = Mul(n, j) big = Expand(x, m)"),
        AT_ONCE,
    ),
    "a subgraph": (summed(BRANCHES.format(BRANCH % HUGE)), AT_ONCE),
    "a subgraph's capture": (summed(HUGE + BRANCHES.format(BRANCH % "")), AT_ONCE),
    "many inputs": (
        summed("big = Sum(a, b, c, d, e)", ", ".join(f"float[1,250000000] {name}" for name in "abcde")),
        AT_ONCE,
    ),
    "one input": (summed("big = Abs(x)", "float[100000,100000] x"), OUTPUTS),
    "an output": (
        f"g (float[1,1] x) => (float[?,?] y) {{ {ints('n', 20_000, 20_000)} y = Expand(x, n) }}",
        OUTPUTS,
    ),
    "a shared weight": (
        summed(
            ints("n", 3000, 3000)
            + "w = ConstantOfShape(n) "
            + "".join(f"s{i + 1} = MatMul(s{i}, w)\n" for i in range(60))
            + "big = Abs(s60)",
            "float[1,3000] s0",
        ),
        CONSTANTS,
    ),
    "functions": (
        summed("big = local.f30(x)")
        + "".join(
            f'<domain: "local", opset_import: ["" : 17, "local" : 1]> f{i} (a) => (c) '
            + (f"{{ b = local.f{i - 1}(a) c = local.f{i - 1}(b) }}" if i else "{ c = Abs(a) }")
            for i in range(31)
        ),
        "over the limit of 100,000",
    ),
}


@pytest.fixture(scope="module")
def loaded(tmp_path_factory):
    """Each case's message, and the peak memory in kB of one process that has little to spare."""
    folder = tmp_path_factory.mktemp("huge")
    paths = [
        write_onnx(folder / f"{index}.onnx", text, opset=17, domains=["local"])
        for index, (text, _) in enumerate(CASES.values())
    ]
    done = subprocess.run([sys.executable, "-c", _LOAD_EACH, *paths], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    *messages, peak = done.stdout.splitlines()
    return dict(zip(CASES, messages, strict=True)), int(peak)


@pytest.mark.skipif(sys.platform != "linux", reason="Limits the address space")
class TestHugeTensors:
    @pytest.mark.parametrize("case", CASES)
    def test_the_refusal_names_the_limit(self, loaded, case):
        assert CASES[case][1] in loaded[0][case]

    def test_the_memory_is_never_taken(self, loaded):
        assert loaded[1] < 400_000


def test_tensors_that_are_not_held_together_may_pass_the_limit_in_sum(tmp_path):
    chain = "".join(f"s{i + 1} = Abs(s{i})\n" for i in range(20))
    path = write_onnx(tmp_path / "m.onnx", summed(chain + "big = Neg(s20)", "float[1,100000000] s0"))
    assert len(load_model(path).graph.nodes) == 22


def test_weights_that_are_cast_may_grow_with_the_file(tmp_path, monkeypatch):
    monkeypatch.setattr("npubench.models.limits.COMPUTED_BYTES", 0)
    weight = (noise(64, 64) * 20).astype(np.int8)
    text = "g (float[1,64] x) => (float[1,64] y) { f = Cast<to=1>(w) y = MatMul(x, f) }"
    graph = load_model(write_onnx(tmp_path / "m.onnx", text, w=weight)).graph
    np.testing.assert_array_equal(graph.constants["f"], weight)


def test_an_endless_loop_does_not_hold_up_loading(tmp_path, monkeypatch):
    monkeypatch.setattr("npubench.models.sizes._LONGEST_TRIAL_SECONDS", 0.05)
    text = """g (float[1] x) => (float[1] y) { y = Loop("", "", x) <body = b (int64 i, bool c, float[1] a)
        => (bool d, float[1] z) { d = Identity(c) z = Neg(a) }> }"""
    assert [node.op for node in load_model(write_onnx(tmp_path / "m.onnx", text)).graph.nodes] == ["Loop"]


@pytest.mark.parametrize("start", ["one", "x"], ids=["in folding", "in the parity check"])
def test_an_endless_loop_that_loading_must_run_is_refused(start, tmp_path, monkeypatch):
    monkeypatch.setattr("npubench.models.sizes._LONGEST_TRIAL_SECONDS", 0.05)
    monkeypatch.setattr("npubench.models.limits.LOOP_SECONDS", 0.05)
    text = f"""g (float[1] x) => (float[1] y) {{ two = Add(one, one)
        end = Loop("", "", {start}) <body = b (int64 i, bool c, float[1] a)
        => (bool d, float[1] z) {{ d = Identity(c) z = Neg(a) }}> y = Sum(x, two, end) }}"""
    with pytest.raises(InputError, match="does not end within"):
        load_model(write_onnx(tmp_path / "m.onnx", text, one=np.ones(1, np.float32)))
