from pathlib import Path

import click
import pytest

from npubench.bench.options.workload import workload_options
from npubench.bench.workload import resolve_workload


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
