import numpy as np
import pytest
from PIL import Image

from npubench.errors import InputError
from npubench.models.data.class_labels import read_classes
from npubench.models.data.picture_labels import read_picture_labels
from npubench.models.data.settings import Preprocess
from npubench.models.graph import TensorSpec

from support.data_files import grey_pictures, opened, spec

SCORES = TensorSpec("scores", (1, 10), np.dtype(np.float32))
MATTE = TensorSpec("matte", (1, 1, 4, 4), np.dtype(np.float32))
PICTURE = spec((1, 3, 4, 4))


@pytest.fixture
def photos(tmp_path):
    return opened(
        grey_pictures(tmp_path / "photos", dict.fromkeys(["001.jpg", "002.jpg", "é 3.jpg"], 0)), PICTURE
    )


def classes(content, data):
    path = data.files[0].parents[1] / "labels.csv"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_classes(path, SCORES, data).tolist()


def mattes(labels, data, output=MATTE, value_range=(0.0, 1.0)):
    return read_picture_labels(labels, output, data, Preprocess(mean=0.5), value_range, output is MATTE)


@pytest.mark.parametrize(
    "content",
    [
        "file,label\né 3.jpg,9\n001.jpg,7\n002.jpg,0\nabsent.jpg,1\n",
        '\ufeff"File Name";"Class ID"\r\n"001.jpg";7,0\r\n\r\n"002.jpg";0\r\n"é 3.jpg";9\r\n;\r\n',
        "file\tlabel\r\n001.jpg\t7\r\n002.jpg\t0\r\né 3.jpg\t9\r\n".encode("utf-16"),
        "Labels of 2026,,\n,,\nlabel,note,image\n7.0,a,1\n0,b,2\n9,c,é 3\n",
        "sep=;\nDatei;Klasse\nval\\001.JPG;7\nval\\002.JPG;0\nval\\é 3.JPG;9",
        ",file,class,class_id\n0,001.jpg,cat,7\n1,002.jpg,dog,0\n2,é 3.jpg,eel,9\n",
        "001.jpg 7\n002.jpg  0\né 3.jpg 9\n",
        "7 001.jpg\n0 002.jpg\n9 é 3.jpg\n",
        "# validation\n7\n0\n9\n\n",
        "7.000000000000000000e+00\n0.000000000000000000e+00\n9.000000000000000000e+00\n",
        "7E+00\n0E+00\n9E+00",
        "7,0,9\n",
        "7 0 9\n",
        ",label\n0,7\n1,0\n2,9\n",
        "index,label\n0,7\n1,0\n2,9\n",
        "label\n7,0\n0,0\n9,0\n",
        "Größe,label\r\n0,7\r\n1,0\r\n2,9\r\n".encode("cp1252"),
        "index,名称,label\r\n0,猫,7\r\n1,狗,0\r\n2,鱼,9\r\n".encode("gbk"),
    ],
)
def test_labels_as_people_save_them(photos, content):
    assert classes(content, photos) == [7, 0, 9]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("file,label\n001.jpg,7\n002.jpg,0\n", "no label for é 3.jpg"),
        ("file,label\n001.jpg,7\n002.jpg,dog\n", "line 3: 'dog' is not a class number"),
        ("001.jpg,7\n001.jpg,8\n", "different labels, on lines 1 and 2"),
        ("7\n0\n", "2 labels, but .* has 3 samples"),
        ("7\n0\n10\n", "label 10, but the output 'scores' has classes 0 to 9"),
        ("7\n0.5\n1\n", "'0.5' is not a class number"),
        ("file,label,target\n001.jpg,1,2\n", "either of which could be the label"),
        ("file;label\n001.jpg;1.000\n", "'1.000' is not a class number"),
        ("", "holds no labels"),
        ("7,0\n7,0\n9,0\n", "decimal comma, or two columns"),
        ("001.jpg,7\n002.jpg,0\né 3.jpg,9\n".encode("cp1252"), "no label for é 3.jpg.* save as UTF-8"),
        (b"PK\3\4\x14\0\0\0", "is not text"),
    ],
)
def test_wrong_labels_name_the_cause(photos, content, cause):
    with pytest.raises(InputError, match=cause):
        classes(content, photos)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    "names", [("猫0.jpg", "猫1.jpg"), ("ß0.jpg", "😀1.jpg"), ("#1.jpg", "#2.jpg"), ("a.jpg", "a.png")]
)
def test_any_file_name_finds_its_row(tmp_path, names, encoding):
    data = opened(grey_pictures(tmp_path / "set", dict.fromkeys(names, 0)), PICTURE)
    assert classes(f"{names[1]},5\r\n{names[0]},3\r\n".encode(encoding), data) == [3, 5]


def test_files_of_one_name_are_told_apart_by_folder(tmp_path):
    data = opened(grey_pictures(tmp_path, {"set/cat/1.png": 0, "set/dog/1.png": 0}) / "set", PICTURE)
    assert classes("dog/1.png,5\ncat/1.png,3\n", data) == [3, 5]


def test_labels_by_position_need_an_order_beyond_doubt(tmp_path):
    data = opened(grey_pictures(tmp_path / "set", {"2.png": 0, "10.png": 0}), PICTURE)
    with pytest.raises(InputError, match=r"whether 2\.png comes before 10\.png"):
        classes("1\n2\n", data)


@pytest.mark.parametrize("stored", [[7, 0, 9], [[7.0], [0.0], [9.0]], np.eye(10)[[7, 0, 9]]])
def test_classes_in_an_array(photos, tmp_path, stored):
    np.save(tmp_path / "labels.npy", stored)
    assert read_classes(tmp_path / "labels.npy", SCORES, photos).tolist() == [7, 0, 9]


def test_matte_files_pair_by_name_and_may_be_cut_outs(photos, tmp_path):
    folder = grey_pictures(tmp_path / "alpha", {"000.png": 1, "001.png": 255, "002.png": 51})
    with pytest.raises(InputError, match=r"no label for é 3\.jpg"):
        mattes(folder, photos)
    Image.new("RGBA", (8, 8), (9, 9, 9, 102)).save(folder / "é 3.png")
    values = mattes(folder, photos)
    assert [entry.shape for entry in values] == [MATTE.shape] * 3
    np.testing.assert_allclose([entry.mean() for entry in values], [1, 0.2, 0.4], rtol=1e-6)


@pytest.mark.parametrize("white", [np.float64(1), np.uint8(255), np.uint8(1), np.True_])
def test_matte_arrays_come_to_0_to_1(photos, white):
    mask = np.broadcast_to(np.eye(4, dtype=bool), (3, 4, 4))
    np.testing.assert_allclose(mattes(mask * white, photos)[2][0, 0], np.eye(4), rtol=1e-6)


def test_labels_in_another_range_are_refused(photos):
    with pytest.raises(InputError, match="spans 255 to 255"):
        mattes(np.full((3, 4, 4), 255.0), photos)


def test_picture_labels_take_the_outputs_range(photos, tmp_path):
    folder = grey_pictures(tmp_path / "clean", {"a.png": 0, "b.png": 255, "c.png": 51})
    values = mattes(folder, photos, TensorSpec("y", (1, 3, 4, 4), MATTE.dtype), (-1.0, 1.0))
    np.testing.assert_allclose([entry.mean() for entry in values], [-1, 1, -0.6], rtol=1e-6)
