import pickle
import tracemalloc
from dataclasses import replace

import numpy as np
import pytest

from npubench.errors import InputError

from support.data_files import opened, spec, stacked
from support.onnx_files import noise

IMAGE = spec((1, 3, 4, 5))
BATCH = noise(6, 3, 4, 5)
VECTOR, IDS = spec((1, 100), "vector"), spec((1, 4), "ids", np.int64)
PAIR = {"vector": noise(3, 100), "ids": np.arange(12).reshape(3, 4)}


@pytest.mark.parametrize(
    "stored",
    [
        BATCH,
        BATCH[:, None],
        BATCH.astype(np.float64),
        BATCH.astype(">f4"),
        np.asfortranarray(BATCH),
        BATCH.transpose(0, 2, 3, 1),
    ],
    ids=["plain", "sample-axis", "float64", "big-endian", "fortran", "nhwc"],
)
@pytest.mark.parametrize("save", [np.save, np.savez, np.savez_compressed, None])
def test_an_array_gives_the_same_samples_however_it_was_saved(tmp_path, stored, save):
    if save:
        save(tmp_path / "data", stored)
    dataset = pickle.loads(pickle.dumps(opened(next(tmp_path.iterdir(), stored), IMAGE)))
    assert len(dataset) == 6
    np.testing.assert_array_equal(stacked(dataset), BATCH[:, None], strict=True)
    assert all(sample.feeds["x"].flags.c_contiguous for sample in dataset)
    assert [finding.code for finding in dataset.findings] == ["transposed-data"] * (stored.shape[-1] == 3)


@pytest.mark.parametrize(
    ("declared", "stored", "count", "shape"),
    [
        ((1, 3, 4, 5), (3, 4, 5), 1, (1, 3, 4, 5)),
        ((None, 3, None, None), (8, 3, 4, 5), 8, (1, 3, 4, 5)),
        ((None, 3, None, None), (8, 4, 5, 3), 8, (1, 3, 4, 5)),
        ((1, 4, 5, 3), (8, 3, 4, 5), 8, (1, 4, 5, 3)),
        ((2, 7), (8, 7), 4, (2, 7)),
        ((1, 1, 28, 28), (8, 28, 28), 8, (1, 1, 28, 28)),
        ((None,), (9,), 1, (9,)),
        ((), (), 1, ()),
        ((), (8,), 8, ()),
    ],
)
def test_arrays_divide_into_samples(declared, stored, count, shape):
    assert stacked(opened(np.zeros(stored), spec(declared))).shape == (count, *shape)


def test_an_ambiguous_layout_must_be_stated():
    cubes, cube = noise(8, 3, 3, 3), spec((1, 3, 3, 3))
    with pytest.raises(InputError, match="both as NCHW and as NHWC"):
        opened(cubes, cube)
    for layout, expected in (("nchw", cubes), ("nhwc", cubes.transpose(0, 3, 1, 2))):
        np.testing.assert_array_equal(
            stacked(opened({"path": cubes, "layout": layout}, cube))[:, 0], expected
        )


def test_equal_sizes_are_no_reason_to_reshape():
    with pytest.raises(InputError, match=r"6x3x5x4.*'x' \(float32 1x3x4x5\)"):
        opened(noise(6, 3, 5, 4), IMAGE)


def test_npz_keys_bind_by_name_and_unnamed_ones_by_order(tmp_path):
    np.savez(tmp_path / "named", labels=[1], ids=PAIR["ids"].astype(np.float64), vector=PAIR["vector"])
    np.savez(tmp_path / "unnamed", *PAIR.values())
    (tmp_path / "by-input").mkdir()
    for name, values in PAIR.items():
        np.save(tmp_path / "by-input" / name, values)
    for data in (tmp_path / "named.npz", tmp_path / "unnamed.npz", tmp_path / "by-input", PAIR):
        for name, values in PAIR.items():
            np.testing.assert_array_equal(stacked(opened(data, VECTOR, IDS), name)[:, 0], values, strict=True)


def test_a_cfg_source_binds_by_stored_order(tmp_path):
    source = {"path": tmp_path / "d.npz", "bind": "order", "skip_prefix": "shape", "sample_axis": False}
    np.savez(source["path"], shape0=[100], b=PAIR["vector"][0], a=PAIR["ids"][1])
    assert stacked(opened(source, VECTOR, IDS), "ids").tolist() == [[[4, 5, 6, 7]]]
    np.savez(source["path"], ids=PAIR["ids"], vector=PAIR["vector"])
    with pytest.raises(InputError, match="stored as ids, vector while the inputs are vector, ids"):
        opened(source, VECTOR, IDS)


@pytest.mark.parametrize(
    ("arrays", "cause"),
    [
        ({"vector": PAIR["vector"], "idz": PAIR["ids"]}, "no data for the input 'ids'.*'idz'"),
        (PAIR | {"ids": PAIR["ids"][:1]}, "3 for 'vector', 1 for 'ids'"),
        (PAIR | {"ids": PAIR["ids"] + 0.5}, "0.5, which does not fit the type int64"),
        (PAIR | {"ids": PAIR["ids"].astype(object)}, "pickled Python objects"),
        (PAIR | {"ids": PAIR["ids"].astype(str)}, "real numbers are needed"),
        (PAIR | {"ids": PAIR["ids"][:0]}, "is empty"),
        (PAIR | {"vector": np.full((3, 100), 1e300)}, "does not fit the type float32"),
    ],
)
def test_wrong_arrays_are_refused_by_name(tmp_path, arrays, cause):
    np.savez(tmp_path / "d.npz", **arrays)
    with pytest.raises(InputError, match=cause):
        list(opened(tmp_path / "d.npz", VECTOR, IDS))


@pytest.mark.parametrize(("value", "word"), [(np.nan, "NaN"), (-np.inf, "infinity")])
def test_a_sample_that_is_not_finite_is_refused_by_index(value, word):
    values = BATCH.copy()
    values[3, 1, 2, 2] = value
    with pytest.raises(InputError, match=f"Sample 3 .* holds {word}"):
        list(opened(values, IMAGE))


@pytest.mark.parametrize("save", [np.save, np.savez])
@pytest.mark.parametrize("keep", [0, 20, 500])
def test_a_truncated_file_is_refused(tmp_path, save, keep):
    save(tmp_path / "d", BATCH)
    (path,) = tmp_path.iterdir()
    path.write_bytes(path.read_bytes()[:keep])
    with pytest.raises(InputError, match=r"damaged|cut short"):
        opened(path, IMAGE)


def test_a_folder_is_read_in_natural_order_without_its_litter(tmp_path):
    for number in (10, 2, 1):
        np.save(tmp_path / f"frame{number}", np.full((1, 2), number))
    for litter in (".DS_Store", "._frame1.npy", "Thumbs.db", "notes.txt"):
        (tmp_path / litter).write_text("litter")
    dataset = opened(tmp_path, spec((1, 2)))
    assert stacked(dataset)[:, 0, 0].tolist() == [1, 2, 10]
    assert dataset.findings[0].message.endswith(": notes.txt.")
    (tmp_path / "photo.jpg").touch()
    with pytest.raises(InputError, match=r"mixes kinds of data, such as frame1\.npy and photo\.jpg"):
        opened(tmp_path, spec((1, 2)))


@pytest.mark.parametrize(
    ("declared", "shapes"),
    [
        (spec((1, None)), [(1, 5), (1, 7)]),
        (replace(spec((None, 2)), symbols=("time", ""), batch_axis=None), [(5, 2), (10, 2)]),
    ],
)
def test_the_sample_of_another_length_is_named(tmp_path, declared, shapes):
    for name, shape in zip("ab", shapes, strict=True):
        np.save(tmp_path / name, np.zeros(shape))
    with pytest.raises(InputError, match=r"b\.npy has shape"):
        opened(tmp_path, declared)


def test_a_bin_file_is_one_sample_in_the_files_type(tmp_path):
    BATCH[0].astype(np.float16).tofile(tmp_path / "0.bin")
    half = replace(IMAGE, file_dtype=np.dtype(np.float16))
    np.testing.assert_array_equal(stacked(opened(tmp_path, half))[0, 0], BATCH[0].astype(np.float16))
    with pytest.raises(InputError, match=r"has 120 bytes.* has 240"):
        opened(tmp_path, IMAGE)


def test_an_input_given_one_sample_of_its_own_repeats_it():
    assert stacked(opened(PAIR | {"ids": [1, 2, 3, 4]}, VECTOR, IDS), "ids").tolist() == [[[1, 2, 3, 4]]] * 3


def test_the_digest_follows_the_contents_and_not_the_path(tmp_path):
    for name, values in (("a", BATCH), ("b", BATCH), ("c", BATCH + 1)):
        np.save(tmp_path / name, values)
    a, b, c = (opened(tmp_path / f"{name}.npy", IMAGE).digest() for name in "abc")
    assert a == b != c
    assert opened(BATCH, IMAGE).digest() != opened(BATCH + 1, IMAGE).digest()


@pytest.mark.parametrize("save", [np.save, np.savez, np.savez_compressed])
def test_reading_holds_a_sample_at_a_time(tmp_path, save):
    values = np.zeros((200, 8192), np.float32)
    save(tmp_path / "d", values)
    dataset = opened(next(tmp_path.iterdir()), spec((1, 8192)))
    tracemalloc.start()
    count = sum(1 for _ in dataset)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert count == 200
    assert peak < values.nbytes / 10
