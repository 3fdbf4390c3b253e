"""The one reader of .npz files, against NumPy's."""

import io

import numpy as np
import pytest

from sampan.data.archives import Archive

ARRAYS = {
    "columns": np.asfortranarray(np.arange(6.0).reshape(2, 3)),
    "big-endian": np.arange(3, dtype=">i4"),
    "text": np.array(["a", "bc"]),
    "scalar": np.float32(2),
    "empty": np.zeros((0, 2)),
}


def saved(save, **arrays):
    save(file := io.BytesIO(), **arrays)
    return file.getvalue()


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_arrays_are_what_numpy_saved(save):
    archive = Archive(io.BytesIO(saved(save, **ARRAYS)))
    assert archive.array_names == list(ARRAYS)
    for name, array in ARRAYS.items():
        np.testing.assert_array_equal(archive.array(name), array, strict=True)


def test_a_header_that_was_damaged_into_a_smaller_shape_fails_the_checksum():
    data = saved(np.savez, x=np.zeros(90_000)).replace(b"(90000,", b"(10000,")
    with pytest.raises(ValueError, match="Bad CRC"):
        Archive(io.BytesIO(data)).array("x")
