import tracemalloc
from contextlib import ExitStack

import numpy as np

from npubench.bench.harness.saved_outputs import SavedOutputs


def saved(folder, samples):
    with ExitStack() as files:
        outputs = SavedOutputs(folder, files)
        for sample in samples:
            outputs.add(sample)
        outputs.write(folder / "out.npz")
    return np.load(folder / "out.npz")


def test_odd_names_scalars_integers_and_changing_shapes_are_kept(tmp_path):
    samples = [
        {"/head/z": np.full((1, 2), n), "a|<b>": np.array(n, np.float32), "file": np.ones((1, n), bool)}
        for n in range(3)
    ]
    with saved(tmp_path, samples) as arrays:
        assert {name: value.tolist() for name, value in arrays.items()} == {
            "/head/z": [[0, 0], [1, 1], [2, 2]],
            "a|<b>": [0, 1, 2],
            "file": [1, 1, 1],
        }
        assert all(value.dtype.kind == "f" for value in arrays.values())
    assert [path.name for path in tmp_path.iterdir()] == ["out.npz"]


def test_samples_are_not_held_in_memory(tmp_path):
    tracemalloc.start()
    saved(tmp_path, ({"y": np.ones((1, 25_000), np.float32)} for _ in range(100))).close()
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 2_000_000
