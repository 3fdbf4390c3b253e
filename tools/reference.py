"""Write the API reference and the list of public names: python -m tools.reference"""

from __future__ import annotations

import inspect
import textwrap
from collections.abc import Sequence
from pathlib import Path

from tools.public import Entry, public_entries, public_lines

ROOT = Path(__file__).parents[1]
REFERENCE = ROOT / "docs" / "api.md"
NAMES = ROOT / "tests" / "public_names.txt"

_INTRODUCTION = """# API reference

Every public name, with its docstring; `python -m tools.reference` writes this page. What PyTorch
also has takes its arguments and follows its formulas, unless [the notes on porting](migrating.md)
say otherwise. All other names are private, and may change; so is the constructor of a class that is
shown without arguments.
"""


def reference() -> str:
    entries = public_entries()
    links = [f"[`{x.__name__}`](#{x.__name__.replace('.', '')})" for x in entries]
    parts = [_INTRODUCTION, " ·\n".join(links) + "\n"]
    for module, listed in entries.items():
        parts += [f"## {module.__name__}\n", f"{inspect.getdoc(module)}\n"]
        if methods := [f"`{x.name}`" for x in listed if x.is_method]:
            parts.append(_paragraph("These methods of `Tensor` are functions too", methods))
        parts.append(_items([x for x in listed if not x.is_method]))
    return "\n".join(parts)


def _items(entries: Sequence[Entry]) -> str:
    """Those without a docstring share the last item."""
    items = [_described(x) for x in entries if x.doc or x.members]
    if bare := [f"`{x.name}{x.signature}`" for x in entries if not (x.doc or x.members)]:
        items.append(_paragraph("Also" if items else "", bare))
    return "".join("- " + textwrap.indent(item, "  ").lstrip() for item in items)


def _described(entry: Entry) -> str:
    head = f"**`{entry.name}{entry.signature}`**" + "".join(f", from `{x}`" for x in entry.bases)
    members = [x for x in entry.members if x.doc or not x.overrides]
    return f"{head}{f': {entry.doc}' if entry.doc else ''}\n{_items(members)}"


def _paragraph(label: str, names: list[str]) -> str:
    listed = ", ".join(names)
    return f"{label}: {listed}\n" if label else f"{listed}\n"


if __name__ == "__main__":
    REFERENCE.write_text(reference(), "utf-8")
    NAMES.write_text("\n".join(public_lines()) + "\n", "utf-8")
