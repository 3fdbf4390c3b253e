"""An outline as a Graphviz diagram."""

from __future__ import annotations

import html
import re
import textwrap
from collections import Counter
from collections.abc import Sequence
from typing import Any

from sampan.extras import require
from sampan.tasks.outline.layers import INPUT, OUTPUT, Layer
from sampan.tasks.outline.wording import settings_words, shapes_text, visible

FORMATS = ("svg", "png", "pdf", "dot")
MAX_BOXES = 2000  # that `dot` is asked to place; its time grows faster than their number

_NAME_WIDTH, _LINE_WIDTH, _SETTINGS_LINES, _MOST_SHAPES = 44, 36, 4, 8
_INK, _FAINT, _SHAPE, _EDGE = "#1f2933", "#52606d", "#0b4f9e", "#7b8794"
_PLAIN = "#eef1f4"
# By a layer's type; the first that matches counts
_FILLS = {
    f"^({INPUT}|{OUTPUT})$": "#ffffff",
    "Conv": "#cfe3fb",
    "Linear|Gemm|MatMul|Bilinear": "#ddd6f8",
    "LSTM|GRU|RNN|Scan|Loop|Attention|Transformer|CRF": "#fbd5dd",
    "Embedding|Gather": "#c9eee9",
    "Pool": "#d6efcb",
    "Norm|LRN": "#fdf0c4",
}
# These go in the box of the layer that feeds them, if it feeds nothing else.
_TRAILING = re.compile("(?i)norm|lrn|scale|dropout|[re]lu|sigmoid|tanh|silu|swish|identity|clip")
# Settings that would repeat what the shapes say
_IN_SHAPES = re.compile("(in|out|num)_(channels|features)|(input|hidden)_size|embedding_dim")


def draw(layers: Sequence[Layer], kind: str) -> bytes:
    """The contents of a file of one of the `FORMATS`."""
    graphviz = require("graphviz", "plot", "drawing a diagram")
    boxes, homes = _boxes(layers)
    graph = graphviz.Digraph(
        "network",
        graph_attr={"ranksep": "0.28", "nodesep": "0.3", "pad": "0.25", "fontname": "Helvetica"},
        node_attr={"shape": "box", "style": "rounded,filled", "margin": "0.12,0.05"},
        edge_attr={"color": _EDGE, "arrowsize": "0.6"},
    )
    graph.node_attr.update(fontname="Helvetica", color=_EDGE, penwidth="0.8")
    loop = graphviz.Digraph("cluster_steps")
    loop.attr(label="at each step", labeljust="l", style="dashed,rounded", color=_EDGE)
    loop.attr(fontsize="10", fontcolor=_FAINT, margin="12")
    for position, box in boxes.items():
        (loop if box[0].in_loop else graph).node(str(position), **_looks(box))
    if any(layer.in_loop for layer in layers):
        graph.subgraph(loop)
    for position, box in boxes.items():
        graph.edges((str(homes[source]), str(position)) for source in box[0].sources)
    if kind == "dot":
        return str(graph.source).encode()
    if len(boxes) > MAX_BOXES:
        raise ValueError(
            f"the diagram has {len(boxes):,} boxes, and only {MAX_BOXES:,} are laid out; "
            "write a .dot file, and give that to Graphviz yourself"
        )
    return _rendered(graphviz, graph, kind)


def _rendered(graphviz: Any, graph: Any, kind: str) -> bytes:
    try:
        return bytes(graph.pipe(format=kind, quiet=True))
    except graphviz.ExecutableNotFound:
        raise OSError(
            f"a .{kind} diagram needs Graphviz's `dot` program: install it, as with `apt install "
            "graphviz` or `brew install graphviz`, or write a .dot file, which needs none"
        ) from None
    except graphviz.CalledProcessError as error:
        reason = visible((error.stderr or b"").decode(errors="replace").strip(), 300)
        raise OSError(f"Graphviz's `dot` failed: {reason}") from None


def _boxes(layers: Sequence[Layer]) -> tuple[dict[int, list[Layer]], list[int]]:
    """The layers in each box, by the position of its first; and that position for each layer."""
    readers = Counter(source for layer in layers for source in layer.sources)
    boxes: dict[int, list[Layer]] = {}
    homes: list[int] = []
    for position, layer in enumerate(layers):
        home = position
        if len(layer.sources) == 1 and _TRAILING.search(layer.type):
            before = layers[source := layer.sources[0]]
            is_alike = (before.shapes, before.in_loop) == (layer.shapes, layer.in_loop)
            if is_alike and readers[source] == 1 and before.type != INPUT:
                home = homes[source]
        homes.append(home)
        boxes.setdefault(home, []).append(layer)
    return boxes, homes


def _looks(box: Sequence[Layer]) -> dict[str, str]:
    """A node's attributes. Its label is in Graphviz's kind of HTML."""
    first, *trailing = box
    rows = [_row(visible(first.name or first.type, _NAME_WIDTH), 11, _INK, is_bold=True)]
    if first.name:
        rows.append(_row(_summary(first), 10, _INK))
    told = {key: x for key, x in first.settings.items() if not _IN_SHAPES.fullmatch(key)}
    settings = " ".join(settings_words(told))
    lines = textwrap.wrap(settings, _LINE_WIDTH, max_lines=_SETTINGS_LINES, placeholder=" ...")
    rows += [_row(line, 9, _FAINT) for line in lines]
    rows += [_row(f"then {_summary(layer)}", 10, _INK) for layer in trailing]
    rows += [_row(shapes_text([shape]), 10, _SHAPE) for shape in first.shapes[:_MOST_SHAPES]]
    table = f'<table border="0" cellpadding="0" cellspacing="1">{"".join(rows)}</table>'
    border = {"color": _INK, "penwidth": "1.8"} if first.type in (INPUT, OUTPUT) else {}
    return {"label": f"<{table}>", "fillcolor": _fill(first), **border}


def _summary(layer: Layer) -> str:
    count = f" · {layer.parameters:,} parameters" if layer.parameters else ""
    return visible(layer.type, _NAME_WIDTH) + count


def _row(text: str, size: int, colour: str, is_bold: bool = False) -> str:
    # Even in HTML, Graphviz replaces \N, \G and the like, and its parser trips over "]".
    escaped = html.escape(text, quote=False).replace("\\", "\\\\").replace("]", "&#93;")
    font = f'<font point-size="{size}" color="{colour}">{escaped or " "}</font>'
    return f"<tr><td>{f'<b>{font}</b>' if is_bold else font}</td></tr>"


def _fill(layer: Layer) -> str:
    return next((fill for kinds, fill in _FILLS.items() if re.search(kinds, layer.type)), _PLAIN)
