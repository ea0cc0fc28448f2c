import numpy as np
import pytest

from npubench.models.builder import GraphBuilder
from npubench.models.executor import Executor
from npubench.models.serde import infer_specs
from npubench.quant.core.layers import regroup_transposed
from npubench.quant.core.params import QuantParams, QuantScheme
from npubench.quant.core.program import QuantizedPort


def test_scale_and_zero_point_mean_what_they_do_in_onnx():
    stored = QuantParams.covering(-1, 3, QuantScheme("asymmetric"), 8, signed=False)
    assert (stored.scale, stored.zero_point) == (pytest.approx(4 / 255), 64)
    builder, levels = GraphBuilder(), np.arange(256, dtype=np.uint8)
    q = builder.input("q", (256,), np.uint8)
    real = builder.add("DequantizeLinear", q, stored.scale, np.uint8(stored.zero_point))
    wanted = Executor(infer_specs(builder.finish([real])), 1).run({"q": levels})[real]
    np.testing.assert_array_equal(stored.dequantize(levels), wanted)
    for each in (stored, QuantParams(stored.scale, 64, 8, signed=False)):
        np.testing.assert_array_equal(each.quantize(wanted), levels)


def test_a_stated_reciprocal_keeps_its_last_bit_and_is_what_files_hold():
    candidates = np.linspace(100, 127, 50, dtype=np.float32)
    reciprocal = candidates[1 / (1 / candidates) != candidates][0]
    port = QuantizedPort("x", (1,), "float32", "int8", QuantParams.from_reciprocal(reciprocal, 5, 8, True))
    saved = port.to_json()
    assert (saved["format"]["scale"], saved["format"]["zero"]) == (reciprocal, 5)
    assert port.format.zero_point == -5
    assert QuantizedPort.from_json(saved) == port


def test_regrouping_transposed_weights_is_its_own_inverse():
    weight = np.arange(6 * 2 * 3).reshape(6, 2, 3)
    regrouped = regroup_transposed(weight, 2)
    assert regrouped.shape == (4, 3, 3)
    np.testing.assert_array_equal(regrouped[3, 0], weight[3, 1])
    np.testing.assert_array_equal(regroup_transposed(regrouped, 2), weight)
