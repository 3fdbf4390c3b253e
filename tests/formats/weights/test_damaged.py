"""Files that are cut, corrupt or hostile give a ValueError that names them, in little memory."""

import importlib
import pickle
import random
import struct
import tracemalloc
import zipfile

import foreign_weights as files
import numpy as np
import pytest
import safetensors.numpy
from helpers import examples

from sampan.formats import read_weights
from sampan.formats.weights import binary, pickles

MATRIX = np.arange(6, dtype="f4").reshape(2, 3)
VALUES = np.float32([5, 6])
ARRAYS = {"w": MATRIX.T, "b": np.int32([1, -2])}
VIEW = files.torch_pickle([2, 2], [1, 2], 1)
SPARSE = ("s", [2, 4], "csr", VALUES, [0, 1, 2], [3, 0])


def same(data):
    return data


# The bytes to damage, and what then wraps them, so that no checksum hides the damage
SOUND = {
    "snapshot": (
        files.singa_snapshot(ARRAYS | {"t": files.singa_tensor(MATRIX, (3, 2), (1, 3))}),
        same,
    ),
    **{f"pickle {n}": (pickle.dumps(ARRAYS, n), same) for n in (0, 2, 4, 5)},
    "states": (files.npz(ARRAYS), lambda data: files.zipped({"tensor_dict.npz": data})),
    "npz": (files.npz(ARRAYS, zipfile.ZIP_DEFLATED), same),
    "npy": (files.npy(MATRIX), lambda data: files.zipped({"w.npy": data})),
    "parameter": (files.paddle_parameter(MATRIX), same),
    "sparse": (files.paddle_parameter(*SPARSE[3:]), same),
    "merged": (files.paddle_merged(SPARSE, ("w", [2, 3], "", MATRIX)), same),
    "text": (b"0,4,4\n1.5,2\n-3,4e1\n", same),
    "torch zip": (files.torch_zip(VIEW), same),
    "torch pickle": (VIEW, files.torch_zip),
    "torch legacy": (files.torch_legacy(VIEW), same),
    "safetensors": (safetensors.numpy.save({"w": MATRIX}), same),
}


def mutated(data, rng):
    data = bytearray(data)
    for _ in range(rng.choice([1, 1, 2, 4])):
        at, source = rng.randrange(len(data) + 1), rng.randrange(len(data) + 1)
        piece = rng.choice(
            [rng.randbytes(1), data[source : source + rng.randrange(12)], b"\xff" * 8, b"\0", b"9"]
        )
        data[at : at + rng.choice([0, 1, len(piece), len(piece)])] = piece
    return bytes(data[: rng.randrange(len(data) + 1)] if rng.random() < 0.1 else data)


@pytest.mark.parametrize("kind", SOUND)
def test_fuzzed_files(tmp_path, kind):
    (data, wrap), rng, path = SOUND[kind], random.Random(kind), tmp_path / "fuzzed"
    path.write_bytes(wrap(data))
    assert read_weights(path)
    messages = []
    for _ in range(examples(150)):
        path.write_bytes(wrap(mutated(data, rng)))
        try:
            for tensor in read_weights(path).values():
                assert tensor.numpy().shape == tensor.shape
        except ValueError as error:
            messages.append(str(error))
    assert messages
    assert [x for x in messages if str(path) not in x or not x.isprintable()] == []


@pytest.mark.parametrize("kind", sorted(SOUND.keys() - {"snapshot", "sparse", "text"}))
def test_no_cut_goes_unnoticed(tmp_path, kind):
    """The other three can be cut to a smaller file that is sound."""
    data, wrap = SOUND[kind]
    for length in range(len(data) - 1, -1, -max(1, len(data) // examples(20))):
        (tmp_path / "cut").write_bytes(wrap(data[:length]))
        with pytest.raises(ValueError, match="cut"):
            read_weights(tmp_path / "cut")


def doubling(levels):
    value = [0]
    for _ in range(levels):
        value = (value, value)
    return value


def with_size(data, size):
    """A zip file whose one member declares another size."""
    at = data.rindex(b"PK\1\2") + 24
    return data[:at] + struct.pack("<I", size) + data[at + 4 :]


ARRAY = pickle.dumps(MATRIX, 2)
ZEROS = {"w.npy": files.npy(np.zeros(2**20, "f4"))}
REFUSED = {
    "is empty": b"",
    "none of the formats": b"weights\0",
    "start with 0,4,COUNT": b"0.5,1.5\n",
    "git lfs pull": b"version https://git-lfs.github.com/spec/v1\n",
    "tar or gzip": b"\x1f\x8b\x08",
    "not PyTorch's": files.zipped({"notes.txt": b""}),
    "TorchScript": files.zipped({"a/data.pkl": b"", "a/constants.pkl": b""}),
    "big-endian": files.zipped({"a/data.pkl": VIEW, "a/byteorder": b"big"}),
    "lacks the member 'a/data/0'": files.zipped({"a/data.pkl": VIEW}),
    "give the whole file": VIEW,
    "needs 7 values of a storage that has 6": files.torch_zip(
        files.torch_pickle([2, 3], [3, 1], 1)
    ),
    "needs 9 values": files.torch_zip(files.torch_pickle([2, 3], [6, 1], count=100)),
    "sizes of 'w' are corrupt": files.torch_zip(files.torch_pickle([2], [-1], 3)),
    "but the strides": files.torch_zip(files.torch_pickle([2], [1, 1])),
    "claim to unpack": files.torch_zip(files.torch_pickle([2**20, 2**20], [0, 0])),
    "a storage needs 4,398,046,511,104 bytes": files.torch_legacy(VIEW, 2**40),
    "bytes claim to unpack": files.zipped(ZEROS, zipfile.ZIP_DEFLATED),
    "Bad CRC": with_size(files.zipped(ZEROS, zipfile.ZIP_DEFLATED), 200),
    "not with deflate": files.npz(ARRAYS, zipfile.ZIP_BZIP2),
    "'w': it is truncated": files.zipped({"w.npy": files.npy(MATRIX).replace(b"(2,", b"(8,")}),
    "pickled objects": files.npz({"w": np.array([None])}),
    "has the type 'O8'": pickle.dumps(np.array([None])),
    r"shape \(255, 3\), but 6 values": ARRAY.replace(b"K\2K\3", b"K\xffK\3"),
    "holds no tensors": b"\x80\2Nr\xff\xff\xff\x7f.",  # a memo of two billion entries
    "corrupt at byte 2": b"\x80\4\x8e" + struct.pack("<Q", 2**40),
    "nested over 32": b"\x80\2N" + b"\x85" * 5000 + b".",
    "contains itself": b"\x80\2]q\0h\0a.",
    "more than 5,000 values": pickle.dumps(doubling(30)),
    "more than 10,000 instructions": b"\x80\2" + b"N" * 10_000 + b".",
    "more than 1,000 characters": pickle.dumps({"k" * 1001: MATRIX}),
    "more than 100 tensors": pickle.dumps([MATRIX] * 101),
    "two tensors named 'a.b'": pickle.dumps({"a.b": MATRIX, "a": {"b": MATRIX}}),
    r"asks for 'a\\x1b.b'": b"\x80\2ca\x1b\nb\n.",
    r"\(65536, 65536\), but 6": files.singa_snapshot(
        {"w": files.singa_tensor(MATRIX, [2**16] * 2)}
    ),
    "needs 12 values": files.singa_snapshot({"w": files.singa_tensor(MATRIX, strides=[9, 1])}),
    "SINGA cannot write": files.singa_snapshot({"w": files.numbers(2, [1])}),
    "needs 4,398,046,511,104 bytes, and 0": struct.pack("<iIQ", 0, 4, 2**40),
    "not a sparse matrix's": files.paddle_parameter(VALUES, [0, 2, 1], [0, 0]),
    "by rows or by columns": files.paddle_parameter(VALUES, [0, 2], [0, 2]),
    "1 bytes more": files.paddle_merged(SPARSE) + b"\0",
    "promises 6 values, but it has 2": b"0,4,6\n1,2\n",
    "line 3 has 1 values, not 2": b"0,4,3\n1,2\n3\n",
    "line 2 is not numbers": b"0,4,2\n1;2\n",
}


@pytest.mark.parametrize("message", REFUSED)
def test_refusals(tmp_path, monkeypatch, message):
    monkeypatch.setattr(binary, "MAX_FREE_BYTES", 2**20)
    monkeypatch.setattr(binary, "MAX_TENSORS", 100)
    monkeypatch.setattr(pickles, "MAX_VALUES", 5000)
    monkeypatch.setattr(pickles, "MAX_INSTRUCTIONS", 10_000)
    (tmp_path / "bad").write_bytes(REFUSED[message])
    importlib.import_module("google.protobuf.message_factory")  # before memory is counted
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match=f"cannot read .*bad: .*{message}"):
            read_weights(tmp_path / "bad")
        assert tracemalloc.get_traced_memory()[1] < 3 * 2**20
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("wrap", [same, files.torch_zip, files.torch_legacy])
@pytest.mark.parametrize("protocol", [0, 2, 5])
def test_no_code_runs(tmp_path, wrap, protocol):
    class MakesAFile:
        def __reduce__(self):
            return open, (str(tmp_path / "made"), "w")

    (tmp_path / "bad").write_bytes(wrap(pickle.dumps({"w": MakesAFile()}, protocol)))
    with pytest.raises(ValueError, match=r"asks for '_?io\.open'"):
        read_weights(tmp_path / "bad")
    assert not (tmp_path / "made").exists()
