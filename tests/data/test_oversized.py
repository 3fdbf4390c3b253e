"""Each limit on data files, with input just past it or far past it."""

import gzip
import io
import json
import struct
import tarfile
import tracemalloc
import zipfile
from types import SimpleNamespace

import pytest
from numpy.lib import format as npy
from PIL import Image

from sampan import data
from sampan.data import files
from sampan.data.files import MAX_LINE_BYTES, MAX_NESTING, read_text
from sampan.data.images.folders import MAX_FOLDER_DEPTH
from sampan.data.tables.dialect import MAX_COLUMNS
from sampan.data.tables.reader import MAX_ABSENT_CELLS
from sampan.tasks.language_model import read_tokens

MIB = 1 << 20


def refusal(read, path, most_bytes):
    """The message. A reader that takes little memory cannot have read much, and so is quick."""
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match=path.name) as caught:
            read(path)
        assert tracemalloc.get_traced_memory()[1] < most_bytes
    finally:
        tracemalloc.stop()
    return str(caught.value)


def provide(path):
    return data.provider([data.integer_value(2)])(lambda settings, file: [0])(path)


@pytest.mark.parametrize(
    ("read", "name", "size", "message"),
    [
        (data.read_table, "a.csv", 1000, "line 3 is too long"),
        (data.read_table, "a.csv", 3000, "such a file may have 2,147,483,648 bytes"),
        (data.read_config, "a.toml", 1000, "such a file may have 1,048,576 bytes"),
        (data.read_vectors, "a.vec", 1000, "line 3: a vector is too long"),
        (data.read_images, "a.txt", 1000, "line 3 is too long; a line may have 8,192"),
        (provide, "a.list", 1000, "line 3 is too long; a line may have 8,192"),
    ],
)
def test_a_huge_line_or_file_is_refused_from_its_beginning(write, read, name, size, message):
    path = write("a 1.5\nb 2.5\n", name)
    with path.open("r+b") as file:
        file.truncate(size * MIB)  # a hole, which takes no room
    assert message in refusal(read, path, 3 * MAX_LINE_BYTES)


@pytest.mark.parametrize("end", ["\n", "\r", "\r\n"])
@pytest.mark.parametrize("before", range(9))
def test_a_line_is_measured_wherever_the_chunks_part_it(write, before, end):
    def read(length):
        return read_text(write("a" * before + end + "b" * length + end + "c"), longest_line=8)

    assert read(8) == "a" * before + "\nbbbbbbbb\nc"
    with pytest.raises(ValueError, match="a line may have 8 bytes"):
        read(9)


def test_a_language_models_corpus_may_be_one_line(write):
    word = "a" * (MAX_LINE_BYTES + 1)
    assert read_tokens(write(word), "word", "utf-8")[0] == word


def test_endless_standard_input_is_refused(monkeypatch):
    endless = SimpleNamespace(read=lambda count: b"y\n" * (count // 2))
    monkeypatch.setattr("sys.stdin", SimpleNamespace(buffer=endless))
    with pytest.raises(ValueError, match="standard input is too long"):
        read_text("-", most=3 * MIB)


@pytest.mark.parametrize(
    ("read", "name", "start"),
    [
        (data.read_lines, "a.txt.gz", b""),
        (data.read_images, "images-idx3-ubyte.gz", struct.pack(">4I", 0x803, 10**7, 32, 32)),
        (data.read_images, "train.bin.gz", b""),
    ],
    ids=["text", "IDX", "CIFAR"],
)
def test_a_gzip_bomb_is_refused(write, monkeypatch, read, name, start):
    monkeypatch.setattr(files, "MAX_FREE_BYTES", MIB)
    bomb = gzip.compress(start) + gzip.compress(b"\n" * MIB) * 10_000
    assert "unpacks to over 100 times" in refusal(read, write(bomb, name), 50 * MIB)


def test_a_zip_bomb_is_refused_unread(tmp_path):
    path = tmp_path / "a.npz"
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        header = io.BytesIO()
        form = {"descr": "|u1", "fortran_order": False, "shape": (10**6, 32, 32)}
        npy.write_array_header_1_0(header, form)
        archive.writestr("images.npy", header.getvalue())
        archive.getinfo("images.npy").file_size += 1024 * 10**6  # only the claim is looked at
    assert "unpacks to over 100 times" in refusal(data.read_images, path, MIB)


@pytest.mark.parametrize(
    ("read", "written"),
    [
        (data.read_table, ",".join),
        (data.read_table, lambda cells: '"' + "\t".join(cells) + "\n" + "\t".join(cells)),
        (data.read_table, lambda cells: json.dumps(dict.fromkeys(cells, 1))),
        (data.read_conll, " ".join),
    ],
    ids=["CSV", "TSV without quoting", "JSON Lines", "CoNLL"],
)
def test_too_many_columns_are_refused(write, read, written):
    with pytest.raises(ValueError, match="there are 16,385 columns"):
        read(write(written(list(map(str, range(MAX_COLUMNS + 1))))))


def test_objects_that_each_have_their_own_key_are_refused(write):
    keys = range(int(MAX_ABSENT_CELLS**0.5) + 2)
    path = write("".join(f'{{"{key}": 1}}\n' for key in keys), "a.jsonl")
    assert "a key is a column" in refusal(data.read_table, path, 20 * MIB)


def lists(depth):
    return "[" * depth + "]" * depth


@pytest.mark.parametrize(
    ("read", "name", "written"),
    [
        (data.read_table, "a.jsonl", lambda n: f'{{"a": {lists(n - 1)}}}'),
        (data.read_config, "a.toml", lambda n: f"a = {lists(n - 1)}"),
        (data.read_config, "a.toml", lambda n: ".".join("a" * n) + " = 1"),
        (data.read_config, "a.toml", lambda n: "[" + " . ".join(['"a"'] * (n - 1)) + "]"),
        (data.read_config, "a.ini", lambda n: f"[s]\na = {lists(n - 1)}"),
    ],
    ids=["JSON Lines", "TOML", "a dotted key", "a dotted table", "INI"],
)
def test_nesting_is_read_up_to_the_limit(write, read, name, written):
    assert len(read(write(written(MAX_NESTING), name))) == 1
    for depth in (MAX_NESTING + 1, 100_000):
        with pytest.raises(ValueError, match=f"{name}.*nested too deeply"):
            read(write(written(depth), name))


def test_a_data_file_that_is_taken_for_a_config_is_not_quoted_whole(write):
    with pytest.raises(ValueError, match=r"line +2") as caught:
        data.read_config(write("[s]\n" + "a line\n" * 1000, "a.ini"))
    assert len(str(caught.value)) < 600
    with pytest.raises(ValueError, match="an INI file may have 20,000 lines"):
        data.read_config(write("[s]\n" + "a line\n" * 100_000, "a.ini"))


def test_a_message_lists_only_the_first_of_many_columns(write):
    with pytest.raises(ValueError, match="'c49' and 950 more"):
        data.read_labelled(write(",".join(f"c{n}" for n in range(1000)) + "\n1" + ",1" * 999))


def test_a_tar_header_that_claims_a_terabyte_is_refused(write):
    header = tarfile.TarInfo("x")
    header.type, header.size = tarfile.XHDTYPE, 2**40
    path = write(header.tobuf(tarfile.GNU_FORMAT) + bytes(2048), "a.tar")
    assert "a header claims over" in refusal(data.read_images, path, MIB)


def test_deep_folders_are_refused(pictures):
    with pytest.raises(ValueError, match="nested over 64 deep"):
        data.read_images(pictures("a/" * (MAX_FOLDER_DEPTH + 1) + "x.png"))


def test_a_strip_is_not_enlarged_to_gigabytes():
    with pytest.raises(ValueError, match="would grow to 256 x 5120000"):
        data.ImageTool([Image.new("L", (1, 20_000))]).resize_by_list([256])
