import numpy as np

from npubench.models.builder import GraphBuilder


def test_only_constants_of_one_type_shape_and_value_are_shared():
    builder = GraphBuilder(sharing=True)
    values = [np.float32(0), np.float32(-0.0), np.int32(0), np.zeros(1, np.float32), np.float32(1)]
    names = [builder.constant(value) for value in values]
    assert len(set(names)) == len(values)
    assert [builder.constant(value) for value in values] == names
    assert builder.constant(np.float32(0), "named") == "named"


def test_constants_stay_apart_by_default():
    builder = GraphBuilder()
    assert builder.constant(np.float32(0)) != builder.constant(np.float32(0))
