import numpy as np
from PIL import Image

from npubench.bench.harness.rows import describe_workload
from npubench.bench.workload import prepare, resolve_workload
from npubench.models.zoo.catalog import BUILT_INS, DEFAULT


def described(target=None, **options):
    return describe_workload(prepare(resolve_workload(target, **options)), calibrated=True)


def test_built_in_data_keeps_its_digest_on_another_machine(tmp_path, monkeypatch):
    monkeypatch.setenv("NPUBENCH_CACHE_DIR", str(tmp_path))
    here = described()
    assert str(tmp_path) not in here.model_dump_json()

    # Another processor rounds a few pixels the other way, and another zlib packs them otherwise.
    for path in BUILT_INS[DEFAULT].data_path("input").iterdir():
        pixels = np.array(Image.open(path))
        pixels[::16, ::16] ^= 1
        Image.fromarray(pixels).save(path, compress_level=6)
    there = described()
    assert (there.evaluation, there.labels_digest) == (here.evaluation, here.labels_digest)
    assert described(channels="bgr").evaluation.digest != here.evaluation.digest


def test_a_user_s_data_changes_its_digest_with_one_value_and_not_with_its_place(doubling_model, tmp_path):
    data = np.ones((2, 3, 8, 8), np.float32)
    np.save(tmp_path / "a.npy", data)
    np.save(tmp_path / "moved.npy", data)
    data[1, 0, 0, 0] = 1.001
    np.save(tmp_path / "b.npy", data)
    a, moved, b = (
        described(doubling_model, input=tmp_path / f"{it}.npy").evaluation.digest
        for it in ("a", "moved", "b")
    )
    assert a == moved != b
