"""What the commands that draw charts share: their look, and their refusals."""

from __future__ import annotations

import argparse
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from sampan.extras import require

# Mid tones, each with a contrast of about 4 against both white and near-black.
INK, WIN, LOSS = "#757d87", "#2f81d6", "#d1591c"
STYLE = {
    "font.size": 10,
    "font.sans-serif": ["DejaVu Sans", "Verdana"],  # equally wide, so the layout holds with either
    "svg.fonttype": "none",  # text stays text
    "svg.hashsalt": "sampan",  # or the names of elements would be random
    "lines.solid_capstyle": "butt",  # or a range would look wider than it is
    "figure.constrained_layout.w_pad": 0.12,
    "text.color": INK,
    "axes.labelcolor": INK,
    "xtick.color": INK,
    "ytick.color": INK,
}


@contextmanager
def figure_in(file: Path, inches: tuple[float, float]) -> Iterator[Any]:
    """A figure that is saved at the end of the block. The same drawing gives the same bytes."""
    style, figures = (require(f"matplotlib.{x}", "plot", "drawing") for x in ("style", "figure"))
    with style.context(STYLE, after_reset=True):
        figure = figures.Figure(inches, layout="constrained")
        yield figure
        for axes in figure.axes:
            axes.minorticks_off()
            axes.tick_params(length=0)
            axes.spines[:].set_visible(False)
        figure.savefig(file, transparent=True, metadata={"Date": None})


@contextmanager
def reading(file: Path, writer: str, parser: argparse.ArgumentParser) -> Iterator[None]:
    """Ends the command if `file` is not what the module `writer` wrote."""
    try:
        yield
    except (OSError, ValueError) as error:
        parser.error(f"{file}: {error}")
    except (KeyError, TypeError):
        parser.error(f"{file} was not written by `python -m {writer} --json`")
