import math
from collections import namedtuple

import numpy as np
import pytest
from helpers import assert_same

import sampan as sp
from sampan.formats.snapshot import pack, unpack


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
