"""How one axis of a tensor is dealt out to the ranks of a group."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Self

from sampan.core.tensor import Tensor
from sampan.distributed.collectives import all_gather, own_part
from sampan.distributed.group import Group


@dataclass(frozen=True)
class Cut:
    group: Group
    axis: int
    sizes: tuple[int, ...]  # of each rank's part

    @classmethod
    def even(cls, group: Group, length: int, axis: int) -> Self:
        """The first ranks take one more each, if the length does not divide."""
        least, over = divmod(length, group.size)
        return cls(group, axis, tuple(least + (rank < over) for rank in range(group.size)))

    def stretched(self, length: int) -> Self:
        """The same cut, of an axis that is a whole number of times as long."""
        return replace(self, sizes=tuple(size * length // sum(self.sizes) for size in self.sizes))

    def part(self, whole: Tensor) -> Tensor:
        return own_part(whole, self.group, self.axis, self.sizes)

    def join(self, part: Tensor) -> Tensor:
        return all_gather(part, self.group, self.axis, self.sizes)
