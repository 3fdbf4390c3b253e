"""Packing images into tar shards, and reading shards in place."""

import io
import tarfile

import numpy as np
import pytest
from PIL import Image

from sampan.cli import main
from sampan.data import pack_images, read_images

NAMES = [f"data/{label}/{k}.png" for label in ("cat", "dog") for k in range(5)]


def examples(images):
    """Each image's grey level, with its class."""
    levels = [images.image(k).getpixel((0, 0))[0] for k in range(len(images))]
    return [(x, images.classes[y]) for x, y in zip(levels, images.labels, strict=True)]


def tar(path, members):
    with tarfile.open(path, "w") as archive:
        for name, content in members.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return path


def png(level):
    Image.new("L", (4, 4), level).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


@pytest.fixture
def source(pictures):
    return read_images(pictures(*NAMES, size=(48, 32)) / "data")


@pytest.fixture
def shards(source, tmp_path):
    return pack_images(source, tmp_path / "packed", size=16, quality=100, per_shard=4)


def test_packed_images_are_reduced_shuffled_and_keep_labels_and_names(source, shards):
    packed = read_images(shards[0].parent)
    assert sorted(examples(packed)) == examples(source) != examples(packed)
    assert packed.image(0).size == (24, 16)
    name = NAMES[examples(packed)[0][0] // 10].removeprefix("data/")
    assert packed.names[0] == f"{shards[0]}[{name}]"
    assert examples(read_images(shards[1:])) == examples(packed)[4:]
    assert examples(read_images(sorted(shards[0].parent.iterdir()))) == examples(packed)


def test_the_layout_is_a_jpeg_and_a_class_number_for_each_key(shards):
    packed = read_images(shards[0].parent)
    with tarfile.open(shards[2]) as archive:
        assert archive.getnames() == [f"0000000{k}.{x}" for k in (8, 9) for x in ("jpg", "cls")]
        assert int(archive.extractfile("00000009.cls").read()) == packed.labels[9]
        assert Image.open(archive.extractfile("00000009.jpg")).format == "JPEG"
    (shards[0].parent / "index.jsonl").unlink()
    numbered = [(level, str(int(label == "dog"))) for level, label in examples(packed)]
    assert examples(read_images(shards[0].parent)) == numbered


def test_webdataset_reads_our_shards_and_we_read_its(shards, tmp_path):
    webdataset = pytest.importorskip("webdataset", reason="webdataset is the oracle")
    packed = read_images(shards[0].parent)
    samples = list(webdataset.WebDataset(list(map(str, shards)), shardshuffle=False).decode("pil"))
    assert [sample["cls"] for sample in samples] == packed.labels.tolist()
    with webdataset.TarWriter(str(tmp_path / "theirs.tar")) as writer:
        for sample in samples:
            writer.write({"__key__": sample["__key__"], "png": sample["jpg"], "cls": sample["cls"]})
    theirs = read_images(tmp_path / "theirs.tar")
    assert theirs.labels.tolist() == packed.labels.tolist()
    for k in range(10):
        np.testing.assert_array_equal(theirs.image(k), packed.image(k))


def test_shards_of_other_tools(tmp_path):
    long = "./" + "folder.x/" * 20
    members = {f"{long}a.cls": b"12\n", f"{long}._a.png": b"?", f"{long}a.img.PNG": png(7)}
    tar(tmp_path / "set-train-0.tar", members | {"b.png": png(9), "b.json": b"{}", "b.cls": b"3"})
    tar(tmp_path / "set-val-0.tar", {"cat.0.png": png(1), "cat.1.png": png(2)})
    assert examples(read_images(tmp_path, split="train")) == [(7, "12"), (9, "3")]
    assert len(read_images(tmp_path, split="valid")) == 2
    with pytest.raises(ValueError, match=r"a\.png and a\.mask\.png share one label"):
        read_images(tar(tmp_path / "a.tar", {"a.png": png(1), "a.mask.png": png(1), "a.cls": b"0"}))
    with pytest.raises(ValueError, match=r"a\.tar\[a\.png\] is not a readable"):
        read_images(tar(tmp_path / "a.tar", {"a.png": b"?"})).image(0)


@pytest.mark.parametrize("length", [0, 520, 1024, 1100])
def test_a_shard_that_is_cut_short_is_refused(tmp_path, write, length):
    whole = tar(tmp_path / "a.tar", {"a.png": png(1), "b.png": png(2)}).read_bytes()
    with pytest.raises(ValueError, match=r"a\.tar is not a whole"):
        read_images(write(whole[:length], "a.tar"))


def test_an_index_notices_what_is_missing(shards):
    folder = shards[0].parent
    shards[2].unlink()
    with pytest.raises(FileNotFoundError, match="shard-000002"):
        read_images(folder)
    shards[1].write_bytes(shards[1].read_bytes()[:2048])
    with pytest.raises(ValueError, match=r"shard-000001\.tar was cut short"):
        read_images(folder)
    lines = (folder / "index.jsonl").read_text().splitlines()
    (folder / "index.jsonl").write_text("\n".join(lines[:2]))
    with pytest.raises(ValueError, match="lists 1 of 3 shards"):
        read_images(folder)
    (folder / "index.jsonl").write_text("\n".join(lines).replace("shards-1", "shards-2"))
    with pytest.raises(ValueError, match="reads only sampan-shards-1, so upgrade it"):
        read_images(folder)


@pytest.mark.filterwarnings("default:skipped")
def test_the_command(source, tmp_path, write, capsys):
    write(b"", NAMES[3])
    command = ["pack", str(tmp_path / "data"), "--out", str(tmp_path / "out"), "--size", "8"]
    assert main(command) == 1
    assert "3.png is empty" in capsys.readouterr().err
    assert not list((tmp_path / "out").iterdir())
    assert main([*command, "--skip-unreadable"]) == 0
    printed = capsys.readouterr()
    assert printed.out == "images 9\nclasses 2\nshards 1\n"
    assert "skipped 1 of 10" in printed.err
    assert read_images(tmp_path / "out").image(0).size == (12, 8)
    assert main(command) == 1
    assert "is not empty" in capsys.readouterr().err


def test_overwriting_replaces_the_shards_and_nothing_else(shards, tmp_path, write, capsys):
    out, notes = shards[0].parent, write("mine", "packed/notes.txt")
    assert main(["pack", str(tmp_path / "data"), "--out", str(out), "--overwrite"]) == 0
    assert {*out.iterdir()} == {shards[0], out / "index.jsonl", notes}
    assert len(read_images(out)) == 10
    for source in out, shards[0]:
        assert main(["pack", str(source), "--out", str(out), "--overwrite"]) == 1
        assert "is an input" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("files", "stored"),
    [
        (["ann/a.png", "mnt/disk/b.png"], ["a.png", "b.png"]),
        (["ann/x/a.png", "mnt/disk/y/a.png"], ["x/a.png", "y/a.png"]),
        (["ann/a.png", "ann/x/z/a.png", "ann/y/z/a.png"], ["a.png", "x/z/a.png", "y/z/a.png"]),
    ],
)
def test_the_index_keeps_only_the_folders_that_tell_images_apart(pictures, files, stored):
    folder = pictures(*files)
    images = read_images([folder / name for name in files], labelled=False)
    for out in folder / "packed", folder / "packed-again":
        (shard,) = pack_images(images, out)
        images = read_images(out, labelled=False)
        assert sorted(images.names) == [f"{shard}[{name}]" for name in stored]
