import numpy as np

from npubench.models.builder import GraphBuilder
from npubench.models.executor import Executor
from npubench.quant.core.expression import Expr

LAST, FIRST = [0, 2, 3, 1], [0, 3, 1, 2]


def evaluate(formula, *arrays):
    builder, feeds = GraphBuilder(), {f"x{index}": array for index, array in enumerate(arrays)}
    operands = [Expr(builder, builder.input(name, x.shape), x.dtype) for name, x in feeds.items()]
    graph = builder.finish([formula(*operands).name])
    (result,) = Executor(graph, 1).run(feeds).values()
    return result, sum(node.op == "Transpose" for node in graph.nodes)


def values(*shape):
    return np.arange(np.prod(shape), dtype=np.float32).reshape(shape)


def test_transposes_cancel_across_elementwise_arithmetic():
    def formula(a, b):
        return ((a.transpose(FIRST) * 0.5).floor() + b.transpose(FIRST)).cast(np.int32).transpose(LAST)

    x = values(1, 2, 3, 4)
    result, transposes = evaluate(formula, x, x)
    np.testing.assert_array_equal(result, x // 2 + x)
    assert transposes == 0


def test_an_operand_with_axes_meets_the_transposed_tensor():
    x, gains = values(1, 3, 3, 3), values(3, 1, 1)
    result, _ = evaluate(lambda a, b: a.transpose(FIRST) * gains + b, x, x)
    np.testing.assert_array_equal(result, x.transpose(FIRST) * gains + x)


def test_a_residual_is_transposed_once_to_meet_its_branch():
    def formula(branch, residual):
        branch = branch.transpose(FIRST)
        return (residual.stored_like(branch) + branch).transpose(LAST)

    branch, residual = values(1, 2, 3, 4), values(1, 4, 2, 3)
    result, transposes = evaluate(formula, branch, residual)
    np.testing.assert_array_equal(result, residual.transpose(LAST) + branch)
    assert transposes == 1
