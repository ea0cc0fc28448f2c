import os
import platform
import subprocess
import sys

import ncnn
import numpy as np
import pytest

from npubench.backends.ncnn.binding import WEIGHTS
from npubench.errors import InputError
from npubench.models.executor import Executor

from support.ncnn import assert_computes, codes, compile_graph, conv, cpu, gpu, graph_of, normal, run_once

ABS = graph_of(lambda b, x: b.add("Abs", x), (1, 3, 4, 4))
PIXELS = {"x": np.full((1, 3, 4, 4), 142 / 255, np.float32)}


def test_strided_float64_input_is_read_right_and_left_alone(tmp_path):
    view = -np.arange(48.0).reshape(1, 4, 4, 3).transpose(0, 3, 1, 2)
    packed = np.ascontiguousarray(view, np.float32)
    artifact = compile_graph(cpu(), ABS, tmp_path)
    for value in (view, packed):
        (result,) = run_once(cpu(), artifact, {"x": value}).values()
        np.testing.assert_array_equal(result, -view)
    np.testing.assert_array_equal(packed, view)


def test_fp16_weights_shrink_the_file_and_move_the_result(tmp_path):
    graph, feeds = graph_of(conv), {"x": normal(1, 4, 6, 8)}
    full, half = (compile_graph(cpu(fp16_weights=flag), graph, tmp_path) for flag in (False, True))
    assert [each.facts["precision"]["fp16_weights"] for each in (full, half)] == [False, True]
    assert (full.folder / WEIGHTS).stat().st_size - (half.folder / WEIGHTS).stat().st_size == 2 * 4 * 4 * 9
    (exact,), (rounded,) = (run_once(cpu(), each, feeds).values() for each in (full, half))
    assert 1e-4 < np.abs(exact - rounded).max() < 2e-2


@pytest.mark.skipif(platform.machine() != "x86_64", reason="Arm CPUs do have fp16 storage")
def test_a_flag_without_effect_is_recorded_as_off(tmp_path):
    artifact = compile_graph(cpu(fp16_storage=True, bf16_storage=True), graph_of(conv), tmp_path)
    precision = artifact.facts["precision"]
    assert (precision["fp16_storage"], precision["bf16_storage"]) == (False, True)
    assert codes(artifact) == ["flag-ignored"]


@pytest.mark.parametrize("half", [False, True])
def test_the_gpu_rounds_a_pass_through_only_when_asked(half, tmp_path):
    backend = gpu(fp16_packed=half, fp16_storage=half)
    artifact = compile_graph(backend, ABS, tmp_path)
    assert artifact.facts["precision"]["fp16_packed"] == half
    (result,) = run_once(backend, artifact, PIXELS).values()
    np.testing.assert_array_equal(result, PIXELS["x"].astype(np.float16) if half else PIXELS["x"])


def test_layers_that_leave_the_gpu_are_named(tmp_path):
    backend = gpu()
    graph = graph_of(
        lambda b, x: b.add("Add", x, b.add("Gather", normal(9, 4), b.input("ids", (1, 2), np.int64))),
        (1, 2, 4),
    )
    artifact = compile_graph(backend, graph, tmp_path)
    assert artifact.facts["cpu_layers"] == ["embed_0 (Embed)"]
    assert codes(artifact) == ["cpu-fallback"]
    assert_computes(backend, artifact, graph, {"x": normal(1, 2, 4), "ids": np.array([[8, 3]])})


def test_software_vulkan_is_labelled():
    facts = gpu().probe()
    is_software = any(name in facts["device"] for name in ("llvmpipe", "SwiftShader"))
    assert facts["software"] == is_software == ("software" in facts["device"])


def test_an_unknown_device_lists_the_real_ones():
    gpu()
    with pytest.raises(InputError, match=f"no Vulkan device {ncnn.get_gpu_count()}. Choose from 0: "):
        gpu(device=ncnn.get_gpu_count())


def test_no_vulkan_driver_says_what_to_install(tmp_path):
    program = "from npubench.backends.ncnn.backend import *; NcnnGpuBackend(NcnnGpuOptions(), 1).probe()"
    nowhere = dict.fromkeys(["VK_DRIVER_FILES", "VK_ICD_FILENAMES"], str(tmp_path / "none.json"))
    process = subprocess.run(
        [sys.executable, "-c", program], env=os.environ | nowhere, capture_output=True, text=True
    )
    assert "UnavailableError: No Vulkan device" in process.stderr
    assert "mesa-vulkan-drivers" in process.stderr


def test_taps_are_the_stored_tensors_and_change_nothing(tmp_path):
    def body(b, x):
        hidden = b.add("Relu", conv(b, x, output="fused away"), output="hidden")
        gate = b.add("Sigmoid", b.add("GlobalAveragePool", hidden, output="pooled"), output="gate")
        # Random input never reaches these limits, so both sides of the Clip look alike.
        limited = b.add(
            "Clip",
            b.add("Mul", hidden, gate, output="gated"),
            np.float32(-99),
            np.float32(99),
            output="limited",
        )
        return conv(b, limited, output="y")

    graph, feeds = graph_of(body, (2, 4, 6, 8)), {"x": 30 * normal(2, 4, 6, 8)}
    stored = ["hidden", "pooled", "gate", "gated", "limited"]
    artifact = compile_graph(cpu(), graph, tmp_path)
    seen = cpu().inspect(artifact, ["x", "fused away", *stored]).run(feeds).tensors
    assert set(seen) == {"x", "y", *stored}
    np.testing.assert_array_equal(seen["y"], run_once(cpu(), artifact, feeds)["y"])
    for name, expected in Executor(graph.subgraph(stored), 1).run(feeds).items():
        np.testing.assert_allclose(seen[name], expected, atol=1e-3, strict=True)


def test_a_sibling_s_conversion_serves_only_the_same_weights_and_brings_none_of_its_flags(tmp_path):
    graph = graph_of(conv)
    sibling = compile_graph(cpu(fp16_packed=True), graph, tmp_path)
    assert codes(sibling) == ["flag-ignored"]
    assert cpu(fp16_weights=True).adapt(sibling, tmp_path / "half") is None
    adapted = cpu().adapt(sibling, tmp_path / "full")
    assert codes(adapted) == []
    assert_computes(cpu(), adapted, graph)
