import pytest

from npubench.quant.core.work import multiply_accumulates

from support.costs import network, ones

CASES = {
    "conv": ((2, 6, 9, 9), "Conv", [ones(8, 3, 3, 3)], {"group": 2, "strides": [2, 2]}, 2 * 8 * 16 * 27),
    "conv1d": ((1, 4, 10), "Conv", [ones(5, 4, 3)], {}, 5 * 8 * 12),
    "transposed": ((1, 4, 5, 5), "ConvTranspose", [ones(4, 3, 2, 2)], {"strides": [2, 2]}, 100 * 12),
    "gemm": ((7, 3), "Gemm", [ones(5, 7)], {"transA": 1, "transB": 1}, 3 * 5 * 7),
    "shared": ((2, 3, 4), "MatMul", [ones(4, 5)], {}, 120),
    "batched": ((2, 3, 4), "MatMul", [ones(2, 4, 5)], {}, 120),
    "vector": ((3, 4), "MatMul", [ones(4)], {}, 12),
    "einsum": ((2, 3, 4), "Einsum", [ones(2, 5, 4)], {"equation": "bik,bjk->bij"}, 120),
    "ellipsis": ((2, 6, 3, 4), "Einsum", [ones(4, 5)], {"equation": "...ik,kj->...ij"}, 720),
    "lstm": ((6, 2, 3), "LSTM", [ones(1, 16, 3), ones(1, 16, 4)], {"hidden_size": 4}, 12 * 16 * 7),
    "relu": ((3, 4), "Relu", [], {}, 0),
}


@pytest.mark.parametrize(("shape", "op", "weights", "attributes", "macs"), CASES.values(), ids=CASES)
def test_macs(shape, op, weights, attributes, macs):
    graph = network(lambda net, x: net.add(op, x, *weights, **attributes), shape)
    assert multiply_accumulates(graph.nodes[0], graph) == macs
