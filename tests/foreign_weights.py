"""SINGA's, Paddle's and PyTorch's files, written byte by byte from their layouts."""

import io
import struct
import zipfile

import numpy as np


def varint(value):
    value, data = value % 2**64, b""
    while value > 127:
        value, data = value >> 7, data + bytes([value & 127 | 128])
    return data + bytes([value])


def numbers(field, values):
    return b"".join(varint(field << 3) + varint(value) for value in values)


def nested(field, data):
    return varint(field << 3 | 2) + varint(len(data)) + data


def sized(data):
    return struct.pack("<Q", len(data)) + data


def singa_tensor(stored, shape=None, strides=()):
    """`stored` has the values in the order of their storage."""
    kind, field = {"float32": (0, 4), "float64": (4, 5), "int32": (2, 6)}[stored.dtype.name]
    data = b"".join(map(varint, stored.ravel().tolist())) if kind == 2 else stored.tobytes()
    head = numbers(1, shape or stored.shape) + numbers(2, [kind]) + numbers(3, strides)
    return head + nested(field, data)


def singa_snapshot(records):
    """Its values are arrays, or else the records' bytes."""
    return b"".join(
        b"sg\1\0" + sized(name.encode()) + sized(x if isinstance(x, bytes) else singa_tensor(x))
        for name, x in records.items()
    )


def zipped(members, method=zipfile.ZIP_STORED):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w", method) as archive:
        for name, data in members.items():
            archive.writestr(zipfile.ZipInfo(name), data, method)
    return file.getvalue()


def npy(array):
    np.save(file := io.BytesIO(), array)
    return file.getvalue()


def npz(arrays, method=zipfile.ZIP_STORED):
    return zipped({f"{name}.npy": npy(array) for name, array in arrays.items()}, method)


def singa_states(arrays):
    return zipped({"tensor_dict.npz": npz(arrays), "states_attr.json": b"{}"})


def paddle_parameter(values, *indices):
    header = struct.pack("<iIQ", 0, values.itemsize, values.size)
    return header + values.tobytes() + b"".join(np.int32(x).tobytes() for x in indices)


def paddle_merged(*parameters):
    """Each is a name, dims, a sparse format or "", the values, and any indices."""
    model = nested(1, b"nn")
    for name, dims, layout, values, *_ in parameters:
        fields = nested(1, name.encode()) + numbers(2, [values.size]) + numbers(9, dims)
        model += nested(3, fields + numbers(14, [bool(layout)]) + nested(15, layout.encode()))
    config = nested(1, model) + nested(6, b"./output")
    return sized(config) + b"".join(paddle_parameter(*x[3:]) for x in parameters)


def paddle_pass(folder, arrays):
    folder.mkdir(parents=True)
    for name, array in arrays.items():
        (folder / name).write_bytes(paddle_parameter(array))
    for name in ("done", "path.txt", "trainer_config.py"):
        (folder / name).write_text("PaddlePaddle 0.9.0\n")
    return folder


def _text(text):
    return b"X" + struct.pack("<I", len(text)) + text.encode()


def _integers(values):
    return b"(" + b"".join(b"L%dL\n" % x for x in values) + b"t"


def torch_pickle(shape, strides, offset=0, count=6):
    """{"w": a view of the float32 storage "0"}, whatever it claims."""
    storage = _text("storage") + b"ctorch\nFloatStorage\n" + _text("0") + _text("cpu")
    view = b"(%bL%dL\ntQL%dL\n%b%b" % (storage, count, offset, _integers(shape), _integers(strides))
    return b"\x80\x02}" + _text("w") + b"ctorch._utils\n_rebuild_tensor_v2\n(" + view + b"\x89NtRs."


def torch_zip(pickled):
    return zipped({"a/data.pkl": pickled, "a/data/0": np.arange(6, dtype="f4").tobytes()})


def torch_legacy(pickled, count=6):
    start = b"\x80\x02\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19.\x80\x02M\xe9\x03.\x80\x02}."
    storage = struct.pack("<Q", count) + np.arange(6, dtype="f4").tobytes()
    return start + pickled + b"\x80\x02]" + _text("0") + b"a." + storage
