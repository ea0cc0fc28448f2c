import numpy as np
import pytest

from npubench.backends.ncnn import rewrites
from npubench.errors import UnsupportedError

from support.ncnn import assert_computes, codes, compile_graph, cpu, graph_of, normal, several

GATES = {"LSTM": 4, "GRU": 3, "RNN": 1}
SIZE = 5
STATES = {
    "none": lambda b, index, shape: "",
    "zero": lambda b, index, shape: np.zeros(shape, np.float32),
    "learned": lambda b, index, shape: normal(*shape) + index,
    "fed": lambda b, index, shape: b.input(f"state{index}", shape),
}


def layer(b, x, op, direction, state, **attributes):
    count, rows, states = 1 + (direction == "bidirectional"), GATES[op] * SIZE, 1 + (op == "LSTM")
    weights = [normal(count, rows, 6) / 3, normal(count, rows, SIZE) / 3, normal(count, 2 * rows)]
    starts = [STATES[state](b, index, (count, 1, SIZE)) for index in range(states)]
    if op == "GRU":
        attributes = {"linear_before_reset": 1} | attributes
    return several(
        b, 1 + states, op, x, *weights, "", *starts, hidden_size=SIZE, direction=direction, **attributes
    )


@pytest.mark.parametrize(
    ("op", "direction", "state", "read"),
    [
        ("LSTM", "forward", "fed", [1, 2]),
        ("LSTM", "forward", "none", [2]),
        ("LSTM", "bidirectional", "learned", [0, 1, 2]),
        ("LSTM", "bidirectional", "zero", [0]),
        ("GRU", "forward", "fed", [1]),
        ("GRU", "bidirectional", "fed", [1]),
        ("GRU", "reverse", "none", [0, 1]),
        ("RNN", "bidirectional", "zero", [1]),
    ],
)
def test_any_direction_state_and_choice_of_outputs_runs(op, direction, state, read, tmp_path):
    def body(b, x):
        outputs = layer(b, x, op, direction, state)
        return [outputs[index] for index in read]

    graph = graph_of(body, (70, 1, 6))
    assert_computes(cpu(), compile_graph(cpu(), graph, tmp_path), graph)


def test_pytorchs_own_form_is_left_alone(tmp_path):
    def body(b, x):
        steps, *states = layer(b, x, "LSTM", "forward", "fed")
        return [b.add("Squeeze", steps, np.array([1])), *states]

    assert codes(compile_graph(cpu(), graph_of(body, (3, 1, 6)), tmp_path)) == []


def test_a_batch_of_frames_can_become_the_steps(tmp_path):
    def body(b, x):
        frames = b.add("Transpose", b.add("Conv", x, normal(6, 2, 3)), perm=[0, 2, 1])
        return b.add("Squeeze", layer(b, frames, "LSTM", "forward", "none")[0], np.array([1]))

    graph = graph_of(body, (4, 2, 3))
    assert_computes(cpu(), compile_graph(cpu(), graph, tmp_path), graph)


def test_a_conversion_that_reads_uninitialised_memory_is_refused(tmp_path, monkeypatch):
    """Left alone, the second direction starts from the padding after the first one's state."""

    def body(b, x):
        steps = layer(b, x, "LSTM", "bidirectional", "zero", name="culprit")[0]
        return b.reshape(b.add("Transpose", steps, perm=[0, 2, 1, 3]), (0, 0, -1))

    monkeypatch.delitem(rewrites._RULES, "LSTM")
    with pytest.raises(UnsupportedError, match=r"something else .* node 'culprit'"):
        compile_graph(cpu(), graph_of(body, (3, 1, 6)), tmp_path)


def test_a_gru_with_the_other_reset_gate_is_refused(tmp_path):
    def body(b, x):
        return layer(b, x, "GRU", "forward", "none", linear_before_reset=0, name="culprit")[0]

    with pytest.raises(UnsupportedError, match=r"node 'culprit' \(GRU\)"):
        compile_graph(cpu(), graph_of(body, (3, 1, 6)), tmp_path)
