from pathlib import Path

import click
import pytest

from npubench.bench.cli.options.backend import backend_options
from npubench.bench.cli.options.workload import workload_options
from npubench.bench.workload import resolve_workload
from npubench.errors import InputError

from support.commands import bench


@click.command()
@workload_options
def resolve(target, **options):
    return resolve_workload(target, **options)


def resolved(line):
    return resolve.main(["m.onnx", *line.split()], standalone_mode=False)


def test_flags_become_a_workload():
    workload = resolved(
        "--input images:0=photos --input b=b.npy --calib c.npz --shape images:0=1,3,8,8 --state h=/head/z "
        "--pin style=0,1 --task picture --value-range -1,1 --mean 127.5 --scale 255 --channels BGR"
    )
    assert workload.input.path == {"images:0": Path.cwd() / "photos", "b": Path.cwd() / "b.npy"}
    assert workload.calib.path == Path.cwd() / "c.npz"
    assert (workload.shape, workload.state) == ({"images:0": (1, 3, 8, 8)}, {"h": "/head/z"})
    assert (workload.pin, workload.task.value_range) == ({"style": [0, 1]}, (-1, 1))
    assert (workload.preprocess.mean, workload.preprocess.channels) == ((127.5,), "bgr")


def test_flags_left_out_override_nothing():
    assert resolved("").model_fields_set == {"model"}


def test_a_path_may_hold_an_equals_sign(tmp_path):
    (tmp_path / "split=val").mkdir()
    assert resolved(f"--input {tmp_path}/split=val").input.path == tmp_path / "split=val"


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("--shape 1x3x8x8", "expected NAME=1x3x224x224"),
        ("--state a=b --state a=c", "given twice"),
        ("--input a.npy --input b.npy", "NAME=DATA once for each input"),
        ("--mean half", "expected numbers"),
    ],
)
def test_a_malformed_flag_shows_its_form(line, cause):
    with pytest.raises(click.BadParameter, match=cause):
        resolved(line)


@click.command()
@backend_options
def settings(options):
    return options


def repeated(name, *values):
    words = [word for value in values for word in ("--set", f"{name}={value}")]
    backend, key = name.split(".")
    return settings.main(words, standalone_mode=False)[backend][key]


@pytest.mark.parametrize(
    ("name", "values", "merged"),
    [
        ("noe.activation_bits", ["8 & <{a}:16>", "8&<[Softmax]:12>", "8"], "8 & <{a}:16> <[Softmax]:12>"),
        ("noe.weight_bits", ["8", "8 & <{a/b}:4>", "8 & <{a}:16>"], "8 & <{a/b}:4> <{a}:16>"),
        ("noe.weight_bits", ["4", "4"], 4),
        ("ascend.input_fp16_nodes", ["x:0", "y;x:0"], "x:0;y"),
        ("ascend.output_type", ["a:0:FP16", "b:0:FP32"], "a:0:FP16;b:0:FP32"),
    ],
)
def test_repeats_of_a_setting_add_up(name, values, merged):
    assert repeated(name, *values) == merged


@pytest.mark.parametrize(
    ("name", "values", "cause"),
    [
        ("noe.weight_bits", ["8 & <{a}:16>", "4"], "different values for all layers"),
        ("noe.calibration_batch_size", ["1", "2"], "different values"),
        ("noe.weight_bits", ["8 & <{a.*b}:16>", "8 & <{a.*b}:4>"], "the same layers"),
        ("noe.weight_bits", ["8 & <{/m\\.1/}:16>", "8 & <{/m\\.1/Conv$}:4>"], "the same layers"),
        ("noe.weight_bits", ["8 & <[Convolution, MatMul]:16>", "8 & <[matmul]:4>"], "the same layers"),
        ("ascend.output_type", ["a:0:FP16", "a:0:FP32"], "a:0:FP16 conflicts with a:0:FP32"),
        ("ascend.keep_dtype", ["a.cfg", "b.cfg"], "takes one value"),
        ("ncnn.winograd", ["true", "false"], "takes one value"),
    ],
)
def test_repeats_that_conflict_are_refused(name, values, cause):
    with pytest.raises(InputError, match=cause):
        repeated(name, *values)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("run m.onnx --soc Ascend310 --set ascend.soc-version=SS928", "soc_version is given as"),
        ("estimate m.onnx --aipp a.cfg --aipp b.cfg", "insert_op_conf is given as"),
        ("quantize m.onnx --weight-bits 4 --set weight_bits=8", "weight_bits is given as"),
        ("tune m.onnx --set weight_bits=4 --set noe.weight_bits=8", "weight_bits is given as"),
        ("run m.onnx --max-samples noe=2 --max-samples noe=3", "'noe' is given twice"),
    ],
)
def test_no_command_drops_the_first_of_two_values(line, cause):
    done = bench(*line.split())
    assert (done.exit_code, cause in done.output) == (2, True)
