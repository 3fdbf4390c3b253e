"""`@provider`: a generator over one file becomes a source of streams."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from types import SimpleNamespace
from typing import Any

from sampan.data.file_lists import listed_files
from sampan.data.input_types import InputType
from sampan.data.options import CacheType, Options
from sampan.data.stream import Reader, Stream, logger
from sampan.data.text import Files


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
