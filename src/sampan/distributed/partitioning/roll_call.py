"""Catching a rank that reads split weights by itself, which would wait for the others for ever."""

from __future__ import annotations

import numpy as np

from sampan.distributed.group import Group


def call_roll(group: Group, is_reading: bool) -> None:
    """Ranks answer before each read between steps, and once more when the callbacks are done."""
    if 0 < group.sum(np.array([is_reading], np.int64))[0] < group.size:
        raise RuntimeError(
            "partition: only some ranks read a split parameter between steps, and that takes all "
            "who hold a share; read or clone() it on every rank, and then use it on one"
        )
