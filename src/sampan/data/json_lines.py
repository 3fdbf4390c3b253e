"""JSON Lines: an object a line."""

from __future__ import annotations

import json
import re
from typing import Any

from sampan.data.dataset import Dataset, Origin
from sampan.data.delimited import require_narrow
from sampan.data.files import MAX_NESTING, TOO_DEEP, filled_lines, is_too_deep, suffix_of

MAX_ABSENT_CELLS = 50_000_000  # keys that objects lack, each of which becomes a None

_START = re.compile(r'\s*(\[\s*)?\{\s*"[^"\n]*"\s*:')
_SURROGATE = re.compile(r"[\ud800-\udfff]")


def is_json(text: str, name: str) -> bool:
    return suffix_of(name) in (".jsonl", ".ndjson") or bool(_START.match(text))


def parse_json_lines(text: str, name: str) -> Dataset:
    """A field for each key, which holds None where an object lacks the key."""
    lines = {Origin(name, number): line for number, line in filled_lines(text)}
    objects = [_object(line, origin) for origin, line in lines.items()]
    keys = dict.fromkeys(key for each in objects for key in each)
    if not keys:
        raise ValueError(f"{name} holds only empty objects")
    require_narrow(len(keys), name)
    if len(keys) * len(objects) - sum(map(len, objects)) > MAX_ABSENT_CELLS:
        raise ValueError(
            f"{name}: its objects have {len(keys):,} keys among them, and lack over "
            f"{MAX_ABSENT_CELLS:,} in all; a key is a column, so give them the same few"
        )
    return Dataset({key: [each.get(key) for each in objects] for key in keys}, list(lines))


def as_text(value: Any) -> str:
    """A cell or a JSON value as text. A list is taken for tokens."""
    if isinstance(value, str):
        return value
    if isinstance(value, list):
        return " ".join(map(as_text, value))
    return "" if value is None else json.dumps(value, ensure_ascii=False)


def _object(line: str, origin: Origin) -> dict[str, Any]:
    advice = "JSON Lines has one whole {...} object on each line, without [ ] around them all"
    try:
        value = json.loads(line, strict=False)
    except json.JSONDecodeError as error:
        fault = error.msg.removesuffix(" at")
        raise ValueError(f"{origin}: {fault} at character {error.colno}; {advice}") from None
    except RecursionError:
        raise ValueError(f"{origin}: {TOO_DEEP}") from None
    except ValueError:  # Python's own limit
        raise ValueError(f"{origin}: a number is too long") from None
    if not isinstance(value, dict):
        raise ValueError(f"{origin}: this is not an object; {advice}")
    if line.count("[") + line.count("{") > MAX_NESTING and is_too_deep(value):
        raise ValueError(f"{origin}: {TOO_DEEP}")
    if "\\u" in line and _SURROGATE.search(json.dumps(value, ensure_ascii=False)):
        raise ValueError(f"{origin}: a \\u escape holds half a character; remove it")
    return value
