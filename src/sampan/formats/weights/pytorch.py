"""What `torch.save` writes: a zip file since PyTorch 1.6, and a row of pickles before."""

from __future__ import annotations

from sampan.data.archives import Archive
from sampan.formats.weights.binary import Allowance, Arrays, Cursor
from sampan.formats.weights.pickled_arrays import KNOWN, find_arrays, storage_of
from sampan.formats.weights.pickles import Unpickler

LEGACY_MAGIC = 0x1950A86A20F9469CFC6C  # the first pickle holds only this


def read_zip(archive: Archive, pickle: str, allowance: Allowance) -> Arrays:
    """`pickle` names the member FOLDER/data.pkl. Each storage is FOLDER/data/KEY."""
    folder = pickle.removesuffix("data.pkl")
    if f"{folder}constants.pkl" in archive.names:
        raise ValueError(
            "it is a TorchScript program, and Sampan runs no code from a file; "
            "save torch.jit.load(path).state_dict(), or export the model to ONNX"
        )
    if f"{folder}byteorder" in archive.names and archive.read(f"{folder}byteorder") != b"little":
        raise ValueError("it is from a big-endian machine; load and save it with PyTorch here")
    root = Unpickler(archive.read(pickle), KNOWN).load()
    return find_arrays(root, allowance, lambda key: archive.read(f"{folder}data/{key}"))


def read_legacy(data: bytes, allowance: Allowance) -> Arrays:
    """Five pickles, and then each storage after a count of its elements."""
    unpickler = Unpickler(data, KNOWN)
    _magic, _version, _machine, root, keys = (unpickler.load() for _ in range(5))
    dtypes = {key: dtype for key, dtype, _ in map(storage_of, unpickler.persistent_ids)}
    is_listed = isinstance(keys, list) and all(isinstance(key, str) for key in keys)
    if not is_listed or set(keys) != set(dtypes):
        raise ValueError("its list of storages is corrupt")
    cursor, storages = Cursor(data, unpickler.file.tell()), {}
    for key in keys:
        (count,) = cursor.numbers("Q", "the size of a storage")
        storages[key] = cursor.take(count * dtypes[key].itemsize, "a storage")
    return find_arrays(root, allowance, storages.__getitem__)
