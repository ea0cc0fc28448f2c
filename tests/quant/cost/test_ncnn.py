"""ncnn's cost model, on .param files whose work is easy to count."""

import ncnn
import pytest

from npubench.errors import InputError
from npubench.quant.cost.device import load_device
from npubench.quant.cost.ncnn.device import board_cpu, board_device, board_files, load_ncnn_device
from npubench.quant.cost.ncnn.estimate import NcnnCostModel
from npubench.quant.cost.ncnn.layers import CONVOLUTIONS, RECURRENT, SCALAR, VULKAN
from npubench.quant.targets.ncnn.masks import NcnnFlags
from npubench.quant.targets.ncnn.param import parse_layers

CONV = "Convolution 0=64 1=3 4=1 6=36864"
MAP = (1, 64, 56, 56)


def estimate(*layers, device="RaspberryPi5-CPU", threads=None, **flags):
    """A chain of layers that each keep the shape `MAP`."""
    lines = ["7767517", f"{len(layers) + 1} {len(layers) + 1}", "Input in 0 1 b0"]
    for index, layer in enumerate(layers):
        kind, _, settings = layer.partition(" ")
        lines.append(f"{kind} layer{index} 1 1 b{index} b{index + 1} {settings}")
    shapes = {f"b{index}": MAP for index in range(len(layers) + 1)}
    parsed = parse_layers("\n".join(lines))
    return NcnnCostModel(parsed, shapes, load_ncnn_device(device), threads, NcnnFlags(**flags)).estimate()


def said(result):
    return " ".join(result.caveats)


@pytest.mark.parametrize(
    ("board", "cores", "fp16", "gpu"),
    [
        ("OrionO6", 8, True, "OrionO6-GPU"),
        ("orion-o6-gpu", 8, True, "OrionO6-GPU"),
        ("Raspberry Pi 4", 4, False, None),
        ("RaspberryPi5", 4, True, "RaspberryPi5-GPU"),
        ("RK3588-CPU", 4, True, "RK3588-GPU"),
        ("rk3568", 4, True, None),
    ],
)
def test_boards(board, cores, fp16, gpu):
    cpu, found = board_cpu(board), board_device(board, gpu=True)
    assert (cpu.is_gpu, cpu.big_cores, cpu.fp16, found and found.name) == (False, cores, fp16, gpu)
    assert found is None or found.host == cpu
    assert board_files(board) == []


def test_a_device_file_serves_only_its_own_cost_model(tmp_path):
    load_device("CixP1").write(tmp_path / "npu.json")
    load_ncnn_device("RK3588-GPU").write(tmp_path / "gpu.json")
    assert board_cpu(str(tmp_path / "gpu.json")) == board_cpu("RK3588")
    with pytest.raises(InputError, match="not a device file for ncnn"):
        board_cpu(tmp_path / "npu.json")
    with pytest.raises(InputError, match="not a device file for an NPU"):
        load_device(tmp_path / "gpu.json")
    with pytest.raises(InputError, match="Choose from OrionO6, RK3568"):
        board_cpu("Jetson")


def test_the_layers_with_a_vulkan_version_are_those_of_the_installed_ncnn():
    tables = (VULKAN, CONVOLUTIONS, RECURRENT, SCALAR, {"MatMul"})
    kinds = set().union(*tables) - {"Input"}
    assert {kind for kind in kinds if ncnn.create_layer(kind).support_vulkan} == VULKAN - {"Input"}


def test_layers_add_up():
    result = estimate(CONV, "ReLU", CONV)
    assert result.macs == 2 * 36864 * 56 * 56
    assert (result.weight_bytes, result.peak_activation_bytes) == (2 * 36864 * 2, 2 * 64 * 56 * 56 * 2)
    assert result.ms == pytest.approx(sum(sum(layer.parts_ms.values()) for layer in result.layers))
    assert result.low_ms < result.ms < result.high_ms
    assert (result.threads, result.caveats) == (4, [])


def test_the_thread_count_is_judged_against_the_timings():
    one, default, twelve = (estimate(*[CONV] * 4, device="OrionO6", threads=n) for n in (1, None, 12))
    assert default.threads == 8
    assert default.ms < one.ms < twelve.ms
    assert "With 8 threads, ncnn's default" in said(twelve)
    assert "No timing with 8 threads" in said(default)
    assert default.high_ms / default.ms == pytest.approx(1.5 * one.high_ms / one.ms)
    assert "far slower" in said(estimate(CONV, threads=8))


@pytest.mark.parametrize(
    ("flags", "mask", "words"),
    [
        ({"fp16_storage": False}, 2, "float32 is scaled"),
        ({"fp16_arithmetic": False}, 1, "float32 is scaled"),
        ({"winograd": False}, 64, "Winograd on"),
    ],
)
def test_a_flag_or_its_mask_costs_time_and_widens_the_range(flags, mask, words):
    usual, flagged = estimate(CONV), estimate(CONV, **flags)
    masked, keys = estimate(f"{CONV} 31={mask}"), ("device", "ms", "low_ms", "high_ms", "caveats", "threads")
    assert [getattr(masked, key) for key in keys] == [getattr(flagged, key) for key in keys]
    assert flagged.ms > usual.ms
    assert flagged.high_ms / flagged.ms > 1.4 * usual.high_ms / usual.ms
    assert words in said(flagged)


def test_a_cortex_a72_ignores_the_fp16_flags():
    usual = estimate(CONV, device="RaspberryPi4")
    assert usual == estimate(CONV, device="RaspberryPi4", fp16_storage=False)
    assert usual.layers[0].precision == "float32"


def test_int8_is_fitted_on_a_cpu_and_not_on_a_gpu():
    layer = "Convolution 0=64 1=1 6=4096 8=2"
    on_cpu = estimate(*[layer] * 4)
    assert (on_cpu.layers[0].precision, on_cpu.weight_bytes, on_cpu.caveats) == ("int8", 4 * 4096, [])
    assert "int8 is scaled" in said(estimate(layer, device="OrionO6-GPU"))


@pytest.mark.parametrize("layer", ["CumulativeSum", "ReLU 31=16"])
def test_a_layer_without_vulkan_runs_on_the_cpu_and_stalls_the_gpu(layer):
    whole, broken = (estimate(CONV, middle, CONV, device="OrionO6-GPU") for middle in ("ReLU", layer))
    assert broken.layers[1].bound == "CPU"
    assert broken.layers[1].ms == pytest.approx(estimate(layer, device="OrionO6-CPU").ms)
    assert broken.layers[0].ms > whole.layers[0].ms
    assert "1 of 3 layers count as run on the CPU" in said(broken)
    assert "CPU" not in said(whole)


@pytest.mark.parametrize(
    ("layer", "words"),
    [
        ("GridSample", "one pass over the data of GridSample"),
        ("Deconvolution 0=64 1=3 4=1 6=36864", "little time in Deconvolution"),
        ("Convolution 0=64 1=3 2=2 4=2 6=36864", "little time in Convolution (dilated)"),
    ],
)
def test_unfamiliar_layers_are_named(layer, words):
    assert words in said(estimate(CONV, layer))
