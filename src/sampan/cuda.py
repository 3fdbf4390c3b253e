"""What PyTorch programs ask about CUDA before they choose a device."""

from __future__ import annotations

from sampan.core import random
from sampan.core.device import Device, count_of

__all__ = ["device_count", "is_available", "manual_seed", "manual_seed_all", "synchronize"]


def is_available() -> bool:
    """Whether there is a CUDA device that Sampan can run. It warns of one that it cannot."""
    return device_count() > 0


def device_count() -> int:
    """How many CUDA devices can be used."""
    return count_of("cuda")


def synchronize(device: str | Device = "cuda") -> None:
    """Wait for all work on a device."""
    Device(device).synchronize()


def manual_seed(seed: int) -> None:
    """`sampan.manual_seed`: all devices share one generator."""
    random.manual_seed(seed)


manual_seed_all = manual_seed
