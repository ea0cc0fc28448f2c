"""RNN, GRU and LSTM. The gates' sums are in fp16; their functions and the state are in float32."""

from collections.abc import Callable, Sequence

import numpy as np

from npubench.models.graph import Array
from npubench.quant.targets.ncnn_arm import half
from npubench.quant.targets.ncnn_arm.kernel import Kernel, Setup
from npubench.quant.targets.ncnn_arm.products import unrolled
from npubench.quant.targets.ncnn_arm.sums import Filters

#: From one step's input and the states to the new states. The first state is also the output.
Cell = Callable[..., Sequence[Array]]
_REVERSE, _BOTH = 1, 2


def recurrent(setup: Setup) -> Kernel:
    """A recurrent layer in one direction or both."""
    layer = setup.layer
    outputs, direction = layer.integer(0), layer.integer(2)
    directions = [1, -1] if direction == _BOTH else [-1 if direction == _REVERSE else 1]
    widths = [outputs, layer.integer(3, outputs)] if layer.type == "LSTM" else [outputs]
    make = {"RNN": _rnn, "GRU": _gru, "LSTM": _lstm}[layer.type]
    by_direction = zip(*(weights.reshape(len(directions), -1) for weights in setup.weights), strict=True)
    cells = [make(widths[-1], *weights) for weights in by_direction]

    def run(x: Array, *given: Array) -> Sequence[Array]:
        initial = given or [np.zeros((len(directions), width), np.float32) for width in widths]
        sequences, finals = [], []
        for side, (cell, step) in enumerate(zip(cells, directions, strict=True)):
            states: Sequence[Array] = [each.reshape(len(directions), -1)[side] for each in initial]
            sequence = []
            for row in x.reshape(-1, x.shape[-1])[::step]:
                states = cell(row, *states)
                sequence.append(states[0])
            sequences.append(sequence[::step])
            finals.append(states)
        results = [np.concatenate(sequences, axis=1), *map(np.stack, zip(*finals, strict=True))]
        return [half.rounded(each) for each in results[: len(layer.tops)]]

    return run


def _linear(*matrices: Array, units: int = 4) -> Callable[..., Array]:
    """`start` plus each matrix times its vector. Whole fours of a gate's `units` use four accumulators."""
    filters, ends = Filters(np.concatenate(matrices, axis=1)[None]), np.cumsum([m.shape[1] for m in matrices])
    lanes = [unrolled(terms, 4) for terms in np.split(np.arange(ends[-1]), ends[:-1])]
    sums = [np.concatenate(parts) for parts in zip(*lanes, strict=True)]
    order = (sums[0], sums[3]), (sums[1], sums[2])
    is_left_over = np.arange(filters.outputs) % units >= units // 4 * 4

    def apply(start: Array, *vectors: Array) -> Array:
        x, start = half.rounded(np.concatenate(vectors)), half.rounded(start)
        result = filters.dot(x, start, order)
        return np.where(is_left_over, filters.dot(x, start), result) if units % 4 else result

    return apply


def _sigmoid(x: Array) -> Array:
    result: Array = 1 / (1 + np.exp(-x))
    return result


def _rnn(units: int, on_input: Array, bias: Array, on_state: Array) -> Cell:
    linear = _linear(on_input.reshape(units, -1), on_state.reshape(units, -1), units=units)
    return lambda x, hidden: [np.tanh(linear(bias, x, hidden))]


def _gru(units: int, on_input: Array, bias: Array, on_state: Array) -> Cell:
    on_input, on_state = on_input.reshape(3 * units, -1), on_state.reshape(3 * units, -1)
    gates = _linear(on_input[: 2 * units], on_state[: 2 * units], units=units)
    from_input, from_state = (_linear(each[2 * units :], units=units) for each in (on_input, on_state))
    input_bias, state_bias = half.rounded(bias[2 * units :]).reshape(2, units)

    def cell(x: Array, hidden: Array) -> Sequence[Array]:
        reset, update = _sigmoid(gates(bias[: 2 * units], x, hidden)).reshape(2, units)
        kept = half.multiply_add(half.rounded(reset), from_state(state_bias, hidden), input_bias)
        return [(1 - update) * np.tanh(from_input(kept, x)) + update * hidden]

    return cell


def _lstm(units: int, on_input: Array, bias: Array, on_state: Array, projection: Array | None = None) -> Cell:
    linear = _linear(on_input.reshape(4 * units, -1), on_state.reshape(4 * units, -1))

    def cell(x: Array, hidden: Array, memory: Array) -> Sequence[Array]:
        gates = linear(bias, x, hidden).reshape(4, units)
        admit, keep, show = _sigmoid(gates[:3])
        memory = keep * memory + admit * np.tanh(gates[3])
        hidden = show * np.tanh(memory)
        return hidden if projection is None else projection.reshape(-1, units) @ hidden, memory

    return cell
