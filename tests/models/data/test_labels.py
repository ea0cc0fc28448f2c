import numpy as np
import pytest
from PIL import Image

from npubench.errors import InputError
from npubench.models.data.class_labels import read_classes
from npubench.models.data.image_labels import read_image_labels
from npubench.models.data.settings import Preprocess
from npubench.models.graph import TensorSpec

from support.data_files import grey_images, opened, spec

SCORES = TensorSpec("scores", (1, 10), np.dtype(np.float32))
MATTE = TensorSpec("matte", (1, 1, 4, 4), np.dtype(np.float32))
IMAGE = spec((1, 3, 4, 4))


@pytest.fixture
def photos(tmp_path):
    return opened(
        grey_images(tmp_path / "photos", dict.fromkeys(["001.jpg", "002.jpg", "é 3.jpg"], 0)), IMAGE
    )


def classes(content, data):
    path = data.files[0].parents[1] / "labels.csv"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_classes(path, SCORES, data).tolist()


def mattes(labels, data, output=MATTE, value_range=(0.0, 1.0)):
    return read_image_labels(labels, output, data, Preprocess(mean=0.5), value_range, output is MATTE)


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
        "```csv\nfile,label\n001.jpg,7\n002.jpg,0\né 3.jpg,9\n```\n",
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


@pytest.mark.parametrize("heading", ["image", "picture", "picture name", "photo"])
def test_the_column_of_files_is_known_by_its_heading(photos, heading):
    content = f"source,{heading},label\nweb,é 3.jpg,9\nlab,001.jpg,7\nweb,002.jpg,0\n"
    assert classes(content, photos) == [7, 0, 9]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("file,label\n001.jpg,7\n002.jpg,0\n", "no label for photos/é 3.jpg"),
        ("file,label\n001.jpg,7\n002.jpg,dog\n", "line 3: 'dog' is not a class number"),
        ("001.jpg,7\n001.jpg,8\n", "different labels, on lines 1 and 2"),
        ("7\n0\n", "2 labels, but .* has 3 samples"),
        ("7\n0\n10\n", "label 10, but the output 'scores' has classes 0 to 9"),
        ("7\n0.5\n1\n", "'0.5' is not a class number"),
        ("file,label,target\n001.jpg,1,2\n", "either of which could be the label"),
        ("file;label\n001.jpg;1.000\n", "'1.000' is not a class number"),
        ("", "holds no labels"),
        ("id\n2\n0\n1\n", "lists files or ids, but no labels"),
        ("001.jpg\n002.jpg\né 3.jpg\n", "lists files or ids, but no labels"),
        ("7,0\n7,0\n9,0\n", "decimal comma, or two columns"),
        ("001.jpg,7\n002.jpg,0\né 3.jpg,9\n".encode("cp1252"), "no label for photos/é 3.jpg.* save as UTF-8"),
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
    data = opened(grey_images(tmp_path / "set", dict.fromkeys(names, 0)), IMAGE)
    assert classes(f"{names[1]},5\r\n{names[0]},3\r\n".encode(encoding), data) == [3, 5]


def test_files_of_one_name_are_told_apart_by_folder(tmp_path):
    data = opened(grey_images(tmp_path, {"set/cat/1.png": 0, "set/dog/1.png": 0}) / "set", IMAGE)
    assert classes("dog/1.png,5\ncat/1.png,3\n", data) == [3, 5]


def test_labels_by_position_need_an_order_beyond_doubt(tmp_path):
    data = opened(grey_images(tmp_path / "set", {"2.png": 0, "10.png": 0}), IMAGE)
    with pytest.raises(InputError, match=r"whether 2\.png comes before 10\.png"):
        classes("1\n2\n", data)


@pytest.mark.parametrize("stored", [[7, 0, 9], [[7.0], [0.0], [9.0]], np.eye(10)[[7, 0, 9]]])
def test_classes_in_an_array(photos, tmp_path, stored):
    np.save(tmp_path / "labels.npy", stored)
    assert read_classes(tmp_path / "labels.npy", SCORES, photos).tolist() == [7, 0, 9]


def test_matte_files_pair_by_name_and_may_be_cut_outs(photos, tmp_path):
    folder = grey_images(tmp_path / "alpha", {"000.png": 1, "001.png": 255, "002.png": 51})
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


def test_image_labels_take_the_outputs_range(photos, tmp_path):
    folder = grey_images(tmp_path / "clean", {"a.png": 0, "b.png": 255, "c.png": 51})
    values = mattes(folder, photos, TensorSpec("y", (1, 3, 4, 4), MATTE.dtype), (-1.0, 1.0))
    np.testing.assert_allclose([entry.mean() for entry in values], [-1, 1, -0.6], rtol=1e-6)


def in_folders(root, names):
    return opened(grey_images(root / "val", dict.fromkeys(names.split(), 0)), IMAGE)


def scores(count):
    return TensorSpec("scores", (1, count), np.dtype(np.float32))


def from_table(folder, content, data, count=10, **settings):
    (folder / "labels.csv").write_text(content)
    return read_classes(folder / "labels.csv", scores(count), data, **settings).tolist()


@pytest.mark.parametrize(
    ("files", "content", "cause"),
    [
        ("a/1.png b/1.png", "a/1.png,0\n", "no label for b/1.png"),
        ("a/1.png b/1.png", "a/1.png,0\nc/1.png,0\n", "no label for b/1.png"),
        ("a/1.png b/1.png", "1.png,0\n", r"'1.png' could be .*a/1.png or .*b/1.png"),
        ("a/1.png b/2.png", "a/1.png,0\na/2.png,0\n", "no label for b/2.png"),
        ("b/1.png b/2.png", "b/1.png,0\ngone/2.png,4\n", "no label for b/2.png"),
        ("x/cat/1.png y/cat/1.png", "x/cat/1.png,0\n", "no label for cat/1.png"),
    ],
)
def test_a_row_is_never_lent_to_another_folder(tmp_path, files, content, cause):
    with pytest.raises(InputError, match=cause):
        from_table(tmp_path, content, in_folders(tmp_path, files))


def test_the_table_of_another_split_is_refused(tmp_path):
    grey_images(tmp_path / "train", {"1.png": 0})
    with pytest.raises(InputError, match=r"no label for val/1\.png"):
        from_table(tmp_path, "train/1.png,3\n", in_folders(tmp_path, "1.png"))


@pytest.mark.parametrize(
    ("files", "content"),
    [
        ("p.png q.png", "n01/p.png,3\nn02/q.png,5\n"),
        ("cat/p.png dog/q.png", "images/q.png,5\nimages/p.png,3\n"),
        ("a/1.png b/1.png", "D:\\old\\b\\1.png,5\nD:\\old\\a\\1.png,3\n"),
        ("1.png b/1.png", "b/1.png,5\n1.png,3\n"),
    ],
)
def test_data_may_have_moved_since_the_table_was_made(tmp_path, files, content):
    assert from_table(tmp_path, content, in_folders(tmp_path, files)) == [3, 5]


ROWS = opened(np.zeros((3, 2), np.float32), spec((1, 2)))


@pytest.mark.parametrize("ids", ["17 4 9", "c.jpg a.jpg b.jpg", "0 1 1", "0 1 3"])
def test_ids_are_never_matched_to_an_array_by_position(tmp_path, ids):
    with pytest.raises(InputError, match="samples have only positions"):
        from_table(tmp_path, "id,label\n" + "".join(f"{each},1\n" for each in ids.split()), ROWS)


@pytest.mark.parametrize(
    "content",
    [
        "id,label\n2,9\n0,7\n1,0\n",
        "id;label\n3,0;9\n1,0;7\n2,0;0\n",
        "id,label\n2,9\n0,7\n1,0\nTotal,16\n",
        "id,label\n2,9\n0,7\n1,0\nSum:,16\nAverage,5.33\n",
        "7\n0\n9\nTotal 16\n",
        ",label\n0,7\n1,0\n2,9\nGrand total,16\n",
    ],
)
def test_rows_that_count_the_samples_find_them_and_a_total_is_no_sample(tmp_path, content):
    assert from_table(tmp_path, content, ROWS) == [7, 0, 9]


def test_a_total_never_makes_up_for_a_missing_row(tmp_path):
    with pytest.raises(InputError, match="has 2 labels"):
        from_table(tmp_path, "id,label\n0,1\n1,2\nTotal,3\n", ROWS)


@pytest.mark.parametrize(
    ("files", "count", "names", "expected"),
    [
        ("Bee/1.png ant/1.png cat/old/1.png", 3, None, [0, 1, 2]),
        ("c10/1.png c2/1.png", 2, None, [1, 0]),
        ("1/a.png 2/a.png", 2, None, [0, 1]),
        ("3/a.png 12/a.png", 20, None, [3, 12]),
        ("dog/1.png sea_lion/1.png", 3, ["Sea lion", "cat", "dog"], [2, 0]),
        ("n01443537/1.png", 2, ["n01440764 tench, Tinca tinca", "n01443537 goldfish"], [1]),
    ],
)
def test_a_folder_for_each_class(tmp_path, files, count, names, expected):
    data, names = in_folders(tmp_path, files), names and np.array(names)
    assert read_classes(tmp_path / "val", scores(count), data, names).tolist() == expected


def test_class_folders_that_are_empty_or_unused_keep_their_numbers(tmp_path):
    in_folders(tmp_path, "a/1.png c/1.png .ipynb_checkpoints/1.png")
    (tmp_path / "val/b").mkdir()
    assert read_classes(tmp_path / "val", scores(3), opened(tmp_path / "val/c", IMAGE)).tolist() == [2]
    assert read_classes(tmp_path / "val", scores(4), opened(tmp_path / "val", IMAGE), None, 1).tolist() == [
        1,
        3,
    ]


@pytest.mark.parametrize(
    ("files", "count", "names", "cause"),
    [
        ("cat/1.png dog/1.png", 10, None, "names 2 classes .* model has 10.*--classes"),
        ("cat/1.png 2.png", 2, None, "holds 2.png directly"),
        (" ".join(f"{number}/a.png" for number in range(11)), 11, None, "by value, or sorted as text"),
        ("cat/1.png", 3, ["cat", "dog"], "names 2 classes, but the model has 3"),
        ("crane/1.png", 2, ["crane", "crane"], "'crane', which --classes lists never or more than once"),
    ],
)
def test_class_numbers_are_never_guessed(tmp_path, files, count, names, cause):
    data = in_folders(tmp_path, files)
    with pytest.raises(InputError, match=cause):
        read_classes(tmp_path / "val", scores(count), data, names and np.array(names))


@pytest.mark.parametrize(
    "content",
    [
        "file,label\n002.jpg,cat\n001.jpg,y\né 3.jpg,sea lion\n",
        "image;class_name\n001;y\n002;cat\né 3;sea lion\nTotal;3\n",
        "Datei,Klasse\n001.jpg,y\n002.jpg,cat\né 3.jpg,sea lion\n",
        "label\ny\ncat\nsea lion\n",
    ],
)
def test_class_names_in_a_table(photos, tmp_path, content):
    assert from_table(tmp_path, content, photos, 3) == [2, 0, 1]
    (tmp_path / "classes.txt").write_text("ant\r\nSea_Lion\r\ny\r\ncat\r\n\r\n", "utf-8-sig")
    assert from_table(tmp_path, content, photos, 4, names=tmp_path / "classes.txt") == [2, 3, 1]


def test_an_accent_is_one_letter_however_it_is_stored(tmp_path):
    assert from_table(tmp_path, "label\ne\u0301el\nfox\n\u00e9el\n", ROWS, 2) == [1, 0, 1]


def test_class_names_in_an_array(tmp_path):
    np.save(tmp_path / "labels.npy", ["dog", "cat", "dog"])
    assert read_classes(tmp_path / "labels.npy", scores(2), ROWS).tolist() == [1, 0, 1]
    with pytest.raises(InputError, match="spells one class in two ways"):
        read_classes(np.array(["dog", "Dog", "cat"]), scores(3), ROWS)


def test_labels_that_count_from_one(tmp_path):
    with pytest.raises(InputError, match="give --label-offset -1"):
        from_table(tmp_path, "1\n10\n4\n", ROWS)
    assert from_table(tmp_path, "1\n10\n4\n", ROWS, offset=-1) == [0, 9, 3]


def test_mattes_of_one_name_pair_by_folder_and_are_never_lent(tmp_path):
    data = in_folders(tmp_path, "a/1.png b/1.png")
    folder = grey_images(tmp_path / "alpha", {"a/1.png": 255})
    with pytest.raises(InputError, match="has 1 labels"):
        mattes(folder, data)
    grey_images(folder, {"0/1.png": 9})
    with pytest.raises(InputError, match=r"no label for b/1\.png"):
        mattes(folder, data)
    grey_images(folder, {"b/1.png": 51})
    np.testing.assert_allclose([entry.mean() for entry in mattes(folder, data)], [1, 0.2], rtol=1e-6)


def test_a_colour_image_is_no_matte_unless_it_is_a_cut_out(tmp_path):
    data, file = in_folders(tmp_path, "1.png"), tmp_path / "1.png"
    Image.new("RGBA", (4, 4), (128, 0, 0, 255)).save(file)
    assert mattes(file, data)[0].min() == 1
    Image.new("RGB", (4, 4), (128, 0, 0)).save(file)
    with pytest.raises(InputError, match="is in colour"):
        mattes(file, data)
