"""`ImageLoader`: images as batches of bytes, decoded and augmented while the model trains."""

from __future__ import annotations

import threading
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from itertools import chain
from typing import Any

import numpy as np

from sampan.core.tensor.creation import from_numpy, tensor
from sampan.data.dataset import Dataset
from sampan.data.images.collection import Images
from sampan.data.images.transforms import DRAWS, Transform
from sampan.data.images.working import default_workers, mapped
from sampan.data.loader import Loader, prefetched
from sampan.ir.node import Array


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

    def _only_rows(self, rows: Callable[[int], range] | None) -> None:
        """From the next pass, make only `rows(size)` of a batch's images, and leave the rest black.

        On several ranks the `Trainer` asks for this, and with None for whole batches again. Images
        without labels may be their own targets, and a subclass that iterates in its own way may mix
        the rows, so those stay whole.
        """
        kind = type(self)
        is_plain = (kind.__iter__, kind.iter_from) == (ImageLoader.__iter__, ImageLoader.iter_from)
        self._rows = rows if rows and is_plain and self._images.labels is not None else range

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
