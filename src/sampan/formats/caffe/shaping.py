"""Translators for the layers that join, cut and reshape blobs."""

from __future__ import annotations

import itertools

from sampan.formats.caffe.draft import MAX_BLOBS, Draft, Translator
from sampan.formats.caffe.fields import Fields
from sampan.formats.caffe.files import MAX_AXES


def _concat(draft: Draft, given: Fields) -> list[str]:
    return draft.add("Concat", draft.bottoms, dim=draft.axis(given.either("axis", "concat_dim")))


def _slice(draft: Draft, given: Fields) -> list[str]:
    axis = draft.axis(given.either("axis", "slice_dim"))
    size, count = draft.shape[axis], len(draft.layer.top)
    if not given.slice_point and size % count:
        raise ValueError(f"{size} does not divide among {count} tops; give slice_point")
    edges = [0, *(given.slice_point or range(size // count, size, size // count)), size]
    sizes = [stop - start for start, stop in itertools.pairwise(edges)]
    if len(sizes) != count or min(sizes) < 1:
        raise ValueError(f"for {count} tops, {count - 1} slice_points must rise within {size}")
    return draft.add("Split", draft.bottoms, split_size=sizes, dim=axis)


def _split(draft: Draft, _: None) -> list[str]:
    return [draft.add("Identity", draft.bottoms)[0] for _ in draft.layer.top]


def _flatten(draft: Draft, given: Fields) -> list[str]:
    start, end = draft.axis(given.axis), draft.axis(given.end_axis)
    return draft.add("Flatten", draft.bottoms, start_dim=start, end_dim=end)


def _reshape(draft: Draft, given: Fields) -> list[str]:
    rank, shape = len(draft.shape), given.shape.dim
    start = given.axis if given.axis >= 0 else rank + given.axis + 1  # -1 is after the last axis
    stop = rank if given.num_axes == -1 else start + given.num_axes
    if not 0 <= start <= stop <= rank:
        raise ValueError(f"axis {given.axis} and num_axes {given.num_axes} leave {draft.shape}")
    if len(shape) > MAX_AXES:
        raise ValueError(f"its shape has over {MAX_AXES} axes")
    return draft.add("Reshape", draft.bottoms, shape=shape, start=start, stop=stop)


def _crop(draft: Draft, given: Fields) -> list[str]:
    count, offsets = len(draft.shape) - draft.axis(given.axis), given.offset or [0]
    if len(offsets) not in (1, count):
        raise ValueError(f"offset is given {len(offsets)} times for {count} cropped axes")
    if len(draft.shape_of(draft.bottoms[1])) != len(draft.shape):
        raise ValueError("its bottoms must have the same number of axes")
    return draft.add("Crop", draft.bottoms, offsets=offsets * (count // len(offsets)))


def _tile(draft: Draft, given: Fields) -> list[str]:
    if given.tiles < 1:
        raise ValueError(f"tiles must be positive, not {given.tiles}")
    return draft.add("Repeat", draft.bottoms, count=given.tiles, dim=draft.axis(given.axis))


TRANSLATORS = {
    "Concat": Translator(_concat, "concat_param", range(1, MAX_BLOBS + 1)),
    "Crop": Translator(_crop, "crop_param", range(2, 3)),
    "Flatten": Translator(_flatten, "flatten_param"),
    "Reshape": Translator(_reshape, "reshape_param"),
    "Slice": Translator(_slice, "slice_param"),
    "Split": Translator(_split),
    "Tile": Translator(_tile, "tile_param"),
}
