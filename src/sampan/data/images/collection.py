"""`Images`, a set that is read only when asked for, and `ImageLoader`, which makes its batches.

Those are bytes, which threads decode and augment while the model trains.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
import threading
import warnings
from collections.abc import Callable, Collection, Generator, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from itertools import chain, takewhile
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from sampan.compiler.cache import directory, publish
from sampan.core.tensor.creation import from_numpy, tensor
from sampan.data.dataset import Dataset, Lazy
from sampan.data.images.decoding import read_image
from sampan.data.images.pixels import as_pixels, standardised
from sampan.data.images.stores import (
    NO_LABEL,
    Arrays,
    Part,
    Store,
    labelled_by,
    numbered,
    renumbered,
)
from sampan.data.images.transforms import DRAWS, Transform, shrunk
from sampan.data.images.workers import default_workers, mapped, with_progress
from sampan.data.loader import Loader, prefetched
from sampan.ir.node import Array

if TYPE_CHECKING:
    from PIL.Image import Image


_SAMPLED = 256  # images that a fingerprint looks at


MAX_CACHE_BYTES = 2 << 30  # about 8,000 photographs at a short side of 256

_LARGE_BYTES = 300_000  # a smaller file decodes in a few milliseconds, and its copy is no smaller
_CACHE_VERSION = 2  # of the copies' pixels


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


def digests(images: Images) -> Iterator[str]:
    """One for each image, which its exact copies share, whatever they are called."""
    workers = 1 if images.size else default_workers()  # threads pay only while they wait for files
    found = mapped(images._store.digest, map(int, images._positions), workers)
    return with_progress(found, len(images), "looking for duplicates")


def images_of(part: Part, grey: bool | None) -> Images:
    """There are labels only if every image has one."""
    store, labels, classes = part
    if grey is None:
        grey = isinstance(store, Arrays) and store.pixels.shape[1] == 1
    channels, positions = 1 if grey else 3, np.arange(len(store))
    if (labels == NO_LABEL).any():
        return Images(None, [], channels, store, positions)
    return Images(labels, classes, channels, store, positions)


class ImageLoader(Loader):
    """Each pass gives `(pixels, labels)`, or `(pixels,)` of images without labels.

    `pixels` are uint8 (batch, channels, height, width): convert and normalise them in the training
    step. `transform(image, rng)` makes an image of the batch's size, or a list of such views, which
    become the second axis. Its draws depend only on `seed`, the pass and the image's position.

    `workers` threads decode, by default one for each core, up to `prefetch` batches ahead. Order,
    shards and resuming are as in `Loader`.
    """

    def __init__(
        self,
        images: Images,
        transform: Transform | None,
        batch_size: int,
        *,
        shuffle: bool = False,
        seed: int = 0,
        workers: int | None = None,
        shard: tuple[int, int] = (0, 1),
        prefetch: int = 2,
    ) -> None:
        if not isinstance(images, Images):
            raise TypeError(
                f"ImageLoader: expected what read_images returns, not a {type(images).__name__}"
            )
        if workers is not None and workers < 1:
            raise ValueError(f"ImageLoader: workers must be 1 or more, not {workers}")
        positions = Dataset({"position": np.arange(len(images))})
        options: dict[str, Any] = {"shuffle": shuffle, "seed": seed, "shard": shard}
        super().__init__(positions, ["position"], batch_size, prefetch=prefetch, **options)
        self._images, self._transform, self._seed = images, transform, seed
        self._workers = workers or default_workers()
        self._rows: Callable[[int], range] = range

    def iter_from(self, start: int) -> Generator[tuple[Any, ...], None, None]:
        """The next pass without its first `start` batches, which are never decoded."""
        number, labels = self._passes, self._images.labels
        self._passes += 1
        groups = self._planned("order")[start:]
        wanted = [self._rows(len(group)) for group in groups]
        parts = [group[rows.start : rows.stop] for group, rows in zip(groups, wanted, strict=True)]

        def produce(cancelled: threading.Event) -> Generator[tuple[Array, ...], None, None]:
            held, transform = self._images._pixels(), self._transform
            if held is not None and (transform is None or hasattr(transform, "whole_batch")):
                batches = self._cut_from(held, parts, number)
            else:
                batches = self._decoded(parts, number, cancelled)
            for group, rows, part in zip(groups, wanted, batches, strict=False):
                pixels = _among_black(part, rows, len(group))
                yield (pixels,) if labels is None else (pixels, labels[group])

        return _as_tensors(prefetched(produce, self._prefetch))

    def _cut_from(self, held: Array, groups: list[list[int]], number: int) -> Iterator[Array]:
        whole_batch = getattr(self._transform, "whole_batch", lambda pixels, draws: pixels)
        draws = self._rng(number, 0).random((len(self._images), DRAWS))
        for group in map(np.array, groups):
            yield whole_batch(held[self._images._positions[group]], draws[group])

    def _decoded(
        self, groups: list[list[int]], number: int, cancelled: threading.Event
    ) -> Iterator[Array]:
        def load(position: int) -> Array:
            return self._images._transformed(position, self._transform, self._rng(number, position))

        with closing(mapped(load, chain.from_iterable(groups), self._workers)) as loaded:
            for group in groups:
                batch = []
                for position, pixels in zip(group, loaded, strict=False):
                    if cancelled.is_set():
                        return
                    batch.append(pixels)
                    self._images._check_sizes(group[0], batch[0], position, pixels)
                yield np.stack(batch, out=np.empty((len(batch), *batch[0].shape), np.uint8))

    def _rng(self, number: int, position: int) -> np.random.Generator:
        seed = np.random.SeedSequence(self._seed, spawn_key=(number, position))
        return np.random.default_rng(seed)


class ReducedCopies:
    """Of large photographs, kept on disk from one epoch and run to the next.

    Copies are lossless, so an image is the same whether or not the cache could hold it.
    """

    def __init__(self, shorter: int, grey: bool) -> None:
        self._shorter, self._grey = shorter, grey
        self._folder = directory() / "images"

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
                        publish(entry, copy.save)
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
        key = ascii((_CACHE_VERSION, *file, self._shorter, self._grey))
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


def _among_black(part: Array, rows: range, size: int) -> Array:
    """A fresh batch of `size`. The system gives no memory to the rows that are never touched."""
    pixels = np.zeros((size, *part.shape[1:]), part.dtype)
    pixels[rows.start : rows.stop] = part
    return pixels


def _as_tensors(
    batches: Generator[tuple[Array, ...], None, None],
) -> Generator[tuple[Any, ...], None, None]:
    with closing(batches):
        for pixels, *labels in batches:
            yield from_numpy(pixels), *map(tensor, labels)


def _touched(entry: Path) -> bool:
    """Whether a copy exists. If so, it is marked as used."""
    with contextlib.suppress(OSError):
        os.utime(entry)
    return os.path.exists(entry)


def only_rows(loader: ImageLoader, rows: Callable[[int], range] | None) -> None:
    """From the next pass, make only `rows(size)` of a batch's images, and leave the rest black.

    On several ranks the `Trainer` asks for this, and with None for whole batches again. Images
    without labels may be their own targets, and a subclass that iterates in its own way may mix
    the rows, so those stay whole.
    """
    kind = type(loader)
    is_plain = (kind.__iter__, kind.iter_from) == (ImageLoader.__iter__, ImageLoader.iter_from)
    loader._rows = rows if rows and is_plain and loader._images.labels is not None else range
