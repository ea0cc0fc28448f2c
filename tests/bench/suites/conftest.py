import shutil

import numpy as np
import pytest


@pytest.fixture
def suite(doubling_model, fake_backends, tmp_path, monkeypatch):
    """Writes a suite beside `double.onnx` and `x.npy`, and works from another folder."""
    folder = tmp_path / "my 模型"
    folder.mkdir()
    shutil.copy(doubling_model, folder)
    np.save(folder / "x.npy", np.random.default_rng(0).random((3, 3, 8, 8), np.float32))
    monkeypatch.chdir(tmp_path)

    def write(text):
        (folder / "nightly.toml").write_text(text, encoding="utf-8")
        return folder / "nightly.toml"

    return write
