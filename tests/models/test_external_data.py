"""Where a model's side files may lie."""

import os
from pathlib import Path

import numpy as np
import onnx
import pytest

from npubench.errors import InputError
from npubench.models.loading import load_model
from npubench.models.origin import Origin

from support.onnx_files import noise, write_onnx


@pytest.fixture(autouse=True)
def _model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for folder in ("model/data", "private", "blobs"):
        Path(folder).mkdir(parents=True)
    write_onnx("whole.onnx", "g (float[1,4] x) => (float[1,4] y) { y = MatMul(x, w) }", w=noise(4, 4))
    onnx.save(
        onnx.load("whole.onnx"),
        "model/net.onnx",
        save_as_external_data=True,
        location="data/w",
        size_threshold=0,
    )


def link(name, target):
    Path(name).symlink_to(Path(name).rename(target).absolute())


def weights():
    (values,) = load_model(Path("model/net.onnx")).graph.constants.values()
    return values


@pytest.mark.parametrize("name", ["model/data/w", "model/data"])
def test_a_link_out_of_the_model_s_folder_is_refused(name):
    link(name, "private/secret")
    with pytest.raises(InputError, match="leads out of the model's folder"):
        weights()


def test_links_into_the_folder_of_the_model_s_own_link_are_followed():
    link("model/net.onnx", "blobs/1")
    link("model/data/w", "blobs/2")
    np.testing.assert_array_equal(weights(), noise(4, 4))
    origin = Origin.of(Path("model/net.onnx"), Path("tuned"), {})
    assert (origin.path, origin.relative_path) == ("net.onnx", "../model/net.onnx")


def test_the_model_s_folder_may_be_a_link():
    link("model", "private/model")
    np.testing.assert_array_equal(weights(), noise(4, 4))


def test_a_pipe_is_refused_and_not_waited_on():
    Path("model/data/w").unlink()
    os.mkfifo("model/data/w")
    with pytest.raises(InputError, match="cannot hold the weights"):
        weights()


def test_a_function_s_constant_is_held_to_the_same_rule():
    model = onnx.load("model/net.onnx", load_external_data=False)
    constant = onnx.helper.make_node("Constant", [], ["c"], value=model.graph.initializer.pop())
    model.functions.append(onnx.helper.make_function("own", "W", [], ["c"], [constant], model.opset_import))
    model.graph.node.insert(0, onnx.helper.make_node("W", [], ["w"], domain="own"))
    model.opset_import.add(domain="own", version=1)
    Path("model/net.onnx").write_bytes(model.SerializeToString())
    np.testing.assert_array_equal(weights(), noise(4, 4))
    link("model/data/w", "private/secret")
    with pytest.raises(InputError, match="leads out"):
        weights()
