"""A picture of which classes are taken for which."""

from __future__ import annotations

import io
import warnings
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from sampan.extras import require
from sampan.formats.outputs import write_atomically
from sampan.tasks.classes import in_natural_order

_SUFFIXES = (".png", ".svg", ".pdf")
_MOST_CLASSES = 100
_MOST_WITH_COUNTS = 25  # with more classes, a cell has no room for a number
_LONGEST_NAME = 30
_FONT = "DejaVu Sans"  # comes with matplotlib


class ConfusionPicture:
    """Made before the images are scored, so that a mistake in `path` does not waste that work."""

    def __init__(self, path: str) -> None:
        self._path = Path(path)
        if self._path.suffix.lower() not in _SUFFIXES:
            raise ValueError(f"confusion must name a {' or '.join(_SUFFIXES)} file, not {path!r}")
        if not self._path.parent.is_dir():
            raise ValueError(f"confusion: there is no folder {self._path.parent}")
        self._matplotlib = _library("matplotlib")

    def draw(self, predicted: Sequence[str], true: Sequence[str]) -> None:
        pairs = Counter(zip(true, predicted, strict=True))
        every = {*true, *predicted}
        classes = _most_confused(pairs, every)
        counts = np.array([[pairs[row, column] for column in classes] for row in classes])
        totals = Counter(true)
        shares = counts / np.array([[max(totals[row], 1)] for row in classes])
        right = sum(pairs[name, name] for name in every)
        title = f"{right:,} of {len(true):,} right"
        if len(classes) < len(every):
            title += f"; the {len(classes)} most confused of {len(every):,} classes"

        names = list(map(_shortened, classes))
        fonts, missing = _fonts_for("".join(names))
        kind = self._path.suffix.lower()[1:]
        if missing and kind != "svg":
            warnings.warn(
                f"no installed font has {min(missing)!r}, so {self._path} shows boxes; "
                "install one, or ask for an .svg, which keeps names as text",
                stacklevel=2,
            )
        style = {"font.family": fonts, "svg.fonttype": "none", "text.parse_math": False}
        picture = io.BytesIO()
        with self._matplotlib.rc_context(style), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Glyph .* missing")
            figure = _figure(counts, shares, names, title)
            figure.savefig(picture, format=kind, dpi=110, bbox_inches="tight")
        write_atomically(self._path, picture.getvalue())


def _figure(counts: Any, shares: Any, names: list[str], title: str) -> Any:
    has_counts = len(names) <= _MOST_WITH_COUNTS
    inches = max(len(names) * (0.5 if has_counts else 0.14), 3)
    figure = _library("matplotlib.figure").Figure(figsize=(inches, inches))
    axes = figure.add_axes((0, 0, 1, 1), title=title, xlabel="predicted", ylabel="true")
    roots = _library("matplotlib.colors").PowerNorm(0.5, 0, 100)  # so that rare mistakes show
    cells = axes.imshow(100 * shares, cmap="Blues", norm=roots, interpolation="none")
    bar = figure.add_axes((1 + 0.15 / inches, 0, 0.15 / inches, 1))
    figure.colorbar(cells, bar, label="% of the true class", ticks=[0, 1, 5, 10, 25, 50, 100])
    points = 10 if has_counts else 8
    turn = 90 if max(map(len, names)) > (3 if has_counts else 1) else 0
    axes.set_xticks(range(len(names)), names, fontsize=points, rotation=turn)
    axes.set_yticks(range(len(names)), names, fontsize=points)
    for row, column in np.argwhere(counts) if has_counts else ():
        colour = "white" if shares[row, column] > 0.35 else "black"
        axes.text(column, row, counts[row, column], ha="center", va="center", color=colour, size=9)
    if not has_counts:  # lines to follow from a cell to its names
        for edge in np.arange(5, len(names), 5) - 0.5:
            axes.axhline(edge, color="0.85", linewidth=0.5)
            axes.axvline(edge, color="0.85", linewidth=0.5)
    return figure


def _most_confused(pairs: Counter[tuple[str, str]], classes: set[str]) -> list[str]:
    mistakes: Counter[str] = Counter()
    for (true, predicted), count in pairs.items():
        if true != predicted:
            mistakes.update({true: count, predicted: count})
    ranked = sorted(classes, key=lambda name: (-mistakes[name], name))
    return in_natural_order(ranked[:_MOST_CLASSES])


def _shortened(name: str) -> str:
    name = " ".join(name.split())
    return name if len(name) <= _LONGEST_NAME else name[: _LONGEST_NAME - 1] + "…"


def _fonts_for(text: str) -> tuple[list[str], set[str]]:
    """Font families that together have the characters of `text`, and those that none has."""
    manager = _library("matplotlib.font_manager")
    regular = [x for x in manager.fontManager.ttflist if (x.style, x.weight) == ("normal", 400)]
    families, missing = [_FONT], set(text)
    for font in sorted(regular, key=lambda x: (x.name != _FONT, x.name)):
        if missing and not font.name.startswith("Last Resort"):  # which has a box for everything
            found = missing.intersection(map(chr, manager.get_font(font.fname).get_charmap()))
            families += [font.name] if found and font.name not in families else []
            missing -= found
    return families, missing


def _library(module: str) -> Any:
    return require(module, "plot", "a confusion matrix")
