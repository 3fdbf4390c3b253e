"""`sampan.save` and `sampan.load`."""

import io
import pickle

import pytest
from helpers import assert_same

import sampan as sp
from sampan import nn, optim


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
