"""From files and Python values to the samples that a network runs on."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from itertools import groupby, islice
from typing import Any, TypeAlias

import numpy as np

from sampan.core.tensor import Tensor
from sampan.data import Images
from sampan.data.files import Files, paths_of
from sampan.data.images.collection import images_of
from sampan.data.images.labelling import labelled_by
from sampan.data.images.pixels import as_pixels, standardised
from sampan.data.images.splits import Split
from sampan.data.images.stores import numbered
from sampan.data.images.working import default_workers, mapped, with_progress
from sampan.ir.node import Array
from sampan.nn.net.interface import Port, fits, shown
from sampan.tasks.classify_images.inputs import name_of, opened
from sampan.tasks.images import decoding, read, usable
from sampan.tasks.network.arrays import Arrays, read_arrays
from sampan.tasks.network.ports import converted, described
from sampan.tasks.network.preparation import Preparation
from sampan.tasks.network.running import Sample
from sampan.tasks.network.settings import Settings

Part: TypeAlias = Images | Arrays  # whose first axis counts the examples

_MORE_NAMES_TOLD = 3  # of wrong inputs, than the network has


def count_in(part: Part) -> int:
    return len(part) if isinstance(part, Images) else len(next(iter(part.inputs.values())))


@dataclasses.dataclass(frozen=True)
class Sampler:
    inputs: list[Port]
    preparation: Preparation | None
    is_batched: bool

    def read(
        self, files: Files, settings: Settings, split: Split | None, labelled: bool
    ) -> list[Part]:
        """In order. Neighbouring images are read together, as IDX files come in pairs."""
        names = [port.name for port in self.inputs]
        found = [(x, read_arrays(x, names, self.preparation is not None)) for x in paths_of(files)]
        parts: list[Part] = []
        for are_images, run in groupby(found, lambda pair: pair[1] is None):
            if are_images:
                images = read([path for path, _ in run], settings, split, labelled=labelled)
                parts.append(usable(images, settings))
            else:
                parts += [self.checked(arrays, labelled) for _, arrays in run if arrays]
        return parts

    def checked(self, arrays: Arrays, labelled: bool = False) -> Part:
        """In the inputs' types, with an axis for the examples even if there is one."""
        source, values, labels = arrays
        if labelled and labels is None:
            raise ValueError(f"{source} has no labels; save an .npz file with an array 'labels'")
        if (pixels := self._pixels_in(values)) is not None:
            is_one = pixels.ndim == 3 and 3 in pixels.shape[::2]
            if pixels.ndim == 2 and len(self.inputs[0].shape or ()) != 2:
                pixels, is_one = pixels[None], True
            store = numbered(standardised(pixels[None] if is_one else pixels, source), source)
            return images_of(labelled_by(store, labels if labelled else None, None, source), None)
        try:
            inputs = self._converted(values)
            is_batch = self.is_batched and all(
                fits(x.shape[1:], self._wanted(port)) and x.ndim
                for port, x in zip(self.inputs, inputs.values(), strict=True)
            )
            if not is_batch:
                inputs = {name: x[None] for name, x in self._of_one(inputs).items()}
                labels = None if labels is None else labels[None]
            counts = {name: len(x) for name, x in inputs.items()}
            if labelled and labels is not None:
                labels = np.atleast_1d(labels)
                counts["the labels"] = len(labels)
            if len(set(counts.values())) > 1:
                raise ValueError(f"the numbers of examples differ: {counts}")
            if not all(x.size for x in inputs.values()):
                raise ValueError("an input is empty")
        except ValueError as error:
            raise ValueError(f"{source}: {error}") from None
        return Arrays(source, inputs, labels)

    def names_in(self, part: Part) -> Sequence[str]:
        if isinstance(part, Images):
            return part.names
        count = count_in(part)
        return [part.source] if count == 1 else [f"{part.source}[{n}]" for n in range(count)]

    def samples_in(self, part: Part) -> Iterator[Sample]:
        names = self.names_in(part)
        if not isinstance(part, Images):
            for row, name in enumerate(names):
                yield Sample(name, tuple(x[row, ...] for x in part.inputs.values()))
            return
        images = self.decodable(part)

        def framed(position: int) -> Sample:
            with decoding():
                return self._frame(names[position], images.image(position))

        with closing(mapped(framed, range(len(names)), default_workers())) as samples:
            yield from with_progress(samples, len(names), "predicting")

    def decodable(self, images: Images, cache: bool = False) -> Images:
        """In the network's colours, and with no more detail than it needs."""
        rule = self._rule(images.names[0])
        images = dataclasses.replace(images, channels=rule.channels)
        return images.reduced(rule.detail, cache=cache) if rule.detail else images

    def samples_of(self, examples: Any) -> Iterator[Sample]:
        """Of what `NetworkModel.predict` takes."""
        if isinstance(examples, Mapping | np.ndarray | Tensor):
            examples = self.checked(Arrays("the examples", self._by_name(examples)))
        if isinstance(examples, Images | Arrays):
            return self.samples_in(examples)
        return (self.sample(example, number) for number, example in enumerate(examples, 1))

    def sample(self, example: Any, number: int) -> Sample:
        if isinstance(example, Mapping | np.ndarray | Tensor | list | tuple | int | float):
            name = f"example {number}"
            try:
                values = self._by_name(example)
                if (example := self._pixels_in(values)) is None:
                    return Sample(name, tuple(self._of_one(self._converted(values)).values()))
            except ValueError as error:
                raise ValueError(f"{name}: {error}") from None
        name = name_of(example, number)
        rule = self._rule(name)
        return self._frame(name, opened(example, name, rule.channels == 1, rule.detail))

    def _frame(self, name: str, image: Any) -> Sample:
        return Sample(name, (as_pixels(self._rule(name).frame(image)),), is_frame=True)

    def _rule(self, name: str) -> Preparation:
        if self.preparation is None:
            raise ValueError(f"{name}: the network takes no images, but {self._described()}")
        return self.preparation

    def _by_name(self, given: Any) -> dict[str, Any]:
        names = [port.name for port in self.inputs]
        values = given if isinstance(given, Mapping) else {names[0]: given}
        if len(values) != len(names) or not all(name in values for name in names):
            keys = [f"{key!r:.80}" for key in islice(values, len(names) + _MORE_NAMES_TOLD)]
            keys += ["..."] * (len(values) > len(keys))
            found = ", ".join(keys) if isinstance(given, Mapping) else "one array"
            raise ValueError(f"the network takes {self._described()}, not {found or 'nothing'}")
        return {name: x.numpy() if isinstance(x, Tensor) else x for name, x in values.items()}

    def _pixels_in(self, values: Mapping[str, Any]) -> Array | None:
        """Bytes are pixels, unless the network takes bytes or no images."""
        port = self.inputs[0]
        value = values[port.name]
        are_bytes = isinstance(value, np.ndarray) and value.dtype == np.uint8
        return value if are_bytes and self.preparation and port.dtype != np.uint8 else None

    def _converted(self, values: Mapping[str, Any]) -> dict[str, Array]:
        return {port.name: converted(values[port.name], port) for port in self.inputs}

    def _of_one(self, arrays: Mapping[str, Array]) -> dict[str, Array]:
        """One example, which may come as a batch of one."""
        result = {}
        for port in self.inputs:
            array, wanted = arrays[port.name], self._wanted(port)
            if self.is_batched and array.shape[:1] == (1,) and not fits(array.shape, wanted):
                array = array[0, ...]
            if not fits(array.shape, wanted):
                first = (port.shape or (None,))[0]
                is_stuck = not self.is_batched and isinstance(first, int)
                raise ValueError(
                    f"the network takes {described(port)}, not {shown(arrays[port.name].shape)}"
                    + "; if the first axis counts examples, set batched=true" * is_stuck
                )
            result[port.name] = array
        return result

    def _wanted(self, port: Port) -> tuple[int | str | None, ...] | None:
        """The shape of one example."""
        return port.shape[1:] if self.is_batched and port.shape else port.shape

    def _described(self) -> str:
        return ", ".join(map(described, self.inputs))
