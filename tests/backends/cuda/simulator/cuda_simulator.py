"""Importing this gives a process one simulated CUDA device, beneath NVIDIA's own bindings.

`SIMULATOR` names the folder of its libraries, and each source that is built is left there too. Any
test can have the device: put this folder on `PYTHONPATH`, and run `pytest -p cuda_simulator`.
"""

import ctypes
import hashlib
import os
import re
import subprocess
from pathlib import Path

HERE = Path(__file__).parent
FOLDER = Path(os.environ["SIMULATOR"])
DRIVER, CUBLAS = FOLDER / "libcuda.so.1", FOLDER / "libcublas.so.13"


def build_library(path, *arguments):
    command = ["g++", "-std=c++20", "-shared", "-fPIC", "-w", "-o", path, *arguments]
    subprocess.run(command, check=True)


def build_libraries():
    from cuda.pathfinder import find_nvidia_header_directory

    flags = [f"-I{find_nvidia_header_directory(name)}" for name in ("cudart", "cublas")]
    sources = HERE / "driver.cpp", HERE / "threads.cpp"
    build_library(DRIVER, *flags, *sources, f"-Wl,-soname,{DRIVER.name}")
    build_library(CUBLAS, *flags, "-O1", HERE / "cublas.cpp", DRIVER, f"-Wl,-soname,{CUBLAS.name}")


def compile_for_host(source, architecture):
    path = FOLDER / f"{hashlib.sha256(source.encode()).hexdigest()[:16]}.cu"
    path.write_text(source)
    names = re.findall(r"^KERNEL\(.*?\) (\w+)", source, re.MULTILINE)
    entries = "".join(f"ENTRY({name})\n" for name in names)
    whole, library = path.with_suffix(".cpp"), path.with_suffix(".so")
    whole.write_text(f'#include "{HERE}/kernels.h"\n#include "{path}"\n{entries}')
    build_library(library, whole, DRIVER, "-ffp-contract=off", "-nostdlib", "-Wl,-Bsymbolic")
    return bytes(library) + b"\0", ""


def install():
    import simulated_cudnn

    from sampan.backends.cuda import driver as cuda_driver

    cuda_driver.compile_cubin = compile_for_host
    cuda_driver.compiler_name = lambda: "g++"  # which keeps these apart in a kernel cache
    simulated_cudnn.install(driver)


if not CUBLAS.exists():
    build_libraries()
# The bindings take a library that is already loaded.
driver, _ = ctypes.CDLL(DRIVER), ctypes.CDLL(CUBLAS)
driver.counted.restype = ctypes.c_long
driver.pending.argtypes = [ctypes.c_void_p]
install()
