"""`Images`: a set of images with their labels, read only when they are asked for."""

from __future__ import annotations

import hashlib
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from sampan.data.dataset import Lazy
from sampan.data.images.cache import ReducedCopies
from sampan.data.images.labelling import NO_LABEL, Part, labelled_by, renumbered
from sampan.data.images.pixels import as_pixels, standardised
from sampan.data.images.stores import Arrays, Store, numbered
from sampan.data.images.transforms import Transform
from sampan.data.images.working import default_workers, mapped, with_progress
from sampan.ir.node import Array

if TYPE_CHECKING:
    from PIL.Image import Image

_SAMPLED = 256  # images that a fingerprint looks at


@dataclass(frozen=True, eq=False, repr=False)
class Images:
    """What `read_images` returns. `images[positions]` selects by a slice, positions or a mask.

    `labels` are int64 positions in `classes`, or None. `channels` is 1 or 3.
    """

    labels: Array | None
    classes: list[str]
    channels: int
    _store: Store
    _positions: Array  # in the store
    _shorter: int | None = None
    _copies: ReducedCopies | None = None

    @staticmethod
    def from_array(pixels: Any, labels: Any = None, classes: Sequence[str] | None = None) -> Images:
        """Images of one size, in any of the layouts and number types that an .npz file may hold."""
        source = "Images.from_array"
        store = numbered(standardised(np.asarray(pixels), source), "array")
        values = None if labels is None else np.asarray(labels)
        return images_of(labelled_by(store, values, classes, source), None)

    def __len__(self) -> int:
        return len(self._positions)

    def __repr__(self) -> str:
        labels = "no labels" if self.labels is None else f"{len(self.classes)} classes"
        return f"Images({len(self):,} images, {labels})"

    def __getitem__(self, positions: slice | Sequence[int] | Array) -> Images:
        if isinstance(positions, int | np.integer):
            raise TypeError(f"Images: indexing selects a subset; for one, call image({positions})")
        chosen: Any = positions if isinstance(positions, slice | np.ndarray) else list(positions)
        labels = None if self.labels is None else self.labels[chosen]
        return replace(self, labels=labels, _positions=self._positions[chosen])

    @property
    def names(self) -> Sequence[str]:
        """A file's path, or `FILE[n]` for an image inside a file."""
        return Lazy(lambda position: self._store.name(int(self._positions[position])), len(self))

    @property
    def size(self) -> tuple[int, int] | None:
        """The (width, height) of images that are held in one array, and None for others."""
        if not isinstance(self._store, Arrays):
            return None
        return self._store.pixels.shape[3], self._store.pixels.shape[2]

    def image(self, position: int) -> Image:
        """Upright, in mode L or RGB."""
        at = int(self._positions[position])
        if self._copies and (path := self._store.path(at)):
            return self._copies.image(path)
        return self._store.image(at, self.channels == 1, self._shorter)

    def fingerprint(self) -> str:
        """A digest of all labels and a sample of the images, which moving the data leaves alone."""
        digest = hashlib.sha256(ascii((len(self), self.classes, self.channels)).encode())
        if self.labels is not None:
            digest.update(self.labels.tobytes())
        for at in self._positions[:: len(self) // _SAMPLED + 1].tolist():
            digest.update(self._store.mark(at))
        return digest.hexdigest()

    def with_classes(self, classes: Sequence[str]) -> Images:
        """With labels that are positions in `classes`, such as those that a model was taught."""
        if self.labels is None:
            raise ValueError("these images have no labels")
        labels = renumbered(self.labels, self.classes, classes)
        if (unknown := np.flatnonzero(labels == NO_LABEL)).size:
            known = ", ".join(classes[:10]) + (", ..." if len(classes) > 10 else "")
            raise ValueError(
                f"{self.names[unknown[0]]}: its class {self.classes[self.labels[unknown[0]]]!r} "
                f"is not one of {known}"
            )
        return replace(self, labels=labels, classes=list(classes))

    def reduced(self, shorter: int, *, cache: bool = True) -> Images:
        """The same images, of which large ones may come with a short side of only `shorter`.

        With `cache`, large files are decoded now and their reduced copies kept on disk, which pays
        if they will be read more than once.
        """
        if shorter < 1:
            raise ValueError(f"the short side must be 1 or more, not {shorter}")
        copies = None
        if cache and self.size is None:
            copies = ReducedCopies(shorter, self.channels == 1)
            copies.fill(filter(None, map(self._store.path, map(int, self._positions))))
        return replace(self, _shorter=shorter, _copies=copies)

    def readable(self) -> Images:
        """Without those that are damaged or oversized, which a warning counts."""
        if self.size is not None:
            return self
        smallest = replace(self, _shorter=1)  # which finds the same faults soonest
        faults = mapped(smallest._fault, range(len(self)), default_workers())
        counted = with_progress(faults, len(self), "checking images")
        failed = {position: fault for position, fault in enumerate(counted) if fault}
        if not failed:
            return self
        if len(failed) == len(self):
            raise ValueError(f"no image can be read: {failed[0]}")
        shown = "; ".join(list(failed.values())[:3]) + ("; ..." if len(failed) > 3 else "")
        warnings.warn(
            f"skipped {len(failed):,} of {len(self):,} images as unreadable: {shown}", stacklevel=2
        )
        return self[np.delete(np.arange(len(self)), list(failed))]

    def in_memory(self, transform: Transform | None = None) -> Images:
        """Decoded into one array, after a `transform` that gives them one size, if they lack it.

        This suits small images, which `ImageLoader` then augments a batch at a time.
        """
        if not len(self) or (transform is None and self._pixels() is not None):
            return self

        def load(position: int) -> Array:
            return self._transformed(position, transform, np.random.default_rng(position))

        pixels = np.empty((len(self), *load(0).shape), np.uint8)
        loaded = mapped(load, range(len(self)), default_workers())
        for position, one in enumerate(with_progress(loaded, len(self), "reading images")):
            self._check_sizes(0, pixels[0], position, one)
            pixels[position] = one
        store = Arrays(pixels, self.names.__getitem__)
        return Images(self.labels, self.classes, pixels.shape[1], store, np.arange(len(self)))

    def _pixels(self) -> Array | None:
        """The store's array, if `image` gives its pixels unchanged."""
        store = self._store
        if isinstance(store, Arrays) and store.pixels.shape[1] == self.channels:
            return store.pixels
        return None

    def _transformed(
        self, position: int, transform: Transform | None, rng: np.random.Generator
    ) -> Array:
        image = self.image(position)
        try:
            return as_pixels(transform(image, rng) if transform else image)
        except ValueError as error:
            raise ValueError(f"{self.names[position]}: {error}") from error

    def _check_sizes(self, first: int, expected: Array, position: int, pixels: Array) -> None:
        if pixels.shape != expected.shape:
            raise ValueError(
                f"{self.names[position]} comes as {pixels.shape} but {self.names[first]} as "
                f"{expected.shape}; give a transform that makes one size, such as CentreCrop"
            )

    def _fault(self, position: int) -> str | None:
        try:
            self.image(position)
        except ValueError as error:
            return str(error)
        return None


def images_of(part: Part, grey: bool | None) -> Images:
    """There are labels only if every image has one."""
    store, labels, classes = part
    if grey is None:
        grey = isinstance(store, Arrays) and store.pixels.shape[1] == 1
    channels, positions = 1 if grey else 3, np.arange(len(store))
    if (labels == NO_LABEL).any():
        return Images(None, [], channels, store, positions)
    return Images(labels, classes, channels, store, positions)
