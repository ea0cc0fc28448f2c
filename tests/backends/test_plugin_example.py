import re
from pathlib import Path

import numpy as np

from npubench.models.builder import GraphBuilder

from support.graphs import Samples, model_of

PAGE = Path(__file__).resolve().parents[2] / "docs" / "writing-a-backend.md"


def test_the_manual_s_backend_works(tmp_path):
    example = {}
    exec(re.findall(r"```python\n(.*?)```", PAGE.read_text(), re.DOTALL)[0], example)
    backend = example["OpenCvBackend"](example["OpenCvOptions"](), threads=1)
    builder = GraphBuilder()
    builder.add("Relu", builder.input("x", (1, 2)), output="y")
    artifact = backend.compile(model_of(builder.finish(["y"]), tmp_path), Samples([]), tmp_path)
    assert backend.load(artifact).run({"x": np.float32([[-1, 2]])})["y"].tolist() == [[0, 2]]
