import numpy as np
import pytest

from npubench.models.builder import GraphBuilder

from support import fakes, plugin
from support.graphs import save


@pytest.fixture(scope="module")
def fake_backends(tmp_path_factory):
    """The folder that registers `support.fakes`, already on the path."""
    with plugin.installed(tmp_path_factory.mktemp("plugin"), fakes.BACKENDS) as folder:
        yield folder


@pytest.fixture(scope="module")
def doubling_model(tmp_path_factory):
    builder = GraphBuilder()
    builder.add("Mul", builder.input("x", (1, 3, 8, 8)), np.float32(2), name="double", output="y")
    return save(builder.finish(["y"]), tmp_path_factory.mktemp("model") / "double.onnx")
