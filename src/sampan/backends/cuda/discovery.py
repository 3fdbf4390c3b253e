"""Finds the CUDA devices of this machine."""

from __future__ import annotations

from typing import TYPE_CHECKING

from sampan.backends.gpu.backend import GpuBackend
from sampan.backends.interface import UnavailableError, UnusableError
from sampan.extras import install_advice

if TYPE_CHECKING:
    from sampan.backends.cuda.driver import CudaDriver

_OLDEST_DRIVER = 13000  # CUDA 13.0, which came with release 580


def find_drivers() -> list[CudaDriver]:
    """One for each device, in CUDA's own order, which `CUDA_VISIBLE_DEVICES` controls."""
    try:
        from cuda.bindings import driver as cu
    except ImportError as error:
        raise UnavailableError(_no_package(error)) from None
    from sampan.backends.cuda.bindings import CudaError, check

    try:
        version = check(cu.cuDriverGetVersion())
    except RuntimeError as error:
        raise UnavailableError(
            "NVIDIA's driver was not found; install release 580 or later"
        ) from error
    if version < _OLDEST_DRIVER:
        raise UnusableError(
            f"NVIDIA's driver is for CUDA {version // 1000}.{version % 1000 // 10}, and Sampan "
            "needs CUDA 13; install release 580 or later"
        )
    try:
        check(cu.cuInit(0))
        count = check(cu.cuDeviceGetCount())
    except CudaError as error:
        raise UnavailableError(
            f"NVIDIA's driver offers no GPU ({error}); see nvidia-smi and CUDA_VISIBLE_DEVICES"
        ) from None
    try:
        from sampan.backends.cuda.driver import CudaDriver, architecture_for, architectures

        architectures()  # which loads NVRTC
    except (ImportError, RuntimeError) as error:
        raise UnusableError(_no_package(error)) from None
    drivers = [CudaDriver(index) for index in range(count)]
    if drivers:  # "cuda" is the first, and an old card beside it is no matter
        architecture_for(drivers[0].capability)
    return drivers


def make_backend(name: str, driver: CudaDriver) -> GpuBackend:
    from sampan.backends.cuda.backend import CudaBackend

    return CudaBackend(name, driver)


def _no_package(error: Exception) -> str:
    cause = str(error).partition("\n")[0]
    return f"CUDA needs NVIDIA's packages ({cause}); {install_advice('cuda')}"
