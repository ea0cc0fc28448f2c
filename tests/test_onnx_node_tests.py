"""A sample of ONNX's node tests, and proof that the script which runs them can fail."""

import random
from collections import Counter
from dataclasses import replace
from importlib import import_module
from pathlib import Path

import onnx
import pytest

BACKENDS = ["onnxruntime", "ascend", "noe"]
# One of each kind that is easy to break: open shapes, omitted outputs, empty tensors and opset 28.
AWKWARD = [
    *("reshape_one_dim", "range_float_type_positive_delta", "col2im", "gru_defaults", "scan_sum"),
    *("batchnorm_epsilon_training_mode+constants", "logsoftmax_empty_input_expanded", "cast_FLOAT_to_INT2"),
    *("groupedmatmul_zero_selections_expanded", "mod_float32_mixed_sign_fmod_0+constants"),
    "causal_conv_with_state_dilated_d2_l0_k3_expanded+constants",
]


@pytest.fixture(scope="module")
def script():
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(Path(__file__).resolve().parents[1] / "scripts")
        yield import_module("onnx_node_tests")


@pytest.fixture(scope="module")
def cases(script):
    return {case.name: case for case in script.all_cases()}


def test_a_sample_gives_no_wrong_answer_and_no_crash(script, cases):
    found = list(
        script.outcomes(map(cases.get, AWKWARD + random.Random(0).sample(list(cases), 20)), BACKENDS)
    )
    assert [each for each in found if each[2].kind in ("wrong", "crash")] == []
    right = Counter(backend for _, backend, outcome in found if outcome.kind == "right")
    assert min(right[backend] for backend in BACKENDS) >= 15


def test_a_similar_operator_is_wrong_even_in_8_bits_and_a_damaged_file_is_a_crash(script, cases):
    def swapped(name, op):
        model = onnx.load_from_string(cases[name].file)
        model.graph.node[0].op_type = op
        return replace(cases[name], file=model.SerializeToString())

    swaps = {"sigmoid": "HardSigmoid", "floor": "Round", "averagepool_2d_default": "MaxPool", "tanh": "Erf"}
    changed = [*map(swapped, swaps, swaps.values()), replace(cases["relu"], file=b"?"), cases["relu"]]
    kinds = [outcome.kind for _, _, outcome in script.outcomes(changed, ["noe"])]
    assert kinds == ["wrong"] * len(swaps) + ["crash", "right"]
