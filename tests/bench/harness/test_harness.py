import numpy as np
import pytest
from PIL import Image

import npubench
from npubench.bench.harness.lane import Lane
from npubench.errors import InputError
from npubench.models.builder import GraphBuilder
from npubench.reports.result import Result

from support import fakes
from support.graphs import save

pytestmark = pytest.mark.usefixtures("fake_backends")

QUICK = {"time_budget": 0.01, "threads": 1}
X = np.random.default_rng(0).random((20, 3, 8, 8), np.float32)


def codes(run):
    return {finding.code: finding for finding in run.findings}


@pytest.fixture(scope="module")
def mixed(doubling_model, tmp_path_factory):
    """One run in which every backend does something else."""
    folder = tmp_path_factory.mktemp("mixed")
    np.save(folder / "x.npy", X * 255)
    np.save(folder / "calib.npy", X)
    faults = {
        "a": "overflow",
        "b": "crash",
        "c": "flaky",
        "d": "unsupported",
        "e": "absent",
        "f": "transposed",
    }
    options = {f"fake-{letter}": {"fault": fault} for letter, fault in faults.items()}
    options["fake-a"]["bias"] = 0.5
    return npubench.run(
        doubling_model,
        input=folder / "x.npy",
        calib=folder / "calib.npy",
        backend="onnxruntime,fake",
        options=options,
        max_samples={"fake-a": 17},
        out=folder / "out",
        save_outputs=True,
        **QUICK,
    )


def test_each_failure_is_one_row_and_the_others_finish(mixed):
    assert [run.status for run in mixed.runs] == [
        "ok",
        "ok",
        "failed",
        "ok",
        "unsupported",
        "unavailable",
        "failed",
    ]
    assert mixed.runs[0].verdict == "reference"
    assert mixed.runs[5].message == "Install the driver."


def test_a_crash_is_explained_by_what_the_native_code_printed(mixed):
    assert "SIGSEGV" in mixed.runs[2].message
    assert "layer Foo does not exist" in mixed.runs[2].message


def test_an_output_of_the_wrong_shape_is_never_reshaped(mixed):
    assert "(8, 8, 3, 1)" in mixed.runs[6].message


def test_figures_are_those_of_the_outputs(mixed):
    (output,) = mixed.runs[1].outputs
    assert output.mse == pytest.approx(0.25, rel=1e-3)
    assert output.max_error == pytest.approx(0.5, rel=1e-3)
    assert [run.latency.kind for run in mixed.runs[:2]] == ["measured", "simulator"]


def test_a_backend_that_corrupts_each_third_call_is_broken(mixed):
    assert codes(mixed.runs[3])["unstable"].severity == "error"
    assert mixed.runs[3].verdict == "broken"
    assert "unstable" not in codes(mixed.runs[1])


def test_a_held_backend_says_so(mixed):
    assert (mixed.runs[0].samples, mixed.runs[1].samples) == (20, 17)
    assert "17 of 20" in codes(mixed.runs[1])["fewer-samples"].message


def test_overflows_are_counted_by_layer_over_the_samples(mixed):
    assert mixed.runs[1].overflows == {"double": 34}
    assert codes(mixed.runs[1])["overflow"].layers == ("double",)


def test_data_outside_the_calibrated_range_is_reported_where_it_matters(mixed):
    assert "range-drift" in codes(mixed.runs[1])
    assert "range-drift" not in codes(mixed.runs[0])


def test_outputs_are_saved_for_the_backends_that_ran(mixed):
    saved = mixed.folder / "outputs"
    assert sorted(path.stem for path in saved.iterdir()) == ["fake-a", "fake-c", "onnxruntime"]
    np.testing.assert_array_equal(np.load(saved / "onnxruntime.npz")["y"], X * 255 * 2)
    assert np.load(saved / "fake-a.npz")["y"].shape == (17, 3, 8, 8)


def test_the_file_and_the_frame_hold_the_result(mixed):
    assert Result.model_validate_json((mixed.folder / "result.json").read_bytes()).runs == mixed.runs
    frame = mixed.to_frame().set_index("backend")
    assert frame.loc["fake-a", "mse"] == mixed.runs[1].outputs[0].mse
    assert frame.loc["fake-b", "status"] == "failed"


def test_each_backend_gets_its_own_state_back_and_a_second_run_compiles_nothing(tmp_path):
    builder = GraphBuilder()
    doubled = builder.add("Mul", builder.input("x", (1, 3, 8, 8)), np.float32(2))
    builder.add("Add", doubled, builder.input("state", (1, 3, 8, 8)), output="y")
    builder.add("Identity", "y", output="next")
    model = save(builder.finish(["y", "next"]), tmp_path / "sum.onnx")
    np.savez(tmp_path / "x.npz", x=X[:4])
    work = {"input": tmp_path / "x.npz", "state": {"state": "next"}, "options": {"fake-a": {"bias": 1}}}

    first, second = (npubench.run(model, backend="fake-a", **work, **QUICK).runs[0] for _ in range(2))

    assert [frame.mse for frame in first.outputs[0].frames] == pytest.approx([1, 4, 9, 16], rel=1e-5)
    assert (first.cost.cached, second.cost.cached) == (False, True)
    assert second.outputs == first.outputs


def test_error_is_split_for_a_backend_that_decodes_and_images_are_written(doubling_model, tmp_path):
    Image.new("RGB", (8, 8), (51, 51, 51)).save(tmp_path / "grey.png")
    result = npubench.run(
        doubling_model,
        input=tmp_path / "grey.png",
        task="picture",
        value_range=(0, 2),
        backend="fake-a",
        options={"fake-a": {"fault": "decodes", "bias": 0.2}},
        out=tmp_path / "out",
        **QUICK,
    )
    (run,) = result.runs
    assert run.outputs[0].split.preprocessing_mse == pytest.approx((1.0 - 0.4) ** 2)
    assert run.outputs[0].split.arithmetic_mse == pytest.approx(0.2**2)
    assert run.latency.stage_ms == {"decode": 1.0, "execute": 2.0}
    assert run.task_metrics[0].value == pytest.approx(-20 * np.log10(0.4))
    assert Image.open(result.folder / run.files["picture"]).getpixel((0, 0)) == (153, 153, 153)
    assert Image.open(result.folder / run.files["reference_picture"]).getpixel((0, 0)) == (51, 51, 51)
    assert "data:image" in (result.folder / "report.html").read_text()


def test_onnxruntime_is_scored_too_against_another_reference(doubling_model, tmp_path):
    builder = GraphBuilder()
    builder.add("Relu", builder.input("x", (1, 3, 8, 8)), output="y")
    reference = save(builder.finish(["y"]), tmp_path / "original.onnx")
    np.save(tmp_path / "x.npy", X[:2])
    (run,) = npubench.run(
        doubling_model, reference=reference, input=tmp_path / "x.npy", backend="onnxruntime", **QUICK
    ).runs
    assert (run.outputs[0].sqnr_db, run.verdict) == (pytest.approx(0), "broken")


def test_bad_input_found_by_a_compiler_ends_the_run_and_leaves_no_folder(doubling_model, tmp_path):
    with pytest.raises(InputError, match="fake-a: The table is empty"):
        npubench.run(
            doubling_model, backend="fake-a", options={"fake": {"fault": "refuse"}}, out=tmp_path / "o"
        )
    assert not (tmp_path / "o").exists()


def test_the_others_finish_when_the_reference_s_worker_dies(doubling_model, tmp_path, monkeypatch):
    take_turn = Lane.take_turn

    def dying(lane, seconds):
        if lane.backend == "onnxruntime":
            lane.worker.call(fakes.die)
        take_turn(lane, seconds)

    monkeypatch.setattr(Lane, "take_turn", dying)
    np.save(tmp_path / "x.npy", X[:2])
    runs = npubench.run(doubling_model, input=tmp_path / "x.npy", backend="onnxruntime,fake-a", **QUICK).runs
    assert [(run.status, run.verdict) for run in runs] == [("failed", None), ("ok", "match")]
    assert "SIGKILL" in runs[0].message


def test_a_sample_that_the_float_model_refuses_is_bad_input(tmp_path):
    builder = GraphBuilder()
    builder.add("Gather", np.float32([1, 2]), builder.input("id", (1,), np.int64), name="lookup", output="y")
    model = save(builder.finish(["y"]), tmp_path / "table.onnx")
    np.save(tmp_path / "ids.npy", np.array([[1], [7]]))
    with pytest.raises(InputError, match="lookup"):
        npubench.run(model, input=tmp_path / "ids.npy", backend="onnxruntime", **QUICK)


@pytest.mark.parametrize("samples", [1, 3])
def test_a_slow_backend_repeats_only_one_inference(samples, doubling_model, tmp_path):
    options = {"checker": {"seconds": 0.11, "diary": str(tmp_path / "diary")}}
    (run,) = npubench.run(doubling_model, input=X[:samples], backend="checker", options=options, **QUICK).runs
    assert len((tmp_path / "diary").read_text().splitlines()) == samples + 1
    assert (run.latency.runs, run.samples, run.verdict) == (samples, samples, "match")
    assert ("one timed run" in codes(run)["few-runs"].message) == (samples == 1)


def test_a_cached_artifact_serves_only_the_samples_that_its_check_read(doubling_model):
    def run(data):
        return npubench.run(doubling_model, input=data, backend="checker", **QUICK).runs[0]

    assert run(X[:2]).status == "ok"
    assert run(X[:3]).cost.cached
    assert run(-X[:2]).status == "unsupported"


def test_peak_memory_holds_neither_the_compiler_s_nor_the_harness_s(doubling_model):
    ballast = np.ones(25_000_000)
    cold, warm = (
        npubench.run(doubling_model, input=X[5:6], backend="checker", **QUICK).runs[0].cost for _ in range(2)
    )
    assert (cold.cached, warm.cached) == (False, True)
    assert max(cold.peak_memory_bytes, warm.peak_memory_bytes) < ballast.nbytes * 0.75


def test_aipp_without_images_is_bad_input(doubling_model, tmp_path):
    aipp = tmp_path / "aipp.cfg"
    aipp.write_text(
        "aipp_op { aipp_mode: static input_format: RGB888_U8 src_image_size_w: 8 src_image_size_h: 8 }"
    )
    with pytest.raises(InputError, match=r"ascend: .* take pictures"):
        npubench.run(
            doubling_model, input=X[:1], backend="ascend", options={"ascend": {"insert_op_conf": aipp}}
        )
