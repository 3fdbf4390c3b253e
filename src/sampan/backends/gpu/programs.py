"""Builds kernels, and keeps their binaries in the disk cache.

Starting a compiler costs more than a small kernel does (0.15 s against 0.06 s on PoCL), so all
the new kernels of one library are built together. Each gets a cache entry that names the binary.
"""

from __future__ import annotations

import hashlib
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
        missing: dict[str, list[Kernel]] = defaultdict(list)
        for kernel in kernels:
            if kernel not in self._kernels and not self._load_cached(kernel):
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

    def _load_cached(self, kernel: Kernel) -> bool:
        try:
            path = cache.directory() / self._entry(kernel).read_text(encoding="utf-8")
            program = self._programs.get(path)
            # A driver may crash on a damaged binary.
            if program is None and path == _path_of(binary := path.read_bytes()):
                program = self._load(binary)
        except (OSError, ValueError):  # never built, or damaged
            return False
        if program is not None:
            self._programs[path] = program
            self._kernels[kernel] = self._find(program, kernel.name)
        return program is not None

    @doing(Activity.COMPILING)
    def _build_together(self, library: str, kernels: Sequence[Kernel]) -> None:
        source = library + "".join(kernel.text for kernel in kernels)
        try:
            program, binary = self._compile(self._prelude + source)
        except BuildError as error:
            kept = self._path(source, self._suffix)
            _keep(kept, (self._prelude + source).encode())
            raise DeviceError(
                f"{self._compiler} could not build {kept}; please report this, with that file"
                f"\n{error}"
            ) from None
        self._kernels |= {kernel: self._find(program, kernel.name) for kernel in kernels}
        if binary:  # a driver need not give one
            path = _path_of(binary)
            _keep(path, binary)
            self._programs[path] = program
            for kernel in kernels:
                _keep(self._entry(kernel), path.name.encode())


def _path_of(binary: bytes) -> Path:
    return cache.path_for(hashlib.sha256(binary).hexdigest(), suffix=".bin")


def _keep(path: Path, contents: bytes) -> None:
    cache.publish(path, lambda draft: draft.write_bytes(contents))
