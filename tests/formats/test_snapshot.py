"""`Snapshot`, nested state, and `sampan.save` and `sampan.load`."""

import errno
import io
import json
import math
import os
import pickle
import struct
import zlib
from collections import namedtuple

import numpy as np
import pytest
import safetensors.numpy
from helpers import assert_same

import sampan as sp
from sampan import nn, optim, tasks
from sampan.formats import load_weights, read_weights
from sampan.formats.pretrained import Pretrained
from sampan.formats.snapshot import pack, unpack


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.safetensors"


def round_trip(tensors, path):
    sp.Snapshot(tensors).save(path)
    return sp.Snapshot.load(path).tensors


def test_every_dtype_and_shape_survives(path):
    dtypes = [sp.bool, sp.uint8, sp.int32, sp.int64, sp.float32, sp.float64]
    tensors = {dtype.name: sp.arange(6).reshape(2, 3).to(dtype) for dtype in dtypes}
    tensors |= {"scalar": sp.tensor(1.5), "empty": sp.zeros(0, 3)}
    loaded = round_trip(tensors, path)
    assert loaded.keys() == tensors.keys()
    for name, tensor in tensors.items():
        np.testing.assert_array_equal(loaded[name].numpy(), tensor.numpy(), strict=True)


def test_metadata_survives(path):
    metadata = {"labels": ["好", "\n"], "sizes": {"hidden": 3}, "none": None}
    sp.Snapshot({}, metadata).save(path)
    assert sp.Snapshot.load(path).metadata == metadata


def test_views_of_one_tensor_reload_equal(path):
    whole = sp.arange(6.0).reshape(2, 3)
    views = {"whole": whole, "transposed": whole.T, "first": whole[0], "second": whole[1]}
    loaded = round_trip(views, path)
    assert {name: x.tolist() for name, x in loaded.items()} == {
        name: x.tolist() for name, x in views.items()
    }


def test_tied_weights_are_saved_once_and_stay_one_parameter(path):
    def tied():
        model = nn.Sequential(nn.Embedding(5, 3), nn.Linear(3, 5, bias=False))
        model[1].weight = model[0].weight
        return model

    saved, restored = tied(), tied()
    loaded = round_trip(saved.state_dict(), path)
    assert list(safetensors.numpy.load_file(path)) == ["0.weight"]
    assert loaded["0.weight"] is loaded["1.weight"]
    restored.load_state_dict(loaded)
    assert len(list(restored.parameters())) == 1
    assert sp.equal(restored[1].weight, saved[0].weight)


def test_loaded_tensors_do_not_depend_on_the_file(path):
    loaded = round_trip({"x": sp.ones(3)}, path)["x"]
    loaded.add_(1)
    assert sp.Snapshot.load(path).tensors["x"].tolist() == [1, 1, 1]
    path.write_bytes(b"")
    assert loaded.tolist() == [2, 2, 2]


def test_a_failed_save_leaves_the_earlier_file_and_nothing_else(path, monkeypatch):
    def full_disk(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    sp.Snapshot({"x": sp.ones(2)}).save(path)
    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(OSError, match=r"No space left.*model\.safetensors'"):
        sp.Snapshot({"x": sp.zeros(2)}).save(path)
    assert sp.Snapshot.load(path).tensors["x"].tolist() == [1, 1]
    assert list(path.parent.iterdir()) == [path]


def test_a_file_cut_anywhere_is_refused(path):
    sp.Snapshot({"x": sp.ones(4)}).save(path)
    whole = path.read_bytes()
    for length in range(len(whole)):
        path.write_bytes(whole[:length])
        with pytest.raises(ValueError, match="is truncated"):
            sp.Snapshot.load(path)


def test_every_flipped_bit_is_refused(path):
    """By `read_weights`, which would also take the file for another program's."""
    tied = sp.ones(2, dtype=sp.int32)
    sp.Snapshot({"a": tied, "b": tied}, {"é": 1}).save(path)
    whole = path.read_bytes()
    with path.open("r+b", buffering=0) as file:
        for bit in range(8 * len(whole)):
            damaged = bytearray(whole)
            damaged[bit // 8] ^= 1 << bit % 8
            file.seek(0)
            file.write(damaged)
            with pytest.raises(ValueError, match=path.name):
                read_weights(path)


@pytest.mark.parametrize(
    "read",
    [
        sp.Snapshot.load,
        sp.load,
        lambda path: load_weights(nn.Linear(2, 2), path),
        lambda path: Pretrained(path.parent).weights(),
        tasks.load,
    ],
)
def test_every_reader_checks_the_checksum(path, read):
    sp.Snapshot(nn.Linear(2, 2).state_dict()).save(path)
    whole = path.read_bytes()
    path.write_bytes(whole[:-3] + bytes([whole[-3] ^ 1]) + whole[-2:])
    with pytest.raises(ValueError, match="is damaged or was altered"):
        read(path)


def test_the_checksum_is_as_documented_and_survives_another_layout(path):
    sp.Snapshot({"b": sp.ones(1, 2), "a": sp.tensor(True)}).save(path)
    text = '{"format_version": 1, "aliases": {}, "metadata": {}}'
    covered = f"sampan\n{text}\na\nbool\n[]\n\1b\nfloat32\n[1, 2]\n".encode()
    crc = zlib.crc32(covered + struct.pack("<2f", 1, 1))
    with safetensors.safe_open(path, "numpy") as file:
        entries = file.metadata()
    assert json.loads(entries["sampan"]) == json.loads(text) | {"crc32": f"{crc:08x}"}
    arrays = safetensors.numpy.load(path.read_bytes())
    safetensors.numpy.save_file(arrays, path, entries | {"format": "pt"})
    assert sp.load(path)["b"].tolist() == [[1, 1]]


def test_saving_twice_gives_the_same_bytes(path):
    snapshot, written = sp.Snapshot({"x": sp.rand(3), "y": sp.rand(2).bfloat16()}, {"a": 1}), set()
    for _ in range(8):
        snapshot.save(path)
        written.add(path.read_bytes())
    assert len(written) == 1


def test_a_pickle_is_refused_unread(path):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(path.parent / "ran"),)

    path.write_bytes(pickle.dumps(MakesFolder()))
    with pytest.raises(ValueError, match="not a safetensors file"):
        sp.Snapshot.load(path)
    assert not (path.parent / "ran").exists()


def test_a_header_that_claims_more_than_the_file_holds_is_refused(path):
    entry = {"dtype": "F32", "shape": [2**40], "data_offsets": [0, 2**42]}
    header = json.dumps({"x": entry}).encode()
    path.write_bytes(struct.pack("<Q", len(header)) + header)
    with pytest.raises(ValueError, match="is truncated"):
        sp.Snapshot.load(path)


def header(**changes):
    return {"sampan": json.dumps({"format_version": 1, "aliases": {}, "metadata": {}} | changes)}


@pytest.mark.parametrize(
    ("entries", "dtype", "message"),
    [
        (None, "float32", "Sampan did not write it"),
        ({"format": "pt"}, "float32", "Sampan did not write it"),
        (header(format_version=2), "float32", "format version 2.*upgrade"),
        (header(format_version="1"), "float32", "header is damaged"),
        (header(aliases={"y": "absent"}), "float32", "header is damaged"),
        (header(metadata=[]), "float32", "header is damaged"),
        ({"sampan": "{"}, "float32", "header is damaged"),
        (header(), "int16", "unsupported type"),
    ],
)
def test_foreign_newer_and_damaged_files_are_told_apart(path, entries, dtype, message):
    safetensors.numpy.save_file({"x": np.ones(2, dtype)}, path, entries)
    with pytest.raises(ValueError, match=message):
        sp.Snapshot.load(path)


def test_only_tensors_can_be_saved():
    with pytest.raises(TypeError, match="x is a ndarray, not a tensor"):
        sp.Snapshot({"x": np.ones(2)})


def trained():
    model = nn.Linear(2, 3)
    optimizer = optim.Adam(model.parameters())
    model(sp.randn(2)).sum().backward()
    optimizer.step()
    return model, optimizer


def test_a_checkpoint_comes_back(tmp_path, device):
    (model, optimizer), (other, other_optimizer) = trained(), trained()
    checkpoint = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "epoch": 3}
    sp.save(checkpoint, tmp_path / "last.pt")
    loaded = sp.load(str(tmp_path / "last.pt"), map_location=device, weights_only=True)
    assert (loaded["epoch"], loaded["model"]["bias"].device) == (3, device)
    other.load_state_dict(loaded["model"])
    other_optimizer.load_state_dict(loaded["optimizer"])
    assert_same(other.state_dict(), model.state_dict())
    assert_same(other_optimizer.state_dict(), optimizer.state_dict())


def test_tensors_with_one_path_stay_apart_in_an_open_file():
    a, b, c = sp.arange(3)
    for value in (a, {"a/b": a, "a": {"b": b}, "__metadata__": c}):
        sp.save(value, file := io.BytesIO())
        file.seek(0)
        assert_same(sp.load(file), value)


def test_a_saved_state_dict_is_a_plain_snapshot_and_the_reverse(tmp_path):
    state, path = nn.Linear(2, 3).state_dict(), tmp_path / "weights"
    sp.save(state, path)
    assert_same(sp.Snapshot.load(path).tensors, state)
    sp.Snapshot(state).save(path)
    assert_same(sp.load(path), state)


def test_other_files_are_refused(tmp_path):
    (path := tmp_path / "file").write_bytes(pickle.dumps({"epoch": 3}))
    with pytest.raises(ValueError, match="read_weights reads the files of PyTorch"):
        sp.load(path, weights_only=False)
    sp.Snapshot({}, {"$saved": {"$tensor": "absent"}}).save(path)
    with pytest.raises(ValueError, match="structure is damaged"):
        sp.load(path)


def test_a_module_is_told_the_version_that_saved_its_state(tmp_path):
    class Versioned(sp.nn.Linear):
        _version = 3

        def _load_from_state_dict(self, state, prefix, metadata, *rest):
            self.saved_by = metadata.get("version")
            super()._load_from_state_dict(state, prefix, metadata, *rest)

    model = sp.nn.Sequential(Versioned(1, 1))
    sp.save({"model": model.state_dict()}, tmp_path / "saved")
    model.load_state_dict(sp.load(tmp_path / "saved")["model"])
    assert model[0].saved_by == 3


def test_nested_state_comes_back_from_a_file_with_its_types(tmp_path):
    plain = {"betas": (0.1, 1 / 3), 0: [None, -math.inf, 2**100], "x": {"$tensor": "text"}}
    arrays = {"moments": {0: sp.randn(2)}, "key": np.array([2**32 - 1], np.uint32)}
    tensors, packed = pack({"plain": plain, **arrays})
    assert list(tensors) == ["moments/0"]
    sp.Snapshot(tensors, packed).save(tmp_path / "state")
    snapshot = sp.Snapshot.load(tmp_path / "state")
    state = unpack(snapshot.tensors, snapshot.metadata)
    assert state.pop("plain") == plain
    assert_same(state, arrays)


def test_an_object_that_only_code_could_rebuild_is_refused_by_name():
    with pytest.raises(TypeError, match="cannot save carried/0, a Memory"):
        pack({"carried": [namedtuple("Memory", "h")(1)]})
