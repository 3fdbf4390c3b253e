"""What a reader finds: the store that keeps the images, and their labels."""

from __future__ import annotations

import hashlib
import os
from abc import ABC, abstractmethod
from array import array
from bisect import bisect_right
from collections.abc import Callable, Collection, Iterable, Sequence
from itertools import accumulate
from typing import TYPE_CHECKING, NamedTuple, cast

import numpy as np

from sampan.data.files import normalized, printable
from sampan.data.images.decoding import read_image
from sampan.data.images.pixels import as_image
from sampan.ir.node import Array

if TYPE_CHECKING:
    from PIL.Image import Image


NO_LABEL = -1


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

    @abstractmethod
    def digest(self, at: int) -> str:
        """Of all that is stored for the image, which is not decoded. Its name plays no part."""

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

    def digest(self, at: int) -> str:
        return hashlib.sha256(self.mark(at)).hexdigest()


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

    def digest(self, at: int) -> str:
        try:
            with open(self.path(at), "rb") as file:
                return hashlib.file_digest(file, "sha256").hexdigest()
        except OSError:  # whoever asks for the image is told
            return self.name(at)


class Members(Store):
    """Image files that lie uncompressed in an archive, each at a span (offset, size)."""

    def __init__(self, archive: str, names: Strings, spans: Array) -> None:
        self._archive, self._names, self._spans = archive, names, spans

    def __len__(self) -> int:
        return len(self._names)

    def name(self, at: int) -> str:
        return f"{self._archive}[{self._names[at]}]"

    def image(self, at: int, grey: bool, shorter: int | None) -> Image:
        return read_image(self._content(at), grey=grey, shorter=shorter, name=self.name(at))

    def mark(self, at: int) -> bytes:
        return ascii((self._names[at], self._spans[at].tolist())).encode()

    def digest(self, at: int) -> str:
        return hashlib.sha256(self._content(at)).hexdigest()

    def _content(self, at: int) -> bytes:
        offset, size = self._spans[at].tolist()
        with open(self._archive, "rb", buffering=0) as archive:  # anew, so that threads share none
            archive.seek(offset)
            return archive.read(size)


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

    def digest(self, at: int) -> str:
        store, at = self._find(at)
        return store.digest(at)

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


class Part(NamedTuple):
    """What a reader finds in one file or folder. Any of the labels may be `NO_LABEL`."""

    store: Store
    labels: Array
    classes: list[str]


class Labels:
    """Collects a class name, or None, for each image."""

    def __init__(self) -> None:
        self._labels = array("q")
        self._classes: dict[str, int] = {}

    def append(self, name: str | None) -> None:
        known = self._classes
        name = name and normalized("NFC", printable(name))  # macOS parts accents
        self._labels.append(NO_LABEL if name is None else known.setdefault(name, len(known)))

    def of(self, store: Store) -> Part:
        classes = in_order(self._classes)
        labels = np.array(self._labels, np.int64)
        return Part(store, renumbered(labels, list(self._classes), classes), classes)


def in_order(classes: Collection[str]) -> list[str]:
    """By value if all are whole numbers, and otherwise by their characters."""
    return sorted(sorted(classes), key=int if all(map(str.isdecimal, classes)) else None)


def renumbered(labels: Array, old: Sequence[str], new: Sequence[str]) -> Array:
    """Labels whose class is not in `new` become `NO_LABEL`."""
    positions = {name: position for position, name in enumerate(new)}
    table = np.array([*(positions.get(name, NO_LABEL) for name in old), NO_LABEL], np.int64)
    return table[labels]


def labelled_by(
    store: Store, values: Array | None, classes: Sequence[str] | None, source: str
) -> Part:
    """Labels from an array of numbers, names or one-hot rows. `classes` may name the numbers."""
    if values is None:
        return Part(store, np.full(len(store), NO_LABEL), [])
    values = _one_each(values, source)
    if len(values) != len(store):
        raise ValueError(f"{source}: there are {len(values):,} labels for {len(store):,} images")
    if classes is None or values.dtype.kind in "SU":
        distinct, labels = np.unique(values, return_inverse=True)
        found = [x.decode(errors="replace") if isinstance(x, bytes) else str(x) for x in distinct]
        ordered = in_order(found)
        return Part(store, renumbered(labels, found, ordered), ordered)
    if len(set(classes)) < len(classes):
        raise ValueError(f"{source}: two classes have the same name")
    if (strays := np.flatnonzero(values >= len(classes))).size:
        raise ValueError(
            f"{source}: image {strays[0]} has the label {values[strays[0]]}, but the "
            f"{len(classes)} classes that are named count from 0"
        )
    return Part(store, values, list(classes))


def _one_each(values: Array, source: str) -> Array:
    if values.ndim == 2 and values.shape[1] == 1:
        values = values[:, 0]
    if values.ndim == 1 and values.dtype.kind in "SU":
        return values
    if values.dtype.kind in "biuf":
        if values.ndim == 2 and np.isin(values, (0, 1)).all() and (values.sum(1) == 1).all():
            values = values.argmax(1)
        if values.ndim == 1 and _are_counts(values):
            return values.astype(np.int64)
    raise ValueError(
        f"{source}: labels must be whole numbers from 0, names or one-hot rows, one for each "
        f"image; these are {values.dtype} {values.shape}, beginning {values.ravel()[:4].tolist()}"
    )


def _are_counts(values: Array) -> bool:
    numbers = values.astype(np.float64)
    return bool(((numbers >= 0) & (numbers < 2**53) & (numbers == np.floor(numbers))).all())
