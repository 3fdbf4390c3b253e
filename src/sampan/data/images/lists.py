"""List files: on each line an image's path, and perhaps its label."""

from __future__ import annotations

import csv
import io
import os
import re
import warnings
from collections.abc import Iterator

from sampan.data.files import MAX_LISTED_BYTES, name_of, normalized, read_text
from sampan.data.images.folders import is_image_name
from sampan.data.images.labelling import Labels, Part
from sampan.data.images.stores import Files, Strings
from sampan.data.text.labelled import plain_label

_FORM = "each line is an image's path, relative to the list, and then its label"
_SEPARATOR = re.compile(r"\s*[,;]\s*|\s+")


def read_list(path: str, encoding: str) -> Part:
    """A path is relative to the list, or failing that to the working directory."""
    folder = "" if path == "-" else os.path.dirname(path)
    paths, labels = Strings(), Labels()
    text = read_text(path, encoding, longest_line=MAX_LISTED_BYTES)
    for number, line in enumerate(map(str.strip, io.StringIO(text)), 1):
        if not line.strip(",;"):
            continue
        readings = list(_readings(line))
        found = next(((x, rest) for name, rest in readings if (x := _find(folder, name))), None)
        if found:
            paths.append(found[0])
            labels.append(_label(found[1], f"{name_of(path)}, line {number}"))
        elif not line.startswith("#"):
            name = next((name for name, _ in readings if is_image_name(name)), None)
            if name or len(paths):  # before the first image, other lines are titles and headers
                raise ValueError(
                    f"{name_of(path)}, line {number}: there is no file "
                    f"{os.path.join(folder, name or readings[0][0])}; {_FORM}"
                )
    if not len(paths):
        raise ValueError(f"{name_of(path)} names no images; {_FORM}")
    part = labels.of(Files("", paths))
    _warn_of_respellings(part.classes, name_of(path))
    return part


def _warn_of_respellings(classes: list[str], source: str) -> None:
    spellings: dict[str, str] = {}
    for name in classes:
        if (other := spellings.setdefault(plain_label(name), name)) != name:
            warnings.warn(
                f"{source}: the label {name!r} is much like {other!r}; they stay two classes",
                stacklevel=2,
            )
            return


def _readings(line: str) -> Iterator[tuple[str, str]]:
    """Each way to part a line into a path and the rest. Both may hold spaces and commas."""
    if quoted := re.match(r"""(["'])(.+?)\1(?:\s*[,;]\s*|\s+|$)""", line):
        yield quoted[2], line[quoted.end() :]
    for gap in _SEPARATOR.finditer(line):
        yield line[: gap.start()], line[gap.end() :]
    yield line, ""


def _find(folder: str, name: str) -> str | None:
    places = (os.path.join(base, x) for base in (folder, "") for x in _spellings(name))
    return next(filter(os.path.isfile, places), None)


def _spellings(name: str) -> Iterator[str]:
    """As it is written, and as it would be had the list come from Windows, or to or from macOS."""
    yield name
    portable = os.path.expanduser(name.replace("\\", "/"))
    yield from sorted({normalized(form, portable) for form in ("NFC", "NFD")} - {name})


def _label(rest: str, where: str) -> str | None:
    rest = rest.strip(",; \t")
    if rest.startswith('"'):
        cells = next(csv.reader([rest]))
    else:
        cells = re.split(r"[\t;]|,(?! )|(?<=\d) +(?=\d)", rest)
    if len(cells) > 1:
        raise ValueError(
            f"{where}: expected one label after the path, but found {rest!r}; remove the other "
            "columns, or put the label in double quotes"
        )
    return re.sub(r"^(\d+)\.0+$", r"\1", cells[0].strip()) or None
