"""The arguments of `@provider` that say how its samples are read."""

from __future__ import annotations

import enum
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any


class CacheType(enum.IntEnum):
    """A provider's `cache`: whether the first pass's samples are kept for the others."""

    NO_CACHE = 0
    CACHE_PASS_IN_MEM = 1


@dataclass(frozen=True)
class Options:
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
