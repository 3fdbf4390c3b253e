"""`load_weights`: another system's tensors into a Module, by the names of its layers."""

from __future__ import annotations

import difflib
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path

from sampan.core.tensor import Tensor
from sampan.formats.weights.layouts import LAYOUTS, Layout, Slot
from sampan.formats.weights.pickled_arrays import MAX_DEPTH
from sampan.formats.weights.reading import open_weights
from sampan.nn import Linear
from sampan.nn.module import LoadReport, Module

_MOST_LISTED = 12  # lines of each kind in a report


def load_weights(
    model: Module,
    path: str | Path,
    names: Mapping[str, str] | None = None,
    strict: bool = True,
    *,
    transposed: Collection[str] | None = None,
) -> LoadReport:
    """Copy a file that `read_weights` reads into `model`, converting its system's layouts.

    `names` gives the file's name for any layer or tensor of the model that it calls otherwise.
    Unless `strict`, tensors may be missing or left over. If anything does not fit, nothing changes.
    `transposed` names the square linear layers whose weights a SINGA file has as (out, in).
    """
    weights = open_weights(path)
    layout, slots = LAYOUTS[weights.system](weights.tensors), _slots(model)
    names = dict(names or {})
    _check_names(names, model, slots)
    if "" not in names:
        names[""] = _root(layout, slots, names, path)

    spelt = {
        name: [names[name]] if name in names else _spellings(layout, slot, name, names)
        for name, slot in slots.items()
    }
    sources = {name: next(filter(layout.parts, spelt[name]), None) for name in slots}
    layout.orient(
        {source: slots[name] for name, source in sources.items() if source},
        None if transposed is None else _layers(model, transposed),
    )

    state: dict[str, Tensor] = {}
    absent: dict[str, str] = {}  # each with the end of a sentence about the file
    used, loaded, misfits = set[str](), list[str](), list[str]()
    for name, slot in slots.items():
        spellings = spelt[name]
        if found := sources[name]:
            used.update(layout.parts(found))
            try:
                state[name] = layout.converted(slot, found)
                loaded.append(name)
            except ValueError as error:
                misfits.append(f"{name}: the file's {found!r} {error}")
        elif name in names or (default := layout.default(slot)) is None:
            absent[name] = f" has no {spellings[0]!r}" if spellings else "'s name for it is needed"
        else:
            state[name] = default

    filled = {slots[name].tensor for name in state}  # a tied tensor needs only one of its names
    root = f"{names['']}." if names[""] else ""
    report = LoadReport(
        [name for name in absent if slots[name].tensor not in filled],
        [name for name in weights.tensors if name.startswith(root) and name not in used],
    )
    lines = _listed(misfits)
    if strict or not used or _has_idle_entry(names, report.missing_keys, loaded):
        lines += _listed(f"{name}: the file{absent[name]}" for name in report.missing_keys)
        shapes = ((name, weights.tensors[name].shape) for name in report.unexpected_keys)
        lines += _listed(f"nothing takes the file's {name!r} {shape}" for name, shape in shapes)
    if lines:
        heading = f"{path} ({weights.format}) does not fit this {type(model).__name__}:"
        raise ValueError(f"{heading}\n  " + ";\n  ".join(lines))
    model.load_state_dict(state, strict=False)
    return report


def _slots(model: Module) -> dict[str, Slot]:
    return {
        prefix + attribute: Slot(layer, attribute, tensor)
        for prefix, layer in model._walk("")
        for attribute, tensor in layer._own_tensors()
    }


def _layers(model: Module, names: Collection[str]) -> list[Module]:
    layers = {prefix.rstrip("."): x for prefix, x in model._walk("") if isinstance(x, Linear)}
    if isinstance(names, str) or not layers.keys() >= set(names):
        raise ValueError(
            f"transposed must list some of the linear layers {[*layers]}, not {names!r}"
        )
    return [layers[name] for name in names]


def _check_names(names: Iterable[str], model: Module, slots: Iterable[str]) -> None:
    known = [*(prefix.rstrip(".") for prefix, _ in model._walk("")), *slots]
    if unknown := [name for name in names if name not in known]:
        nearest = ", ".join(difflib.get_close_matches(unknown[0], known, cutoff=0))
        raise ValueError(
            f"load_weights: the model has no layer or tensor {unknown[0]!r}; the nearest are "
            f"{nearest}. The keys of `names` are the model's, and its values the file's"
        )


def _has_idle_entry(names: Iterable[str], missing: Iterable[str], loaded: Iterable[str]) -> bool:
    """Whether an entry of `names` found nothing, as when the file's name is misspelt."""

    def covers(key: str, tensors: Iterable[str]) -> bool:
        return any(f"{name}.".startswith(f"{key}.") for name in tensors)

    return any(covers(key, missing) and not covers(key, loaded) for key in names)


def _spellings(layout: Layout, slot: Slot, name: str, names: Mapping[str, str]) -> list[str]:
    """The nearest layer above the tensor that has another name passes it down."""
    path = name.removesuffix(slot.attribute).split(".")[:-1]
    depth = next(n for n in range(len(path), -1, -1) if ".".join(path[:n]) in names)
    renamed = names[".".join(path[:depth])]
    return layout.spellings(slot, ".".join(filter(None, [renamed, *path[depth:]])))


def _root(
    layout: Layout, slots: Mapping[str, Slot], names: Mapping[str, str], path: str | Path
) -> str:
    """The part of a checkpoint that holds most of the model's tensors, such as "model.module"."""
    plain = {**names, "": ""}
    wanted = {x for name, slot in slots.items() for x in _spellings(layout, slot, name, plain)}
    votes = Counter[str]()
    for parts in (name.split(".", MAX_DEPTH) for name in layout.tensors):
        cuts = (cut for cut in range(len(parts)) if ".".join(parts[cut:]) in wanted)
        votes.update(".".join(parts[:cut]) for cut in cuts)
    most = max(votes.values(), default=0)
    best = [root for root, count in votes.items() if count == most]
    if len(best) > 1 and "" not in best:
        raise ValueError(
            f"{path} holds this model under both {best[0]!r} and {best[1]!r}; "
            f"choose, as with names={{'': {best[0]!r}}}"
        )
    return min(best, key=len, default="")


def _listed(lines: Iterable[str]) -> list[str]:
    listed = list(lines)
    more = len(listed) - _MOST_LISTED
    return [*listed[:_MOST_LISTED], f"and {more:,} more like that"] if more > 0 else listed
