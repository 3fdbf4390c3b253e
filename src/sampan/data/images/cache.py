"""Reduced copies of large photographs, kept on disk from one epoch and run to the next."""

from __future__ import annotations

import contextlib
import hashlib
import os
import warnings
from collections.abc import Collection, Iterable
from itertools import takewhile
from pathlib import Path
from typing import TYPE_CHECKING

from sampan.compiler import cache
from sampan.data.images.decoding import read_image
from sampan.data.images.geometry import shrunk
from sampan.data.images.working import default_workers, mapped, with_progress

if TYPE_CHECKING:
    from PIL.Image import Image

MAX_CACHE_BYTES = 2 << 30  # about 8,000 photographs at a short side of 256

_LARGE_BYTES = 300_000  # a smaller file decodes in a few milliseconds, and its copy is no smaller
_VERSION = 2  # of the copies' pixels


class ReducedCopies:
    """Copies are lossless, so an image is the same whether or not the cache could hold it."""

    def __init__(self, shorter: int, grey: bool) -> None:
        self._shorter, self._grey = shorter, grey
        self._folder = cache.directory() / "images"

    def image(self, path: str) -> Image:
        entry = self._entry(path)
        if entry is None:
            return read_image(path, grey=self._grey, shorter=self._shorter)
        try:
            return read_image(entry, grey=self._grey)
        except ValueError:
            with contextlib.suppress(OSError):
                entry.unlink()  # if it is damaged, so that the next run makes it again
            return self._reduced(path)

    def fill(self, paths: Iterable[str]) -> None:
        """Make the copies that are missing, as far as there is room."""
        wanted = {entry: path for path in paths if (entry := self._entry(path))}
        missing = {entry: path for entry, path in wanted.items() if not _touched(entry)}
        if not missing:
            return
        try:
            room = self._make_room(len(missing) * self._shorter**2 * 6, wanted)  # RGB, 2:1
            work = takewhile(lambda _: room > 0, missing.values())
            copies = mapped(self._reduced_if_readable, work, default_workers())
            counted = with_progress(copies, len(missing), "reducing large images")
            for entry, copy in zip(missing, counted, strict=False):
                if copy is not None:
                    room -= copy.width * copy.height * len(copy.getbands()) + 32  # the header
                    if room >= 0:
                        cache.publish(entry, copy.save)
        except OSError as error:
            warnings.warn(
                f"cannot write to the image cache {self._folder} ({error.strerror}), so large "
                "images will be decoded in each epoch; set SAMPAN_CACHE_DIR to another folder",
                stacklevel=3,
            )

    def _entry(self, path: str) -> Path | None:
        try:
            status = os.stat(path)
        except OSError:
            return None
        if status.st_size < _LARGE_BYTES:
            return None
        # Copying and unpacking can give a new file the old one's mtime, but never its ctime.
        file = (os.path.abspath(path), status.st_size, status.st_mtime_ns, status.st_ctime_ns)
        key = ascii((_VERSION, *file, self._shorter, self._grey))
        return self._folder / f"{hashlib.sha256(key.encode()).hexdigest()[:32]}.ppm"

    def _reduced(self, path: str) -> Image:
        return shrunk(read_image(path, grey=self._grey, shorter=self._shorter), self._shorter)

    def _reduced_if_readable(self, path: str) -> Image | None:
        with contextlib.suppress(ValueError):  # whoever asks for the image is told
            return self._reduced(path)
        return None

    def _make_room(self, needed: int, kept: Collection[Path]) -> int:
        """Delete the copies that were used longest ago, and return the bytes that are free."""
        found = []
        for entry in self._folder.glob("*.ppm"):
            with contextlib.suppress(FileNotFoundError):  # another process is doing the same
                status = entry.stat()
                found.append((status.st_mtime_ns, status.st_size, entry))
        room = MAX_CACHE_BYTES - sum(size for _, size, _ in found)
        for _, size, entry in sorted(found):
            if room < needed and entry not in kept:
                entry.unlink(missing_ok=True)
                room += size
        return room


def _touched(entry: Path) -> bool:
    """Whether a copy exists. If so, it is marked as used."""
    with contextlib.suppress(OSError):
        os.utime(entry)
    return os.path.exists(entry)
