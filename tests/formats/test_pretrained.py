import sys
from types import SimpleNamespace

import pytest
from helpers import assert_same
from published_bert import CONFIG, tiny_weights, write_tiny

from sampan.formats.pretrained import Pretrained


@pytest.fixture
def folder(tmp_path):
    return write_tiny(tmp_path / "tiny")


def test_a_folder_needs_no_hub(folder, monkeypatch):
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    assert Pretrained(folder).json() == CONFIG
    assert_same(Pretrained(folder).weights(), tiny_weights())
    with pytest.raises(ImportError, match=r"not a folder, .* install the hub extra"):
        Pretrained("owner/name").json()


def test_a_hub_id_is_fetched_or_the_failure_is_one_line(folder, monkeypatch):
    def download(name, file):
        if name != "owner/tiny":
            raise RuntimeError("404\n\nRepository Not Found")
        return str(folder / file)

    monkeypatch.setitem(sys.modules, "huggingface_hub", SimpleNamespace(hf_hub_download=download))
    assert Pretrained("owner/tiny").json() == CONFIG
    with pytest.raises(OSError, match=r"owner/other .* config.json .*: 404 Repository Not Found$"):
        Pretrained("owner/other").json()


@pytest.mark.parametrize("name", ["word", "./absent", "/absent/folder", "a/b/c"])
def test_a_mistyped_path_is_not_sent_to_the_hub(name):
    with pytest.raises(ValueError, match="neither a folder nor a hub id"):
        Pretrained(name)


def test_missing_and_damaged_files_are_named(folder):
    (folder / "config.json").write_text("{")
    (folder / "model.safetensors").write_bytes(b"version https://git-lfs")
    with pytest.raises(ValueError, match=r"has no vocab\.txt"):
        Pretrained(folder).path("vocab.txt")
    with pytest.raises(ValueError, match=r"config\.json is not JSON"):
        Pretrained(folder).json()
    with pytest.raises(ValueError, match="truncated, or not a safetensors file"):
        Pretrained(folder).weights()
