"""Text files."""

from __future__ import annotations

import gzip
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import TypeAlias

Files: TypeAlias = str | Path | Sequence[str | Path]

_BYTE_ORDER_MARK = "\ufeff"


def read_text(path: str | Path, encoding: str = "utf-8") -> str:
    """A file's text, without a byte-order mark and with "\\n" as every line's end.

    A name that ends in ".gz" is decompressed. A file that holds no text is a ValueError.
    """
    opener = gzip.open if Path(path).suffix.lower() == ".gz" else open
    advice = "name its encoding with --encoding"
    try:
        with opener(path, "rt", encoding=encoding) as file:
            text: str = file.read().removeprefix(_BYTE_ORDER_MARK)
    except LookupError:
        raise ValueError(f"there is no text encoding called {encoding!r}") from None
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        byte = error.object[error.start]
        raise ValueError(
            f"{path}, line {line}: the byte 0x{byte:02x} is not {encoding} text; {advice}"
        ) from None
    except UnicodeError as error:
        raise ValueError(f"{path} is not {encoding} text ({error}); {advice}") from None
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise ValueError(f"{path} is not a whole gzip file ({error})") from None
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise ValueError(f"{path}, line {line}: text cannot hold a NUL; remove it, or {advice}")
    if not text or text.isspace():
        raise ValueError(f"{path} is empty")
    return text
