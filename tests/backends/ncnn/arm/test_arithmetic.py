import numpy as np
import pytest

from npubench.quant.targets.ncnn_arm import half
from npubench.quant.targets.ncnn_arm.sums import Filters, total
from npubench.quant.targets.ncnn_arm.winograd import Winograd

from support.ncnn import normal


def test_rounding_is_numpy_s_for_any_layout():
    values = np.concatenate([normal(61) * scale for scale in (1e-7, 1, 4e4)]).reshape(3, 61)
    with np.errstate(over="ignore"):
        for view in (values, values.T, values[::-1, ::2]):
            np.testing.assert_array_equal(half.rounded(view), view.astype(np.float16))


def test_a_sum_stalls_once_its_terms_are_under_half_a_step():
    ones = np.ones((1, 4096), np.float32)
    terms = np.arange(4096)
    assert (total(ones).item(), total(ones, (terms[::2], terms[1::2])).item()) == (2048, 4096)


def test_a_partial_sum_overflows_though_the_whole_would_fit():
    assert total(np.float32([[6e4, 6e4, -6e4]])).item() == np.inf


@pytest.mark.parametrize(("rows", "outputs"), [(1, 1), (1, 100), (13, 8), (7, 19), (900, 40)])
def test_products_of_any_size_round_after_each_term(rows, outputs):
    # Multiples of 1/64 under 8 give sums that float32 holds exactly, so there is no double rounding.
    x, weights, bias = (
        np.round(normal(*shape) * 64) / 64 for shape in ((2, rows, 33), (2, outputs, 33), (outputs,))
    )
    expected = np.broadcast_to(bias, (2, rows, outputs))
    for term in range(33):
        expected = (expected + x[:, :, None, term].astype(float) * weights[:, None, :, term]).astype(
            np.float16
        )
    np.testing.assert_array_equal(Filters(weights).multiply(x, bias, threads=2), expected)


def test_filters_that_would_read_past_their_input_are_refused():
    with pytest.raises(ValueError, match="do not fit"):
        Filters(normal(1, 4, 6)).multiply(normal(3, 5))


@pytest.mark.parametrize(("inputs", "outputs"), [(16, 19), (136, 16), (136, 3)])
def test_winograd_convolves_across_its_bands_and_threads(inputs, outputs):
    x, weights, bias = (
        half.rounded(normal(121, 70, inputs)),
        normal(outputs, inputs, 3, 3) / 30,
        normal(outputs),
    )
    windows = np.lib.stride_tricks.sliding_window_view(x, (3, 3), (0, 1))
    expected = np.tensordot(windows, np.moveaxis(weights, 0, -1), 3) + bias
    alone, shared = (Winograd(weights, half.rounded(bias), threads)(x) for threads in (1, 2))
    np.testing.assert_array_equal(alone, shared)
    assert np.linalg.norm(alone - expected) < 0.03 * np.linalg.norm(expected)
