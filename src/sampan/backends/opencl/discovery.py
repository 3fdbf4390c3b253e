"""Finds the OpenCL devices of this machine."""

from __future__ import annotations

from sampan.backends.gpu.driver import Driver
from sampan.backends.interface import UnavailableError

_NO_PACKAGE = "OpenCL needs PyOpenCL; run: pip install '.[opencl]'"
_NO_PLATFORM = (
    "no OpenCL platform with a device was found; install your GPU's OpenCL driver, "
    "or PoCL to run on the CPU"
)


def find_drivers() -> list[Driver]:
    """One for each device of each platform, GPUs first."""
    try:
        import pyopencl as cl
    except ImportError as error:  # it is absent, or the library that it links to is
        raise UnavailableError(f"{_NO_PACKAGE} ({error})") from None

    from sampan.backends.opencl.driver import OpenClDriver

    try:
        devices = [device for platform in cl.get_platforms() for device in platform.get_devices()]
    except cl.Error as error:
        raise UnavailableError(f"{_NO_PLATFORM} ({error})") from None
    usable = [device for device in devices if device.available and device.compiler_available]
    if not usable:
        raise UnavailableError(_NO_PLATFORM)
    usable.sort(key=lambda device: not device.type & cl.device_type.GPU)
    return [OpenClDriver(device) for device in usable]
