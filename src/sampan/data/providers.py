"""`@provider`: a generator over one file becomes a source of streams.

A `Stream` is the samples that a provider yields for some files, read anew in each pass.
"""

from __future__ import annotations

import copy
import dataclasses
import enum
import functools
import logging
import math
import os
import random
import threading
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain, count, repeat
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from sampan.data.batches import Lengths
from sampan.data.files import MAX_LISTED_BYTES, Files, read_text
from sampan.data.input_types import InputType, SampleForm
from sampan.ir.node import Array

Reader: TypeAlias = Callable[[Any, str], Iterable[Any]]
# For a file's position, whether the sample at each place in it is taken
_Side: TypeAlias = Callable[[int], Iterator[bool]]

logger = logging.getLogger("sampan.provider")


class CacheType(enum.IntEnum):
    """A provider's `cache`: whether the first pass's samples are kept for the others."""

    NO_CACHE = 0
    CACHE_PASS_IN_MEM = 1


@dataclass(frozen=True)
class Options:
    """The arguments of `@provider` that say how its samples are read."""

    should_shuffle: bool | None = None
    pool_size: int = 10_000
    min_pool_size: int = -1
    can_over_batch_size: bool = True
    calc_batch_size: Callable[[Any], float] | None = None
    cache: CacheType = CacheType.NO_CACHE
    check: bool = False
    check_fail_continue: bool = False

    def __post_init__(self) -> None:
        for name in ("pool_size", "min_pool_size"):
            size = getattr(self, name)
            if not isinstance(size, int) or (size < 1 and size != -1):
                raise ValueError(f"provider: {name} must be positive or -1, not {size!r}")
        if self.min_pool_size > self.pool_size > 0:
            raise ValueError(
                f"provider: min_pool_size is {self.min_pool_size}, so raise pool_size, which is "
                f"{self.pool_size}"
            )
        if self.cache not in list(CacheType):
            raise ValueError(f"provider: cache must be a CacheType, not {self.cache!r}")
        if self.should_shuffle not in (None, True, False):
            raise ValueError(
                f"provider: should_shuffle must be True, False or None, not {self.should_shuffle!r}"
            )

    @property
    def pool(self) -> tuple[float, float]:
        """How many samples the pool holds when it gives its first, and at most."""
        most = math.inf if self.pool_size == -1 else self.pool_size
        return most if self.min_pool_size == -1 else self.min_pool_size, most


def provider(
    input_types: Sequence[InputType] | Mapping[str, InputType] | None = None,
    *,
    should_shuffle: bool | None = None,
    pool_size: int = Options.pool_size,
    min_pool_size: int = -1,
    can_over_batch_size: bool = True,
    calc_batch_size: Callable[[Any], float] | None = None,
    cache: CacheType = CacheType.NO_CACHE,
    check: bool = False,
    check_fail_continue: bool = False,
    init_hook: Callable[..., object] | None = None,
) -> Callable[[Reader], Provider]:
    """Decorates a generator `(settings, filename)` that yields the samples of one file.

    A sample is a tuple in the order of `input_types`, a dict by their names, or the bare value if
    there is one type. `init_hook(settings, file_list, is_train, **args)` runs once for each stream,
    and may set any other argument, `input_types` above all, as an attribute of `settings`.
    """
    if callable(input_types):
        raise TypeError("provider needs its arguments, as in @provider(input_types=[...])")
    options = Options(
        should_shuffle=should_shuffle,
        pool_size=pool_size,
        min_pool_size=min_pool_size,
        can_over_batch_size=can_over_batch_size,
        calc_batch_size=calc_batch_size,
        cache=cache,
        check=check,
        check_fail_continue=check_fail_continue,
    )
    return lambda read: Provider(read, input_types, init_hook, options)


class Provider:
    """What `@provider` makes of a generator. Calling it gives a `Stream` over some files."""

    def __init__(
        self,
        read: Reader,
        input_types: Any,
        init_hook: Callable[..., object] | None,
        options: Options,
    ) -> None:
        self._read, self._init_hook = read, init_hook
        self._defaults = {"input_types": input_types, **vars(options)}
        functools.update_wrapper(self, read, updated=())

    def __call__(
        self, files: Files, /, *, is_train: bool = True, encoding: str = "utf-8", **args: Any
    ) -> Stream:
        """`args` go to the `init_hook`, or without one become attributes of the settings."""
        name = getattr(self._read, "__name__", "the provider")
        file_list = listed_files(files, encoding)
        settings = SimpleNamespace(
            file_list=file_list,
            is_train=is_train,
            encoding=encoding,
            logger=logger,
            **self._defaults,
        )
        if self._init_hook:
            self._init_hook(settings, file_list=file_list, is_train=is_train, **args)
        else:
            vars(settings).update(args, file_list=file_list)
        options = Options(
            **{x.name: getattr(settings, x.name) for x in dataclasses.fields(Options)}
        )
        if options.should_shuffle is None:
            options = dataclasses.replace(options, should_shuffle=is_train)
        types = _named(settings.input_types, name)
        return Stream(name, self._read, settings, list(settings.file_list), types, options)


class Sample(NamedTuple):
    values: list[Any]  # one for each of the stream's columns
    weight: float  # towards the size of a batch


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
    _splits: tuple[_Side, ...] = ()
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
            def takes(index: int) -> Iterator[bool]:
                return (x == is_held_out for x in drawn(share, seed, index, len(stream._splits)))

            return _copied(stream, _splits=(*stream._splits, takes), _places=places)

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
        sides, number = [side(index) for side in self._splits], 0
        for number, raw, line in self._yielded(file):
            if cancelled.is_set():
                raise Cancelled
            if sides and not all(map(next, sides)):  # a later split sees what the earlier take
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


def every_place(stream: Stream) -> Iterator[tuple[int, dict[str, Any] | None]]:
    """One pass in order: each sample's file by its position, and its columns or None if dropped."""
    stream, given, dropped = _copied(stream), 0, 0
    columns = list(stream._form.specimens())
    for index in range(len(stream.files)):
        stream.settings.rng = np.random.default_rng([0, 0, index])
        for sample in stream._samples_of(index, threading.Event()):
            given, dropped = given + bool(sample), dropped + (not sample)
            yield index, sample and dict(zip(columns, sample.values, strict=True))
    stream._end_pass(given, dropped)


def at_places(stream: Stream, masks: Sequence[Array]) -> Stream:
    """The samples that a mask for each file takes. A file must yield as many as its mask has."""

    def takes(index: int) -> Iterator[bool]:
        return chain(masks[index], repeat(False))

    return _copied(stream, _splits=(takes,), _places=dict(enumerate(map(len, masks))))


def drawn(share: float, seed: int, index: int, depth: int = 0) -> Iterator[bool]:
    """Whether `split` holds out each place in the file at `index`, after `depth` other splits."""
    draw = random.Random(f"{seed} {depth} {index}").random
    return (draw() < share for _ in count())


def listed_files(files: Files, encoding: str = "utf-8") -> list[str]:
    """`files`, with each whose name ends in ".list" replaced by those that it names."""
    found: list[str] = []
    for path in map(Path, [files] if isinstance(files, str | Path) else files):
        if path.suffix.lower() == ".list":
            found += _entries(path, encoding)
        else:
            path.stat()  # a missing file should not take most of an epoch to show
            found.append(str(path))
    return found


def _copied(stream: Stream, **changes: Any) -> Stream:
    return replace(stream, settings=copy.copy(stream.settings), **changes)


def _entries(path: Path, encoding: str) -> Iterator[str]:
    """A path is relative to the list, or failing that, as in Paddle, to the working directory."""
    text = read_text(path, encoding, longest_line=MAX_LISTED_BYTES)
    for number, line in enumerate(text.split("\n"), 1):
        name = line.strip()
        if not name or name.startswith("#"):
            continue
        spellings = [name, name.strip("\"'").replace("\\", "/")]  # as Windows copies a path
        places = [x / os.path.expanduser(y) for x in (path.parent, Path()) for y in spellings]
        found = next((place for place in places if place.exists()), None)
        if found is None:
            raise ValueError(f"{path}, line {number}: there is no file {places[0]}")
        yield str(found)


def _named(input_types: Any, name: str) -> dict[str, InputType]:
    """Types in a list are called "1", "2" and so on, as a table's columns are."""
    types = input_types
    if isinstance(types, list | tuple):
        types = {str(number): each for number, each in enumerate(types, 1)}
    if not (
        isinstance(types, Mapping)
        and types
        and all(isinstance(key, str) and isinstance(x, InputType) for key, x in types.items())
    ):
        raise ValueError(
            f"{name} needs input_types, from @provider or its init_hook: a list or dict of types "
            f"such as integer_value(2), not {input_types!r}"
        )
    for key, kind in types.items():
        for taken in types.keys() & kind.fields(key).keys() - {key}:
            raise ValueError(f"{name}: the input {key!r} needs the name {taken!r}; rename that one")
    return dict(types)
