"""Configuration files: TOML, or INI whose values are JSON."""

from __future__ import annotations

import configparser
import contextlib
import json
import re
import tomllib
from pathlib import Path
from typing import Any

from sampan.data.files import MAX_NESTING, TOO_DEEP, is_too_deep, read_text

MAX_CONFIG_BYTES = 1 << 20
MAX_INI_LINES = 20_000  # the time that configparser takes grows with the square of the bad ones

# The time and memory that tomllib takes for a key grow with the square of its parts.
_KEY_PART = r"""[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+'"""
_DEEP_KEY = re.compile(rf"(?:\.[ \t]*+(?:{_KEY_PART})[ \t]*+){{{MAX_NESTING}}}")


def read_config(path: str | Path, encoding: str = "utf-8") -> dict[str, Any]:
    """The values of a `.toml` file, or else those of an INI file as `{section: {key: value}}`.

    INI keys are lower-cased, and its text needs double quotes, as in JSON.
    """
    text = read_text(path, encoding, most=MAX_CONFIG_BYTES)
    if Path(path).suffix.lower() != ".toml":
        return _parse_ini(text, path)
    try:
        return parse_toml(text)
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None


def parse_toml(text: str) -> dict[str, Any]:
    with contextlib.suppress(RecursionError):
        if not _DEEP_KEY.search(text) and not is_too_deep(values := tomllib.loads(text)):
            return values
    raise ValueError(TOO_DEEP)


def _parse_ini(text: str, path: str | Path) -> dict[str, Any]:
    if text.count("\n") > MAX_INI_LINES:
        raise ValueError(f"{path} is too long; an INI file may have {MAX_INI_LINES:,} lines")
    parser = configparser.ConfigParser(interpolation=None)
    try:
        parser.read_string(text, source=Path(path).name)
    except configparser.Error as error:  # which may go on to quote every line of the file
        raise ValueError(f"{path}: {error!s:.300}") from None

    def value(section: str, key: str) -> Any:
        try:
            return _json_value(parser[section][key])
        except ValueError as error:
            raise ValueError(f"{path}, [{section}] {key}: {error}") from None

    return {name: {key: value(name, key) for key in parser[name]} for name in parser.sections()}


def _json_value(written: str) -> Any:
    """A remark may follow it."""
    try:
        value, end = json.JSONDecoder().raw_decode(written)
    except json.JSONDecodeError:
        pass
    except RecursionError:
        raise ValueError(TOO_DEEP) from None
    else:
        if is_too_deep({"": value}):
            raise ValueError(TOO_DEEP)
        if written[end:].lstrip()[:1] in ("", "#", ";"):
            return value
    raise ValueError(
        f"{written:.100} is not JSON; put text in double quotes, and write true and false in "
        "lower case"
    )
