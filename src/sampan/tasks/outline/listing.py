"""What `sampan inspect` prints: a subject as JSON values, or as aligned text."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

from rich.cells import cell_len

from sampan.core.tensor import Tensor
from sampan.tasks.outline.layers import Layer, bytes_in
from sampan.tasks.outline.subject import Subject
from sampan.tasks.outline.wording import (
    bytes_text,
    settings_words,
    shapes_text,
    value_text,
    visible,
)


def as_values(subject: Subject) -> dict[str, Any]:
    values = {**subject.facts, **_totals(subject), "settings": subject.settings}
    if subject.outline:
        return values | {"layers": list(map(dataclasses.asdict, subject.outline.layers))}
    return values | {"tensors": list(_tensors(subject.tensors))}


def as_lines(subject: Subject) -> Iterator[str]:
    totals = _totals(subject)
    size = bytes_text(totals.pop("bytes"))
    facts = subject.facts | {name: f"{count:,}" for name, count in totals.items()} | {"size": size}
    yield from _aligned([[name.replace("_", " "), str(fact)] for name, fact in facts.items()])
    yield ""
    if subject.outline:
        yield from _aligned(list(_layer_rows(subject.outline.layers)), right=(0, 5, 6))
    else:
        yield from _aligned(list(_tensor_rows(subject.tensors)), right=(3,))
    if given := {name: x for name, x in subject.settings.items() if x not in (None, ())}:
        yield ""
        yield from _aligned([["setting", "value"], *([x, value_text(given[x])] for x in given)])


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
        tie = "" if x["same_as"] is None else f"same as {visible(x['same_as'])}"
        shape, size = shapes_text([x["shape"]]), bytes_text(x["bytes"])
        yield [visible(x["name"]), x["dtype"], shape, size, tie]


def _layer_rows(layers: Sequence[Layer]) -> Iterator[list[str]]:
    yield ["#", "layer", "type", "from", "shape", "parameters", "size", "settings"]
    for position, layer in enumerate(layers):
        yield [
            str(position),
            visible(layer.name),
            visible(layer.type),
            visible(",".join(map(str, layer.sources))),
            shapes_text(layer.shapes) + " each step" * layer.in_loop,
            f"{layer.parameters:,}" if layer.parameters else "",
            bytes_text(layer.bytes) if layer.bytes else "",
            " ".join(settings_words(layer.settings)),
        ]


def _aligned(rows: Sequence[Sequence[str]], right: Collection[int] = ()) -> Iterator[str]:
    widths = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        gaps = (" " * (width - cell_len(cell)) for cell, width in zip(row, widths, strict=True))
        pairs = enumerate(zip(row, gaps, strict=True))
        yield "  ".join(gap + x if n in right else x + gap for n, (x, gap) in pairs).rstrip()
