"""Each way of keeping images gives the right pixels, labels and names, or says what is wrong."""

import gzip
import io
import os
import pickle
import shutil
import struct
import tracemalloc
import zipfile
from pathlib import Path

import numpy as np
import pytest

from sampan.data import Images, read_images
from sampan.data.images.stores import Strings

GREY = np.random.default_rng(0).integers(0, 256, (3, 5, 4), np.uint8)
COLOUR = np.random.default_rng(1).integers(0, 256, (3, 32, 32, 3), np.uint8)


def pixels(images):
    return np.stack([np.asarray(images.image(k)) for k in range(len(images))])


def labels(images):
    return [images.classes[label] for label in images.labels]


def names(images, folder):
    return [Path(name).relative_to(folder).as_posix() for name in images.names]


def idx(values, code=8):
    return struct.pack(f">2xBB{values.ndim}I", code, values.ndim, *values.shape) + values.tobytes()


def cifar(*label_columns):
    planes = COLOUR.transpose(0, 3, 1, 2).reshape(3, -1)
    return np.column_stack([*label_columns, planes]).astype(np.uint8).tobytes()


def test_class_folders_nest_and_extensions_match_in_any_case(pictures):
    folder = pictures("dog/b.PNG", "cat/2019/May/a.Jpeg", "dog/a é.JPG")
    images = read_images(folder)
    assert names(images, folder) == ["cat/2019/May/a.Jpeg", "dog/a é.JPG", "dog/b.PNG"]
    assert (images.classes, images.labels.tolist()) == (["cat", "dog"], [0, 1, 1])
    assert pixels(images)[:, 0, 0, 0].tolist() == [10, 20, 0]
    assert (images.channels, images.size) == (3, None)
    assert pixels(read_images(folder, grey=True)).shape == (3, 4, 6)


def test_hidden_folders_and_clutter_are_neither_classes_nor_images(pictures):
    clutter = [".ipynb_checkpoints/a.png", "__MACOSX/cat/a.png", "cat/._a.png", "cat/.DS_Store"]
    images = read_images(pictures("cat/a.png", "dog/a.png", "dog/Thumbs.db", *clutter))
    assert (len(images), images.classes) == (2, ["cat", "dog"])


@pytest.mark.parametrize("others", [["cat/a.png", "dog/a.png"], ["extra/a.png"]])
def test_a_split_that_may_be_a_class_is_refused(pictures, others):
    with pytest.raises(ValueError, match="train may be a split with classes of its own"):
        read_images(pictures("train/cat/a.png", "train/dog/a.png", *others))


def test_an_image_on_standard_input_is_explained(pictures, monkeypatch):
    content = (pictures("a.png") / "a.png").read_bytes()
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(content)))
    with pytest.raises(ValueError, match="standard input is not text but an image"):
        read_images("-")


def test_other_files_are_counted(pictures):
    folder = pictures("cat/a.png", "cat/a.cr2", "cat/a.png.bak")
    (folder / "cat/clip.mov").write_bytes(b"\0\0\0\x14ftypqt  ")
    with pytest.warns(UserWarning, match=r"left out 3 other files, such as cat.a\.cr2"):
        assert len(read_images(folder)) == 1


def test_no_image_is_left_out_for_its_name_or_its_format(pictures):
    folder = pictures("cat/a.png", "cat/download", "dog/b.php")
    (folder / "dog/c.JP2").write_bytes(b"\0\0\0\x0cjP  \r\n\x87\n")
    images = read_images(folder)
    assert labels(images) == ["cat", "cat", "dog", "dog"]
    assert len(pixels(images[:3])) == 3
    with pytest.raises(ValueError, match=r"c\.JP2 is not a readable"):
        images.image(3)


def test_floats_just_beyond_white_do_not_become_black():
    with pytest.raises(ValueError, match=r"from 0\.5 to 1\.02, so white may be 1 or 255"):
        Images.from_array([[[0.5, 1.02]]])
    assert Images.from_array([[[0.0, 16.0]]]).image(0).tobytes() == b"\0\x10"


def test_heic_photographs_are_found(pictures):
    heif = pytest.importorskip("pillow_heif", reason="needs the heic extra")
    folder = pictures("cat/a.png")
    heif.from_bytes("RGB", (32, 32), COLOUR[0].tobytes()).save(folder / "cat" / "IMG_1.HEIC")
    assert read_images(folder).image(0).size == (32, 32)


def test_numbered_classes_are_in_order_of_value(pictures):
    assert read_images(pictures("10/a.png", "2/a.png")).classes == ["2", "10"]


@pytest.mark.skipif(os.name == "nt", reason="links need privileges on Windows")
def test_links_are_followed_unless_they_lead_back_up(pictures):
    folder = pictures("data/cat/a.png", "elsewhere/b.png", "outside.png")
    (folder / "data/dog").symlink_to(folder / "elsewhere")
    (folder / "data/cat/again").symlink_to(folder / "data")
    (folder / "data/cat/above").symlink_to(folder)
    (folder / "data/cat/self").symlink_to("self")
    with pytest.warns(UserWarning, match="1 other file"):
        assert labels(read_images(folder / "data")) == ["cat", "dog"]


@pytest.mark.parametrize(
    "layout",
    [
        "{split}/{label}",
        "archive/{split}/{label}",
        "seg_{split}/seg_{split}/{label}",
        "{label}/{split}",
    ],
)
def test_splits_do_not_become_classes_or_mix(pictures, layout):
    places = [layout.format(split=s, label=x) for s in ("train", "test") for x in ("cat", "dog")]
    folder = pictures(*(f"{place}/a.png" for place in places))
    for split, levels in [("train", [0, 10]), ("test", [20, 30])]:
        images = read_images(folder, split=split)
        assert (labels(images), pixels(images)[:, 0, 0, 0].tolist()) == (["cat", "dog"], levels)
    with pytest.raises(ValueError, match=r"several splits; .*training: .*train; test: .*test"):
        read_images(folder)
    with pytest.raises(ValueError, match="holds no validation data"):
        read_images(folder, split="valid")
    assert len(read_images(folder, labelled=False)) == 4


def test_a_folder_beside_the_splits_is_counted(pictures):
    folder = pictures("train/cat/a.png", "val/cat/a.png", "extra/a.png")
    with pytest.warns(UserWarning, match="such as extra"):
        assert names(read_images(folder, split="valid"), folder) == ["val/cat/a.png"]


@pytest.mark.parametrize(
    "classes", [["bus", "train"], ["a", "b", "bullet train", "c", "test tube"]]
)
def test_a_train_may_be_a_class(pictures, classes):
    assert read_images(pictures(*(f"{x}/a.png" for x in classes)), split="train").classes == classes


def test_flat_folders_and_single_files_have_no_labels(pictures):
    folder = pictures("flat/b.png", "flat/a.png", "upload")
    paths = [folder / "upload", folder / "flat"]
    images = read_images(paths)
    assert names(images, folder) == ["upload", "flat/a.png", "flat/b.png"]
    assert images.labels is None
    with pytest.raises(ValueError, match=r"3 of 3 images have no label, such as .*upload"):
        read_images(paths, labelled=True)


def test_a_stray_image_among_class_folders_is_named(pictures):
    folder = pictures("cat/a.png", "stray.png")
    with pytest.warns(UserWarning, match=r"1 of 2 images have no label, such as .*stray\.png"):
        assert read_images(folder).labels is None
    assert len(read_images(folder, labelled=False)) == 2


def test_nothing_to_read(tmp_path, write):
    with pytest.raises(ValueError, match="holds no images"):
        read_images(tmp_path)
    with pytest.raises(FileNotFoundError):
        read_images(tmp_path / "a.png")
    with pytest.raises(ValueError, match="unpack it"):
        read_images(write(b"PK", "photos.zip"))
    with pytest.raises(ValueError, match="download the binary version"):
        read_images(write(pickle.dumps({}, 2), "data_batch_1"))


@pytest.mark.parametrize(
    "text",
    [
        "my photos/a 1.png tabby cat\nb,c.png dog\n",
        "\ufeffmy photos\\a 1.png\ttabby cat\r\n\r\n# a remark\r\n  b,c.png \t dog  ",
        'file,label\nmy photos/a 1.png,tabby cat\n"b,c.png","dog"\n,\n',
        "Pets\n\nfile;label\nmy photos/a 1.png; tabby cat;\nb,c.png;dog;\n",
    ],
)
def test_list_files(pictures, write, text):
    folder = pictures("my photos/a 1.png", "b,c.png")
    images = read_images(write(text, "list.txt"))
    assert names(images, folder) == ["my photos/a 1.png", "b,c.png"]
    assert labels(images) == ["tabby cat", "dog"]


def test_accents_match_however_they_are_composed_and_respellings_are_shown(pictures, write):
    pictures("\xe9.png")
    path = write("e\u0301.png cre\u0300me\n\xe9.png cr\xe8me\n\xe9.png Cr\xe8me", "list.txt")
    with pytest.warns(UserWarning, match="'cr\xe8me' is much like 'Cr\xe8me'"):
        assert read_images(path).labels.tolist() == [1, 1, 0]


def test_a_list_needs_no_labels_and_may_come_on_standard_input(pictures, monkeypatch):
    monkeypatch.chdir(pictures("a 1.png", "b.png"))
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(b"b.png\na 1.png\n")))
    images = read_images("-")
    assert (list(images.names), images.labels) == (["b.png", "a 1.png"], None)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a.png 0\ngone for good.png 1", r"line 2: there is no file .*gone for good\.png;"),
        ("gone.png 0\na.png 1", r"line 1: there is no file .*gone\.png"),
        ("a.png 0 17 23", "line 1: expected one label"),
        ("a.png,cat,train", "line 1: expected one label"),
        ("file label", "names no images"),
    ],
)
def test_faulty_lists(pictures, write, text, message):
    pictures("a.png")
    with pytest.raises(ValueError, match=message):
        read_images(write(text, "list.txt"))


@pytest.mark.parametrize("suffix", ["-idx{}-ubyte", ".idx{}-ubyte", "-idx{}-ubyte.gz"])
def test_idx_finds_its_labels(write, suffix):
    pack = gzip.compress if suffix.endswith(".gz") else bytes
    path = write(pack(idx(GREY)), "train-images" + suffix.format(3))
    write(pack(idx(np.uint8([7, 2, 7]))), "train-labels" + suffix.format(1))
    images = read_images(path)
    np.testing.assert_array_equal(pixels(images), GREY)
    assert (labels(images), images.size, images.names[2]) == (["7", "2", "7"], (4, 5), f"{path}[2]")
    assert pixels(read_images(path, grey=False)).shape == (3, 5, 4, 3)


def test_idx_labels_may_be_given(write):
    images, given = write(idx(GREY), "digits"), write(idx(np.array([1, 300, 0], ">i4"), 12), "y")
    assert read_images(images).labels is None
    assert labels(read_images([images, given])) == ["1", "300", "0"]
    with pytest.raises(ValueError, match="holds labels; name one file of images"):
        read_images(given)
    with pytest.raises(ValueError, match="2 labels for 3 images"):
        read_images([images, write(idx(np.uint8([1, 2])), "y")])


@pytest.mark.parametrize(
    "content",
    [idx(GREY)[:-1], idx(GREY) + b"\0", idx(GREY)[:9], b"\0\0\x08\x03" + b"\xff" * 20, b"<html>"],
)
@pytest.mark.parametrize(("name", "pack"), [("a-ubyte", bytes), ("a-ubyte.gz", gzip.compress)])
def test_damaged_idx(write, content, name, pack):
    with pytest.raises(ValueError, match=f"{name} is (damaged|not an IDX file)"):
        read_images(write(pack(content), name))


@pytest.mark.parametrize("below", ["", "MNIST/raw/"])
def test_a_whole_mnist_download(tmp_path, write, below):
    (tmp_path / below).mkdir(parents=True, exist_ok=True)
    for split, count in [("train", 3), ("t10k", 2)]:
        for name, values in [("images-idx3", GREY), ("labels-idx1", np.uint8([4, 5, 6]))]:
            write(idx(values[:count]), f"{below}{split}-{name}-ubyte")
            write(gzip.compress(idx(values[:count])), f"{below}{split}-{name}-ubyte.gz")
    assert labels(read_images(tmp_path, split="train")) == ["4", "5", "6"]
    assert labels(read_images(tmp_path, split="test")) == ["4", "5"]
    with pytest.raises(ValueError, match=r"training: \S+train-images-idx3-ubyte; test: \S+t10k"):
        read_images(tmp_path)
    with pytest.raises(ValueError, match="looks like test data"):
        read_images(sorted((tmp_path / below).iterdir()), split="train")


def test_a_whole_cifar_10_download(tmp_path, write):
    write("\n".join("jihgfedcba") + "\n\n", "batches.meta.txt")
    for name, first in [("data_batch_1", 0), ("data_batch_2", 3), ("test_batch", 7)]:
        write(cifar(np.arange(3) + first), f"{name}.bin")
    images = read_images(tmp_path, split="train")
    np.testing.assert_array_equal(pixels(images), np.concatenate([COLOUR, COLOUR]))
    assert (labels(images), images.classes) == (list("jihgfe"), list("jihgfedcba"))
    assert (images.size, images.names[4]) == ((32, 32), f"{tmp_path / 'data_batch_2.bin'}[1]")
    assert labels(read_images(tmp_path, split="test")) == list("cba")
    assert len(read_images(sorted(tmp_path.iterdir()))) == 9


def test_cifar_100_gives_the_fine_labels(write):
    path = write(cifar([1, 2, 19], [99, 0, 50]), "train.bin")
    assert labels(read_images(path)) == ["99", "0", "50"]
    write("\n".join(f"c{k}" for k in range(100)), "fine_label_names.txt")
    assert labels(read_images(path)) == ["c99", "c0", "c50"]
    np.testing.assert_array_equal(pixels(read_images(path)), COLOUR)


@pytest.mark.parametrize("content", [b"", cifar([0, 1, 2])[:-1], cifar([0, 1, 10])], ids=len)
def test_damaged_cifar(write, content):
    with pytest.raises(ValueError, match=r"a\.bin is not a whole CIFAR batch"):
        read_images(write(content, "a.bin"))


@pytest.mark.parametrize(
    ("arrays", "expected"),
    [
        ({"images": COLOUR, "labels": [1, 0, 1]}, COLOUR),
        ({"X": COLOUR.transpose(0, 3, 1, 2) / 255, "y": [[1.0], [0], [1]]}, COLOUR),
        ({"arr_0": GREY.astype(np.int32), "arr_1": np.eye(2)[[1, 0, 1]]}, GREY),
        ({"data": GREY[..., None].astype(np.float32), "target": ["1", "0", "1"]}, GREY),
        ({"x": GREY[:, :4].reshape(3, 16), "y": [0, 1, 0], "classes": ["1", "0"]}, GREY[:, :4]),
    ],
)
def test_npz_layouts(tmp_path, arrays, expected):
    np.savez_compressed(tmp_path / "a.npz", **arrays)
    images = read_images(tmp_path / "a.npz")
    np.testing.assert_array_equal(pixels(images), expected)
    assert labels(images) == ["1", "0", "1"]


@pytest.mark.parametrize(("x", "y"), [("x_{}", "y_{}"), ("{}_images", "{}_labels")])
def test_npz_splits(tmp_path, x, y):
    arrays = {x.format("train"): GREY, y.format("train"): [0, 1, 2]}
    np.savez(tmp_path / "a.npz", **arrays, **{x.format("test"): GREY[:1], y.format("test"): [5]})
    assert labels(read_images(tmp_path / "a.npz", split="train")) == ["0", "1", "2"]
    assert labels(read_images(tmp_path / "a.npz", split="test")) == ["5"]
    with pytest.raises(ValueError, match="holds several splits"):
        read_images(tmp_path / "a.npz")


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"a": GREY, "b": GREY}, "call the arrays 'images' and 'labels'.*holds a, b"),
        ({"x": GREY, "images": GREY}, "may be 'x' or 'images'"),
        ({"x": np.zeros((2, 3, 8, 3), np.uint8)}, "axis 1 or axis 3 may be the channels"),
        ({"x": COLOUR[0]}, "may be one colour image or 32 grey ones"),
        ({"x": np.zeros((2, 3072), np.uint8)}, r"the shape is \(2, 3072\)"),
        ({"x": GREY[:0]}, "holds no images"),
        ({"x": GREY / 128 - 1}, "before normalising"),
        ({"x": GREY * np.nan}, "from nan to nan"),
        ({"x": GREY, "y": [0.5, 1, np.inf]}, "labels must be whole numbers"),
        ({"x": GREY, "y": [0, 1, 2], "classes": ["a", "b"]}, "image 2 has the label 2"),
        ({"x": GREY, "y": np.array(["a", "b", None])}, "pickled objects"),
    ],
)
def test_doubtful_npz(tmp_path, arrays, message):
    np.savez(tmp_path / "a.npz", **arrays)
    with pytest.raises(ValueError, match=rf"a\.npz.*{message}"):
        read_images(tmp_path / "a.npz")


def test_damaged_npz(tmp_path, write):
    header = {"descr": "|u1", "fortran_order": False, "shape": (10**9, 999, 999)}
    with zipfile.ZipFile(tmp_path / "a.npz", "w") as archive, archive.open("x.npy", "w") as file:
        np.lib.format.write_array_header_1_0(file, header)
    with pytest.raises(ValueError, match="bytes cannot hold the shape"):
        read_images(tmp_path / "a.npz")
    with pytest.raises(ValueError, match=r"b\.npz: it is a truncated or corrupt zip"):
        read_images(write((tmp_path / "a.npz").read_bytes()[:-9], "b.npz"))


def test_sources_join_by_the_names_of_their_classes(pictures):
    folder = pictures("one/dog/a.png", "one/emu/a.png")
    np.savez(folder / "a.npz", x=GREY, y=["dog", "cat", "dog"])
    images = read_images([folder / "one", folder / "a.npz"])
    assert labels(images) == ["dog", "emu", "dog", "cat", "dog"]
    np.testing.assert_array_equal(pixels(images[2:])[..., 1], GREY)


def test_subsets_and_other_classes():
    images = Images.from_array(GREY, [0, 1, 2], ["a", "b", "c"])
    subset = images[[2, 0, 1]][np.array([True, True, False])]
    assert (labels(subset), subset.names[:]) == (["c", "a"], ["array[2]", "array[0]"])
    np.testing.assert_array_equal(pixels(subset), GREY[[2, 0]])
    assert subset.with_classes(["c", "z", "a"]).labels.tolist() == [0, 2]
    with pytest.raises(ValueError, match=r"array\[1\]: its class 'b' is not one of c, a"):
        images.with_classes(["c", "a"])


def test_a_fingerprint_follows_the_data_and_not_their_place(pictures):
    folder = pictures("here/cat/a.png", "here/dog/b.png", "here/dog/c.png")
    before = read_images(folder / "here").fingerprint()
    assert read_images(shutil.copytree(folder / "here", folder / "there")).fingerprint() == before
    (folder / "here/dog/b.png").rename(folder / "here/cat/b.png")
    pictures("there/cat/a.png", size=(60, 40))
    assert before not in {read_images(folder / x).fingerprint() for x in ("here", "there")}
    assert Images.from_array(GREY).fingerprint() != Images.from_array(GREY[::-1]).fingerprint()


def test_names_take_little_more_memory_than_their_text():
    tracemalloc.start()
    strings = Strings(f"n01440764/{k:08d}.JPEG" for k in range(20_000))  # 23 bytes each
    used, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert strings[19_999] == "n01440764/00019999.JPEG"
    assert used < 20_000 * 40
