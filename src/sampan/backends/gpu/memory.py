"""A device's memory. Blocks are kept for reuse, because drivers allocate slowly and may wait.

All work runs in order, so a block can be handed out again while its last reader is still queued.
"""

from __future__ import annotations

from collections import defaultdict

from sampan.backends.gpu.driver import Driver, Handle

_SMALLEST = 512  # bytes
_ALWAYS_KEPT = 32 << 20  # bytes; beyond these, no more is spare than was ever in use at once


class Block:
    """One allocation, which returns to its pool when the last array on it is gone."""

    __slots__ = ("_spare", "handle", "size")

    def __init__(self, handle: Handle, size: int, spare: list[Handle]) -> None:
        self.handle = handle
        self.size = size
        self._spare = spare

    def __del__(self) -> None:
        self._spare.append(self.handle)

    def overlaps(self, other: Block) -> bool:
        return other is self


class BorrowedBlock(Block):
    """Memory at an address, which stays its `owner`'s. A weak reference tells when it is back."""

    __slots__ = ("__weakref__", "_owner")

    def __init__(self, address: int, size: int, owner: object) -> None:
        self.handle = address
        self.size = size
        self._owner = owner

    def __del__(self) -> None:
        """The pool has no part in it."""

    def overlaps(self, other: Block) -> bool:
        return bool(-other.size < other.handle - self.handle < self.size)


class Pool:
    def __init__(self, driver: Driver, name: str) -> None:
        self.held = 0  # bytes, in use or spare
        self.peak = 0
        self._driver = driver
        self._name = name
        self._spare: dict[int, list[Handle]] = defaultdict(list)  # by size
        self._scratch: dict[object, Block] = {}
        self._in_this_run: set[object] = set()  # the purposes of the scratch memory
        self._most_used = 0

    def take(self, size: int) -> Block:
        limit = self._driver.allocation_bytes
        if size > limit:
            raise MemoryError(
                f"{self._name}: {_amount(size)} are needed in one piece, and the device allows "
                f"{_amount(limit)}; use a smaller batch or smaller tensors"
            )
        size = min(_size_class(size), limit)
        spare = self._spare[size]
        return Block(spare.pop() if spare else self._allocate(size), size, spare)

    def scratch(self, purpose: object, size: int) -> Block:
        """Memory that lasts for one run. All programs share it, because they run in turn."""
        self._in_this_run.add(purpose)
        if purpose not in self._scratch or self._scratch[purpose].size < size:
            if self._scratch.pop(purpose, None):
                self.release_spare()
            self._scratch[purpose] = self.take(size)
        return self._scratch[purpose]

    def end_run(self) -> None:
        """From now on, the run's scratch memory may be given up if there is no other."""
        self._in_this_run.clear()

    def is_scratch(self, block: Block) -> bool:
        return block in self._scratch.values()

    def release_spare(self) -> None:
        for size, spare in list(self._spare.items()):
            while spare:
                self._driver.free(spare.pop())
                self.held -= size

    def _allocate(self, size: int) -> Handle:
        spare = sum(each * len(handles) for each, handles in self._spare.items())
        self._most_used = max(self._most_used, self.held - spare + size)
        if spare > self._most_used + _ALWAYS_KEPT:
            self.release_spare()
        handle = self._try(size)
        if handle is None:
            self._scratch = {x: self._scratch[x] for x in self._in_this_run & self._scratch.keys()}
            self.release_spare()
            handle = self._try(size)
        if handle is None:
            raise MemoryError(
                f"{self._name} is out of memory: {_amount(size)} more are needed, beside the "
                f"{_amount(self.held)} in use of {_amount(self._driver.memory_bytes)}; "
                "use a smaller batch or model"
            )
        self.held += size
        self.peak = max(self.peak, self.held)
        return handle

    def _try(self, size: int) -> Handle | None:
        if self.held + size > self._driver.memory_bytes:  # a driver might swap rather than refuse
            return None
        try:
            with self._driver.active():
                return self._driver.allocate(size)
        except MemoryError:
            return None


def _size_class(size: int) -> int:
    """Eight to each doubling, so that arrays of similar sizes take each other's blocks."""
    step = max(1 << max(size.bit_length() - 4, 0), _SMALLEST)
    return max(-(-size // step), 1) * step


def _amount(size: int) -> str:
    return f"{size / 2**20:,.1f} MiB"
