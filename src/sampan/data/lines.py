"""Plain text with an example a line, alone or in line-aligned files."""

from __future__ import annotations

from collections.abc import Mapping

from sampan.data.dataset import Dataset, Origin
from sampan.data.text import Files, name_of, paths_of, read_text, split_lines


def read_lines(files: Files, *, encoding: str = "utf-8") -> Dataset:
    """The field "text". A blank line is an example too."""
    return Dataset.concatenate(
        [parse_lines(read_text(path, encoding), name_of(path)) for path in paths_of(files)]
    )


def parse_lines(text: str, name: str) -> Dataset:
    lines = split_lines(text)
    return Dataset({"text": lines}, [Origin(name, number + 1) for number in range(len(lines))])


def read_aligned(fields: Mapping[str, Files], *, encoding: str = "utf-8") -> Dataset:
    """A field for each entry, whose files match those of the other entries line by line."""
    paths = {field: paths_of(files) for field, files in fields.items()}
    if len({len(each) for each in paths.values()}) != 1:
        counts = " and ".join(f"{len(each)} for {field}" for field, each in paths.items())
        raise ValueError(f"line-aligned files must be equally many, but there are {counts}")
    groups = (dict(zip(paths, group, strict=True)) for group in zip(*paths.values(), strict=True))
    return Dataset.concatenate([_side_by_side(group, encoding) for group in groups])


def _side_by_side(paths: Mapping[str, str], encoding: str) -> Dataset:
    sides = {field: read_lines(path, encoding=encoding) for field, path in paths.items()}
    shortest = min(sides.values(), key=len)
    count = len(shortest)
    # Blank lines after the end of the shortest file have no partner and nothing to lose.
    if any(line.strip() for side in sides.values() for line in side["text"][count:]):
        counts = " and ".join(f"{name_of(paths[f])} has {len(s):,}" for f, s in sides.items())
        raise ValueError(
            f"line-aligned files must have equally many lines, but {counts}; "
            "look for a missing line, or for a line break or carriage return within a sentence"
        )
    fields = {field: side["text"][:count] for field, side in sides.items()}
    return next(iter(sides.values()))[:count].with_fields(**fields).select(*fields)
