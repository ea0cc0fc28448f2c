import numpy as np
import pytest

from npubench.errors import InputError, UnsupportedError
from npubench.quant.cost.device import device_names, load_device
from npubench.quant.cost.estimate import NpuCostModel, estimate
from npubench.quant.targets.ascend.soc import SOCS, find_soc

from support.costs import chain, conv, network, ones

P3 = "Ascend310P3"


def layer(result, name):
    return next(each for each in result.layers if each.name == name)


def spread(result):
    return result.high_ms / result.low_ms


def one_conv(channels, filters, side=64, size=3, device=P3, **attributes):
    shape = (1, channels, side, side)
    graph = network(lambda net, x: conv(net, x, channels, filters, size, "conv", **attributes), shape)
    return layer(estimate(graph, device), "conv")


@pytest.mark.parametrize("device", sorted({*device_names(), *SOCS}))
def test_layers_add_up_and_never_beat_the_hardware(device):
    result, chip = estimate(chain(256, 64), device), load_device(device)
    peak = chip.hardware.cores * chip.hardware.mhz * 1e3 * chip.hardware.matrix_macs[chip.precision]
    assert result.device == device
    assert result.ms == pytest.approx(sum(each.ms for each in result.layers))
    assert result.low_ms < result.ms < result.high_ms
    assert result.ms > result.macs / peak
    assert result.ms > result.ddr_bytes / chip.hardware.ddr_gb_per_s / 1e6


def test_totals():
    result, tensor = estimate(chain(64, 32, 3), P3), 64 * 32 * 32 * 2
    assert result.macs == 3 * 64 * 64 * 9 * 32 * 32
    assert result.weight_bytes == 3 * 64 * 64 * 9 * 2
    assert result.peak_activation_bytes == 2 * tensor
    assert result.ddr_bytes == result.weight_bytes + 2 * tensor


def test_a_skip_connection_stays_alive():
    def body(net, x):
        return net.add("Add", conv(net, conv(net, conv(net, x, 32, 32), 32, 32), 32, 32), x)

    assert estimate(network(body), P3).peak_activation_bytes == 3 * 32 * 16 * 16 * 2


def test_activations_reach_ddr_only_past_the_buffer():
    weights = 64 * 64 * 9 * 2
    assert one_conv(64, 64, 64).ddr_bytes == weights
    assert one_conv(64, 64, 512).ddr_bytes == weights + (64 - 16) * 2**20


def test_channels_are_padded_to_whole_tiles():
    full, over, twice = (one_conv(64, filters).parts_ms["matrix"] for filters in (16, 17, 32))
    assert over == twice == pytest.approx(2 * full)


def test_what_bounds_a_layer():
    wide = network(lambda net, x: net.add("MatMul", x, ones(2048, 2048), name="wide"), (1, 2048))
    assert layer(estimate(wide, P3), "wide").bound == "memory"
    assert one_conv(256, 256).bound == "matrix"
    assert one_conv(16, 16, 2).bound == "launch"


def test_a_depthwise_mac_costs_more_than_a_dense_one():
    dense, depthwise = one_conv(64, 64), one_conv(64, 64, group=64)
    assert depthwise.ms / depthwise.macs > 16 * dense.ms / dense.macs


def test_silu_and_a_residual_join_their_convolution():
    def body(net, x):
        y = conv(net, x, 32, 32, name="conv")
        y = net.add("Mul", y, net.add("Sigmoid", y, name="gate"), name="mul")
        return net.add("Add", y, x, name="add")

    layers = [each.nodes for each in estimate(network(body), P3).layers if each.nodes]
    assert layers == [("conv", "gate", "mul", "add")]


@pytest.mark.parametrize(
    ("device", "channels", "converts"), [(P3, 16, False), (P3, 12, True), ("CixP1", 12, False)]
)
def test_a_concat_through_a_block_needs_conversions(device, channels, converts):
    graph = network(lambda net, x: net.add("Concat", conv(net, x, 32, channels), x, axis=1, name="join"))
    assert (layer(estimate(graph, device), "join").parts_ms["layout"] > 0) == converts


def test_only_small_channel_makes_the_first_convolution_cheaper():
    graph = network(lambda net, x: conv(net, x, 3, 64, 7, "conv"), (1, 3, 224, 224))
    plain, default, fed = (
        layer(NpuCostModel(graph, load_device(P3), None, *flags).estimate(), "conv").parts_ms["matrix"]
        for flags in ((False, False), (True, False), (True, True))
    )
    assert default == plain
    assert fed < plain / 3


def test_raising_a_layer_costs_it_and_its_reader_alone():
    graph = chain()
    base, wide, wider = (estimate(graph, "CixP1", {"conv1": x}) for x in ("int8", "int16", "float32"))
    assert base.ms < wide.ms < wider.ms
    changed = [old.name for old, new in zip(base.layers, wide.layers, strict=True) if old.ms != new.ms]
    assert changed == ["conv1", "conv2"]
    assert "lacks the precision of conv1" in wider.caveats[-1]


def test_a_familiar_model_has_no_caveat():
    for device in ("Ascend310", P3):
        result = estimate(chain(128, 56), device)
        assert result.caveats == []
        assert spread(result) <= 2.5


@pytest.mark.parametrize(
    ("device", "words"),
    [
        ("Ascend310B4", "no published"),
        ("SS928", "no published"),
        ("Ascend310P1", "no published"),
        ("CixP1", "only 11"),
    ],
)
def test_a_device_with_few_timings_says_so(device, words):
    result = estimate(chain(256, 56), device)
    assert words in result.caveats[0]
    assert spread(result) > 4


@pytest.mark.parametrize(
    ("graph", "words"),
    [
        (chain(16, 8), "G MACs"),
        (chain(128, 56, batch=4), "batch of 4"),
        (
            network(lambda net, x: net.add("Softmax", net.add("MatMul", x, ones(32, 4096))), (1024, 32)),
            "Softmax",
        ),
        (network(lambda net, x: net.add("Neg", net.add("NonZero", conv(net, x, 32, 32)))), "NonZero"),
    ],
)
def test_an_unfamiliar_model_says_so(graph, words):
    result = estimate(graph, P3)
    assert words in " ".join(result.caveats)
    assert spread(result) > 4


def test_a_model_that_is_unfamiliar_in_two_ways_says_so_once():
    graph = network(lambda net, x: net.add("Softmax", x), (1024, 4096))
    (caveat,) = estimate(graph, P3).caveats
    assert caveat.startswith(
        "This model is unlike those fitted: they spend little time in Softmax; they have"
    )


def test_instance_norm_is_suspect_on_the_310_alone():
    def body(net, x):
        return net.add("InstanceNormalization", conv(net, x, 256, 256), ones(256), ones(256))

    graph = network(body, (1, 256, 32, 32))
    suspect = estimate(graph, "Ascend310")
    assert "InstanceNormalization" in suspect.caveats[0]
    assert suspect.high_ms > 4.5 * suspect.ms
    assert estimate(graph, P3).caveats == []


def test_quantized_weights_and_lookup_tables_are_weights():
    def dequantized(net, x):
        weight = net.add("DequantizeLinear", np.ones((32, 32, 1, 1), np.int8), np.float32(1))
        return net.add("Conv", x, weight, name="conv")

    assert layer(estimate(network(dequantized), "CixP1"), "conv").weight_bytes == 32 * 32
    lookup = network(
        lambda net, x: net.add("Gather", ones(5000, 64), net.cast(x, np.int64), name="table"), (1, 4)
    )
    table = layer(estimate(lookup, P3), "table")
    assert (table.weight_bytes, table.ddr_bytes) == (5000 * 64 * 2, 4 * 64 * 2)


def test_device_spellings_and_mistakes(tmp_path):
    assert [load_device(x).name for x in ("310p3", "cix-p1", "sd3403")] == [P3, "CixP1", "SS928"]
    (tmp_path / "other.json").write_text('{"name": "x"}')
    for name, words in [
        ("Ascend910", "Choose from"),
        (tmp_path / "no.json", "Cannot read"),
        (tmp_path / "other.json", "not a device"),
    ]:
        with pytest.raises(InputError, match=words):
            load_device(name)


@pytest.mark.parametrize(
    "after",
    [
        lambda net, x: net.add("Mul", x, net.add("Sigmoid", x)),
        lambda net, x: net.add("Pow", x, np.float32(2)),
    ],
)
def test_a_shape_that_depends_on_the_data_is_left_out_and_named(after):
    def body(net, x):
        return after(net, net.add("Cast", net.add("NonZero", x, name="pick"), to=1))

    result = estimate(network(body, (1, 16)), P3)
    assert 0 < result.ms < 1
    assert any("The sizes in pick" in caveat for caveat in result.caveats)


def test_a_product_whose_size_depends_on_the_data_gets_no_estimate():
    def body(net, x):
        return net.add("MatMul", ones(3, 2), net.add("Cast", net.add("NonZero", x), to=1), name="decoder")

    with pytest.raises(UnsupportedError, match="work of decoder depends on the data"):
        estimate(network(body, (1, 16)), P3)


@pytest.mark.parametrize("name", [*SOCS, *(name.removeprefix("Ascend") for name in SOCS), "710", "SD3403"])
def test_a_soc_and_its_device_answer_to_the_same_names(name):
    assert load_device(name).chip == find_soc(name).name
