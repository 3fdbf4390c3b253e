"""Files such as `train.list`, which name data files."""

from __future__ import annotations

import os
from collections.abc import Iterator
from pathlib import Path

from sampan.data.text import MAX_LISTED_BYTES, Files, read_text


def listed_files(files: Files, encoding: str = "utf-8") -> list[str]:
    """`files`, with each whose name ends in ".list" replaced by those that it names."""
    found: list[str] = []
    for path in map(Path, [files] if isinstance(files, str | Path) else files):
        if path.suffix.lower() == ".list":
            found += _entries(path, encoding)
        else:
            path.stat()  # a missing file should not take most of an epoch to show
            found.append(str(path))
    return found


def _entries(path: Path, encoding: str) -> Iterator[str]:
    """A path is relative to the list, or failing that, as in Paddle, to the working directory."""
    text = read_text(path, encoding, longest_line=MAX_LISTED_BYTES)
    for number, line in enumerate(text.split("\n"), 1):
        name = line.strip()
        if not name or name.startswith("#"):
            continue
        spellings = [name, name.strip("\"'").replace("\\", "/")]  # as Windows copies a path
        places = [x / os.path.expanduser(y) for x in (path.parent, Path()) for y in spellings]
        found = next((place for place in places if place.exists()), None)
        if found is None:
            raise ValueError(f"{path}, line {number}: there is no file {places[0]}")
        yield str(found)
