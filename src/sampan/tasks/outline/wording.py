"""Names, shapes and sizes as short text that is safe to show."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from sampan.nn.net.interface import Shape
from sampan.untrusted import escaped

MOST_SHOWN = 100  # characters of one name, shape or value


def visible(text: str, limit: int = MOST_SHOWN) -> str:
    """One line, with what a terminal would obey spelt as escapes. A long one loses its middle."""
    if len(text) > limit:
        text = f"{text[: limit // 2 - 3]}...{text[-(limit // 2) :]}"
    return escaped(text)


def shapes_text(shapes: Iterable[Shape | None]) -> str:
    def one(shape: Shape | None) -> str:
        axes = ("?" if axis is None else str(axis) for axis in shape or ())
        return "?" if shape is None else f"({', '.join(axes)})"

    return visible(" ".join(map(one, shapes)))


def value_text(value: Any) -> str:
    def spelt(value: Any) -> str:
        if isinstance(value, list | tuple):
            return f"[{', '.join(map(spelt, value))}]"
        if isinstance(value, Mapping):
            return f"{{{', '.join(f'{key}={spelt(x)}' for key, x in value.items())}}}"
        if isinstance(value, float):
            return f"{value:g}"
        return str(value).lower() if isinstance(value, bool) else str(value)

    return visible(spelt(value))


def settings_words(settings: Mapping[str, Any]) -> list[str]:
    return [f"{visible(key)}={value_text(value)}" for key, value in settings.items()]


def bytes_text(count: int) -> str:
    for unit, size in (("GB", 10**9), ("MB", 10**6), ("kB", 10**3)):
        if count >= size:
            return f"{count / size:.1f} {unit}"
    return f"{count} B"
