"""`Stream`: the samples that a provider yields for some files, read anew in each pass."""

from __future__ import annotations

import copy
import logging
import random
import threading
from collections.abc import Callable, Generator, Iterable, Iterator
from dataclasses import dataclass, field, replace
from itertools import count, repeat
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from sampan.data.input_types import InputType
from sampan.data.options import Options
from sampan.data.padding import Lengths
from sampan.data.samples import SampleForm

Reader: TypeAlias = Callable[[Any, str], Iterable[Any]]

logger = logging.getLogger("sampan.provider")


class Sample(NamedTuple):
    values: list[Any]  # one for each of the stream's columns
    weight: float  # towards the size of a batch


class _Split(NamedTuple):
    share: float
    seed: int
    is_held_out: bool


class Cancelled(Exception):
    """Nobody is waiting for this pass any more."""


@dataclass(eq=False, repr=False)
class Stream:
    """A source for a `Loader`, made by calling a provider.

    After a whole pass, `count` is its samples and `dropped` those that failed their checks.
    """

    name: str
    _read: Reader
    settings: Any
    files: list[str]
    input_types: dict[str, InputType]
    options: Options
    _ignored: str | None = None  # an input that samples may have or lack
    _splits: tuple[_Split, ...] = ()
    _places: dict[int, int] = field(default_factory=dict)  # of each file; a split's sides share it
    count: int | None = field(default=None, init=False)
    dropped: int = field(default=0, init=False)
    _cache: dict[int, tuple[list[Sample], int]] = field(default_factory=dict, init=False)
    _has_warned: bool = field(default=False, init=False)

    def __repr__(self) -> str:
        return f"Stream({self.name} over {self._sources()})"

    @property
    def fields(self) -> dict[str, str | Lengths]:
        """Every tensor that describes the inputs, by name, each as a loader is asked for it."""
        return self._form.fields()

    def split(
        self, share: float, seed: int = 0, valid: Stream | None = None
    ) -> tuple[Stream, Stream]:
        """The rest, and about `share` of the samples, chosen by their places in their files.

        `valid` is a stream over the same files to take that share from, as without augmentation.
        """
        if not 0 < share < 1:
            raise ValueError(f"split: the share must lie between 0 and 1, not {share}")
        places: dict[int, int] = {}

        def side(stream: Stream, is_held_out: bool) -> Stream:
            splits = (*stream._splits, _Split(share, seed, is_held_out))
            settings = copy.copy(stream.settings)
            return replace(stream, settings=settings, _splits=splits, _places=places)

        return side(self, False), side(valid or self, True)

    def unlabelled(self, label: str) -> Stream:
        """For predicting: in order, with no need of the input `label`, and dropping nothing."""
        options = replace(self.options, should_shuffle=False, check_fail_continue=False)
        return replace(self, options=options, _ignored=label)

    @property
    def _form(self) -> SampleForm:
        return SampleForm(self.input_types, self._ignored)

    def _samples(
        self, order: Iterable[int], seed: int, number: int, cancelled: threading.Event
    ) -> Generator[Sample, None, None]:
        """Pass `number`, through the files at the positions in `order`."""
        given = dropped = 0
        for index in order:
            if index in self._cache:
                yield from self._cache[index][0]
                given += len(self._cache[index][0])
                dropped += self._cache[index][1]
                continue
            # What is cached must not depend on the pass in which a resumed run first reads it.
            draws = [seed, 0 if self.options.cache else number, index]
            self.settings.rng = np.random.default_rng(draws)
            kept, dropped_before = [], dropped
            for sample in self._samples_of(index, cancelled):
                if sample is None:
                    dropped += 1
                    continue
                given += 1
                if self.options.cache:
                    kept.append(sample)
                yield sample
            if self.options.cache:
                self._cache[index] = kept, dropped - dropped_before
        self._end_pass(given, dropped)

    def _samples_of(self, index: int, cancelled: threading.Event) -> Iterator[Sample | None]:
        """With None for each that is dropped."""
        file, form = self.files[index], self._form
        choices, number = self._choices(index), 0
        for number, raw, line in self._yielded(file):
            if cancelled.is_set():
                raise Cancelled
            if not next(choices):
                continue
            try:
                values = form.convert(raw, self.options.check)
            except ValueError as error:
                problem = f"{file}, sample {number} (yielded by {line()}): {error}"
                if not (self.options.check and self.options.check_fail_continue):
                    raise ValueError(problem) from None
                if not self._has_warned:
                    logger.warning("%s; dropping it, and any other such sample", problem)
                    self._has_warned = True
                yield None
                continue
            weight = self.options.calc_batch_size(raw) if self.options.calc_batch_size else 1
            if not isinstance(weight, int | float | np.number) or not weight >= 0:
                raise ValueError(f"{file}, sample {number}: calc_batch_size returned {weight!r}")
            yield Sample(values, float(weight))
        if self._splits and (before := self._places.setdefault(index, number)) != number:
            raise ValueError(
                f"{self.name} yielded {before:,} samples from {file} and then {number:,}, so those "
                "that are held out by their places would be learnt too; give --valid"
            )

    def _yielded(self, file: str) -> Iterator[tuple[int, Any, Callable[[], str]]]:
        """The provider's samples, numbered, and a function that tells where its code now stands."""

        def line() -> str:
            frame = getattr(samples, "gi_frame", None)
            return f"{frame.f_code.co_filename}, line {frame.f_lineno}" if frame else self.name

        number = 0
        samples: Iterable[Any] = ()
        try:
            samples = self._read(self.settings, file)
            if not isinstance(samples, Iterable):
                raise ValueError(f"{self.name} must yield its samples, but returned {samples!r}")
            for number, raw in enumerate(samples, 1):
                yield number, raw, line
        except Exception as error:
            error.add_note(f"while {self.name} read {file}, at sample {number + 1:,}")
            raise
        finally:
            if isinstance(samples, Generator):
                samples.close()  # and with it its open files, even if a traceback still holds it

    def _choices(self, index: int) -> Iterator[bool]:
        """For each place in a file, whether its sample is on this side of every split."""
        sides = [
            (random.Random(f"{seed} {depth} {index}").random, share, is_held_out)
            for depth, (share, seed, is_held_out) in enumerate(self._splits)
        ]
        if not sides:
            return repeat(True)
        return (all((draw() < share) == held for draw, share, held in sides) for _ in count())

    def _end_pass(self, given: int, dropped: int) -> None:
        if dropped and dropped != self.dropped:
            total = f"{given + dropped:,}"
            logger.warning("%s: dropped %s of %s samples", self.name, f"{dropped:,}", total)
        self.count, self.dropped = given, dropped
        if given:
            return
        reason = f"; all {dropped:,} failed their checks" if dropped else ""
        if self._splits and not dropped:
            reason = ", or too few to hold any out; give --valid"
        raise ValueError(f"{self.name} yielded no samples from {self._sources()}{reason}")

    def _sources(self) -> str:
        others = f" and {len(self.files) - 1:,} more" if len(self.files) > 1 else ""
        return f"{self.files[0]}{others}" if self.files else "an empty list of files"
