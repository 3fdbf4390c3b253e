"""Builds kernels, and keeps their binaries in the disk cache.

Starting a compiler costs more than a small kernel does (0.15 s against 0.06 s on PoCL), so all
the new kernels of one library are built together.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

from sampan.activity import Activity, doing
from sampan.backends.gpu.kernel import Kernel
from sampan.backends.interface import DeviceError
from sampan.compiler import cache


class BuildError(Exception):
    """The compiler's log."""


class CachedPrograms(ABC):
    def __init__(self, compiler: str, settings: Sequence[str], prelude: str, suffix: str) -> None:
        """`settings` are all that decides a binary beside its source, whose files have `suffix`."""
        self._compiler = compiler
        self._settings = settings
        self._prelude = prelude
        self._suffix = suffix
        self._programs: dict[Path, Any] = {}
        self._kernels: dict[Kernel, Any] = {}

    def __getitem__(self, kernel: Kernel) -> Any:
        return self._kernels[kernel]

    def build(self, kernels: Collection[Kernel]) -> None:
        entries = {kernel: self._entry(kernel) for kernel in kernels if kernel not in self._kernels}
        paths = cache.find(entries.values())
        missing: dict[str, list[Kernel]] = defaultdict(list)
        for kernel, entry in entries.items():
            if not (entry in paths and self._load_cached(kernel, paths[entry])):
                missing[kernel.library].append(kernel)
        for library, batch in missing.items():
            self._build_together(library, batch)

    @abstractmethod
    def _compile(self, source: str) -> tuple[Any, bytes]:
        """A loaded program and its binary. Raises `BuildError`."""

    @abstractmethod
    def _load(self, binary: bytes) -> Any | None:
        """A program, or None if the driver refuses the binary."""

    @abstractmethod
    def _find(self, program: Any, name: str) -> Any:
        """One of a program's kernels."""

    def _path(self, source: str, suffix: str) -> Path:
        return cache.path_for(*self._settings, self._prelude, source, suffix=suffix)

    def _entry(self, kernel: Kernel) -> Path:
        return self._path(kernel.library + kernel.text, ".entry")

    def _load_cached(self, kernel: Kernel, path: Path) -> bool:
        if path not in self._programs:
            self._programs[path] = self._load(path.read_bytes())
        if (program := self._programs[path]) is not None:
            self._kernels[kernel] = self._find(program, kernel.name)
        return program is not None

    @doing(Activity.COMPILING)
    def _build_together(self, library: str, kernels: Sequence[Kernel]) -> None:
        source = library + "".join(kernel.text for kernel in kernels)
        try:
            program, binary = self._compile(self._prelude + source)
        except BuildError as error:
            kept = self._path(source, self._suffix)
            cache.write(kept, (self._prelude + source).encode())
            raise DeviceError(
                f"{self._compiler} could not build {kept}; please report this, with that file"
                f"\n{error}"
            ) from None
        self._kernels |= {kernel: self._find(program, kernel.name) for kernel in kernels}
        if binary:  # a driver need not give one
            self._programs[cache.store(map(self._entry, kernels), binary, ".bin")] = program
