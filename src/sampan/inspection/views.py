"""A subject as JSON values, as aligned text, or as a Graphviz diagram."""

from __future__ import annotations

import dataclasses
import html
import re
import textwrap
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

from rich.cells import cell_len

from sampan.core.tensor import Tensor
from sampan.extras import require
from sampan.inspection.outline import INPUT, OUTPUT, Layer, bytes_in
from sampan.inspection.subject import Subject
from sampan.nn.net.interface import Shape
from sampan.untrusted import escaped

FORMATS = ("svg", "png", "pdf", "dot")
MAX_BOXES = 2000  # that `dot` is asked to place; its time grows faster than their number

_MOST_SHOWN = 100  # characters of one name, shape or value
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


def as_values(subject: Subject) -> dict[str, Any]:
    values = {**subject.facts, **_totals(subject), "settings": subject.settings}
    if subject.outline:
        return values | {"layers": list(map(dataclasses.asdict, subject.outline.layers))}
    return values | {"tensors": list(_tensors(subject.tensors))}


def as_lines(subject: Subject) -> Iterator[str]:
    totals = _totals(subject)
    size = _bytes_text(totals.pop("bytes"))
    facts = subject.facts | {name: f"{count:,}" for name, count in totals.items()} | {"size": size}
    yield from _aligned([[name.replace("_", " "), str(fact)] for name, fact in facts.items()])
    yield ""
    if subject.outline:
        yield from _aligned(list(_layer_rows(subject.outline.layers)), right=(0, 5, 6))
    else:
        yield from _aligned(list(_tensor_rows(subject.tensors)), right=(3,))
    if given := {name: x for name, x in subject.settings.items() if x not in (None, ())}:
        yield ""
        yield from _aligned([["setting", "value"], *([x, _value_text(given[x])] for x in given)])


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


# Tables


def _totals(subject: Subject) -> dict[str, int]:
    if subject.outline:
        layers = subject.outline.layers
        return {name: sum(getattr(x, name) for x in layers) for name in ("parameters", "bytes")}
    tensors = set(subject.tensors.values())
    return {"elements": sum(x.numel() for x in tensors), "bytes": sum(map(bytes_in, tensors))}


def _tensors(tensors: Mapping[str, Tensor]) -> Iterator[dict[str, Any]]:
    first_names: dict[Tensor, str] = {}
    for name, tensor in tensors.items():
        first = first_names.setdefault(tensor, name)
        form = {"dtype": tensor.dtype.name, "shape": tensor.shape, "bytes": bytes_in(tensor)}
        yield {"name": name, **form, "same_as": None if first == name else first}


def _tensor_rows(tensors: Mapping[str, Tensor]) -> Iterator[list[str]]:
    yield ["tensor", "dtype", "shape", "size", ""]
    for x in _tensors(tensors):
        tie = "" if x["same_as"] is None else f"same as {_visible(x['same_as'])}"
        shape, size = _shapes_text([x["shape"]]), _bytes_text(x["bytes"])
        yield [_visible(x["name"]), x["dtype"], shape, size, tie]


def _layer_rows(layers: Sequence[Layer]) -> Iterator[list[str]]:
    yield ["#", "layer", "type", "from", "shape", "parameters", "size", "settings"]
    for position, layer in enumerate(layers):
        yield [
            str(position),
            _visible(layer.name),
            _visible(layer.type),
            _visible(",".join(map(str, layer.sources))),
            _shapes_text(layer.shapes) + " each step" * layer.in_loop,
            f"{layer.parameters:,}" if layer.parameters else "",
            _bytes_text(layer.bytes) if layer.bytes else "",
            " ".join(_settings_words(layer.settings)),
        ]


def _aligned(rows: Sequence[Sequence[str]], right: Collection[int] = ()) -> Iterator[str]:
    widths = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        gaps = (" " * (width - cell_len(cell)) for cell, width in zip(row, widths, strict=True))
        pairs = enumerate(zip(row, gaps, strict=True))
        yield "  ".join(gap + x if n in right else x + gap for n, (x, gap) in pairs).rstrip()


# Diagrams


def _rendered(graphviz: Any, graph: Any, kind: str) -> bytes:
    try:
        return bytes(graph.pipe(format=kind, quiet=True))
    except graphviz.ExecutableNotFound:
        raise OSError(
            f"a .{kind} diagram needs Graphviz's `dot` program: install it, as with `apt install "
            "graphviz` or `brew install graphviz`, or write a .dot file, which needs none"
        ) from None
    except graphviz.CalledProcessError as error:
        reason = _visible((error.stderr or b"").decode(errors="replace").strip(), 300)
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
    rows = [_row(_visible(first.name or first.type, _NAME_WIDTH), 11, _INK, is_bold=True)]
    if first.name:
        rows.append(_row(_summary(first), 10, _INK))
    told = {key: x for key, x in first.settings.items() if not _IN_SHAPES.fullmatch(key)}
    settings = " ".join(_settings_words(told))
    lines = textwrap.wrap(settings, _LINE_WIDTH, max_lines=_SETTINGS_LINES, placeholder=" ...")
    rows += [_row(line, 9, _FAINT) for line in lines]
    rows += [_row(f"then {_summary(layer)}", 10, _INK) for layer in trailing]
    rows += [_row(_shapes_text([shape]), 10, _SHAPE) for shape in first.shapes[:_MOST_SHAPES]]
    table = f'<table border="0" cellpadding="0" cellspacing="1">{"".join(rows)}</table>'
    border = {"color": _INK, "penwidth": "1.8"} if first.type in (INPUT, OUTPUT) else {}
    return {"label": f"<{table}>", "fillcolor": _fill(first), **border}


def _summary(layer: Layer) -> str:
    count = f" · {layer.parameters:,} parameters" if layer.parameters else ""
    return _visible(layer.type, _NAME_WIDTH) + count


def _row(text: str, size: int, colour: str, is_bold: bool = False) -> str:
    # Even in HTML, Graphviz replaces \N, \G and the like, and its parser trips over "]".
    safe = html.escape(text, quote=False).replace("\\", "\\\\").replace("]", "&#93;")
    font = f'<font point-size="{size}" color="{colour}">{safe or " "}</font>'
    return f"<tr><td>{f'<b>{font}</b>' if is_bold else font}</td></tr>"


def _fill(layer: Layer) -> str:
    return next((fill for kinds, fill in _FILLS.items() if re.search(kinds, layer.type)), _PLAIN)


# Names, shapes and sizes as short text that is safe to show


def _visible(text: str, limit: int = _MOST_SHOWN) -> str:
    """One line, with what a terminal would obey spelt as escapes. A long one loses its middle."""
    if len(text) > limit:
        text = f"{text[: limit // 2 - 3]}...{text[-(limit // 2) :]}"
    return escaped(text)


def _shapes_text(shapes: Iterable[Shape | None]) -> str:
    def one(shape: Shape | None) -> str:
        axes = ("?" if axis is None else str(axis) for axis in shape or ())
        return "?" if shape is None else f"({', '.join(axes)})"

    return _visible(" ".join(map(one, shapes)))


def _value_text(value: Any) -> str:
    def spelt(value: Any) -> str:
        if isinstance(value, list | tuple):
            return f"[{', '.join(map(spelt, value))}]"
        if isinstance(value, Mapping):
            return f"{{{', '.join(f'{key}={spelt(x)}' for key, x in value.items())}}}"
        if isinstance(value, float):
            return f"{value:g}"
        return str(value).lower() if isinstance(value, bool) else str(value)

    return _visible(spelt(value))


def _settings_words(settings: Mapping[str, Any]) -> list[str]:
    return [f"{_visible(key)}={_value_text(value)}" for key, value in settings.items()]


def _bytes_text(count: int) -> str:
    for unit, size in (("GB", 10**9), ("MB", 10**6), ("kB", 10**3)):
        if count >= size:
            return f"{count / size:.1f} {unit}"
    return f"{count} B"
