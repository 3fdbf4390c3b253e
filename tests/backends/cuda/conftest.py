import sys

import pytest

import sampan as sp


@pytest.fixture
def cuda():
    """A CUDA device, real or simulated."""
    if not any(device.type == "cuda" for device in sp.devices()):
        pytest.skip("there is no CUDA device; test_simulation.py runs this on a simulated one")
    yield sp.Device("cuda")
    sp.set_float32_matmul_precision("highest")


@pytest.fixture
def gpu(cuda):
    if "cuda_simulator" in sys.modules:
        pytest.skip("this needs a real GPU")
    return cuda


@pytest.fixture
def simulator(cuda):
    """The simulated libcuda."""
    if "cuda_simulator" not in sys.modules:
        pytest.skip("this watches the simulated driver")
    return sys.modules["cuda_simulator"].driver
