"""A bound on how deeply the values of JSON and TOML are nested, since code recurses over them."""

from __future__ import annotations

from typing import Any

MAX_NESTING = 64
TOO_DEEP = f"values are nested too deeply; the limit is {MAX_NESTING} levels"


def is_too_deep(value: dict[str, Any]) -> bool:
    level: list[Any] = [value]
    for _ in range(MAX_NESTING):
        containers = (x.values() if isinstance(x, dict) else x for x in level)
        level = [x for each in containers for x in each if isinstance(x, dict | list)]
        if not level:
            return False
    return True
