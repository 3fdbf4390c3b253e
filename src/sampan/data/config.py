"""Configuration files: TOML, or INI whose values are JSON."""

from __future__ import annotations

import configparser
import json
import tomllib
from pathlib import Path
from typing import Any

from sampan.data.text import read_text

MAX_CHARACTERS = 1 << 20


def read_config(path: str | Path, encoding: str = "utf-8") -> dict[str, Any]:
    """The values of a `.toml` file, or else those of an INI file as `{section: {key: value}}`.

    INI keys are lower-cased, and its text needs double quotes, as in JSON.
    """
    text = read_text(path, encoding)
    if len(text) > MAX_CHARACTERS:
        raise ValueError(
            f"{path} is too long for a config; the limit is {MAX_CHARACTERS:,} characters"
        )
    try:
        return tomllib.loads(text) if Path(path).suffix.lower() == ".toml" else _ini(text, path)
    except (tomllib.TOMLDecodeError, configparser.Error) as error:
        raise ValueError(f"{path}: {error}") from None
    except RecursionError:
        raise ValueError(f"{path}: its values are nested too deeply") from None


def _ini(text: str, path: str | Path) -> dict[str, Any]:
    parser = configparser.ConfigParser(interpolation=None)
    parser.read_string(text, source=Path(path).name)

    def value(section: str, key: str) -> Any:
        written = parser[section][key]
        try:
            found, end = json.JSONDecoder().raw_decode(written)
            if written[end:].lstrip()[:1] in ("", "#", ";"):
                return found
        except json.JSONDecodeError:
            pass
        raise ValueError(
            f"{path}, [{section}] {key}: {written} is not JSON; "
            "put text in double quotes, and write true and false in lower case"
        )

    return {name: {key: value(name, key) for key in parser[name]} for name in parser.sections()}
