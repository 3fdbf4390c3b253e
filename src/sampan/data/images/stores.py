"""Where images are kept: in an array, in files, or inside an archive."""

from __future__ import annotations

import os
from abc import ABC, abstractmethod
from array import array
from bisect import bisect_right
from collections.abc import Callable, Iterable, Sequence
from itertools import accumulate
from typing import TYPE_CHECKING, cast

import numpy as np

from sampan.data.images.decoding import read_image
from sampan.data.images.pixels import as_image
from sampan.ir.node import Array

if TYPE_CHECKING:
    from PIL.Image import Image


class Strings:
    """Many strings in one buffer, at eight bytes each beyond their text."""

    def __init__(self, strings: Iterable[str] = ()) -> None:
        self._text, self._ends = bytearray(), array("q", [0])
        for string in strings:
            self.append(string)

    def __len__(self) -> int:
        return len(self._ends) - 1

    def __getitem__(self, at: int) -> str:
        return self._text[self._ends[at] : self._ends[at + 1]].decode(errors="surrogatepass")

    def append(self, string: str) -> None:
        self._text += string.encode(errors="surrogatepass")
        self._ends.append(len(self._text))


class Store(ABC):
    """Gives any of its images by position, on any thread."""

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def name(self, at: int) -> str: ...

    @abstractmethod
    def image(self, at: int, grey: bool, shorter: int | None) -> Image: ...

    @abstractmethod
    def mark(self, at: int) -> bytes:
        """Something quick to find that changes with the image, but not with where the data lie."""

    def path(self, at: int) -> str | None:
        """Of an image that is a file of its own."""
        return None


class Arrays(Store):
    """Images of one size: uint8, (count, channels, height, width)."""

    def __init__(self, pixels: Array, name: Callable[[int], str]) -> None:
        self.pixels, self._name = pixels, name

    def __len__(self) -> int:
        return len(self.pixels)

    def name(self, at: int) -> str:
        return self._name(at)

    def image(self, at: int, grey: bool, shorter: int | None) -> Image:
        return as_image(self.pixels[at]).convert("L" if grey else "RGB")

    def mark(self, at: int) -> bytes:
        return self.pixels[at : at + 1].tobytes()


class Files(Store):
    """Paths, which may be relative to a folder."""

    def __init__(self, folder: str, paths: Strings) -> None:
        self._folder, self._paths = folder, paths

    def __len__(self) -> int:
        return len(self._paths)

    def name(self, at: int) -> str:
        return os.path.join(self._folder, self._paths[at])

    def path(self, at: int) -> str:
        return self.name(at)

    def image(self, at: int, grey: bool, shorter: int | None) -> Image:
        return read_image(self.path(at), grey=grey, shorter=shorter)

    def mark(self, at: int) -> bytes:
        path = self.path(at)
        size = os.path.getsize(path) if os.path.isfile(path) else 0
        return os.fsencode(f"{os.path.basename(path)} {size}")


class Members(Store):
    """Image files that lie uncompressed in an archive, each at a span (offset, size)."""

    def __init__(self, archive: str, names: Strings, spans: Array) -> None:
        self._archive, self._names, self._spans = archive, names, spans

    def __len__(self) -> int:
        return len(self._names)

    def name(self, at: int) -> str:
        return f"{self._archive}[{self._names[at]}]"

    def image(self, at: int, grey: bool, shorter: int | None) -> Image:
        offset, size = self._spans[at].tolist()
        with open(self._archive, "rb", buffering=0) as archive:  # anew, so that threads share none
            archive.seek(offset)
            content = archive.read(size)
        return read_image(content, grey=grey, shorter=shorter, name=self.name(at))

    def mark(self, at: int) -> bytes:
        return ascii((self._names[at], self._spans[at].tolist())).encode()


class Joined(Store):
    """Several stores, one after another."""

    def __init__(self, stores: Sequence[Store]) -> None:
        self._stores = stores
        self._starts = [0, *accumulate(map(len, stores))]

    def __len__(self) -> int:
        return self._starts[-1]

    def name(self, at: int) -> str:
        store, at = self._find(at)
        return store.name(at)

    def path(self, at: int) -> str | None:
        store, at = self._find(at)
        return store.path(at)

    def image(self, at: int, grey: bool, shorter: int | None) -> Image:
        store, at = self._find(at)
        return store.image(at, grey, shorter)

    def mark(self, at: int) -> bytes:
        store, at = self._find(at)
        return store.mark(at)

    def _find(self, at: int) -> tuple[Store, int]:
        number = bisect_right(self._starts, at) - 1
        return self._stores[number], at - self._starts[number]


def numbered(pixels: Array, source: str) -> Arrays:
    """Images that are called by their source and their position in it, from 0."""
    return Arrays(pixels, lambda at: f"{source}[{at}]")


def joined(stores: Sequence[Store]) -> Store:
    """Arrays of one shape become one array, so that batches can still be cut from it."""
    if len(stores) == 1:
        return stores[0]
    arrays = [store.pixels for store in stores if isinstance(store, Arrays)]
    if len(arrays) < len(stores) or len({pixels.shape[1:] for pixels in arrays}) > 1:
        return Joined(stores)
    whole = np.concatenate(arrays)
    pieces = np.split(whole, np.cumsum([len(pixels) for pixels in arrays[:-1]]))
    for store, piece in zip(cast("Sequence[Arrays]", stores), pieces, strict=True):
        store.pixels = piece  # the parts stay on for their names, and need no copy of their own
    return Arrays(whole, Joined(stores).name)
