"""An accelerator that can be watched and made weaker, and a small step to run on it."""

import importlib

import pytest

import sampan as sp
from sampan import nn, optim
from sampan.backends.gpu.backend import GpuBackend
from sampan.core import device as registry
from sampan.nn import functional as F


class Simulated:
    """One more device, on the hardware of `accelerator`, with a driver and memory of its own.

    Keywords replace the driver's attributes, or the fields of its `hardware`.
    """

    def __init__(self, monkeypatch, accelerator, **changes):
        kind = accelerator.type
        if kind == "cuda" and "has_float64" in changes:
            pytest.skip("every CUDA device has float64")
        discovery = importlib.import_module(f"sampan.backends.{kind}.discovery")
        self.driver = driver = discovery.find_drivers()[accelerator.index]
        for name, value in changes.items():
            if name in driver.hardware._fields:
                driver.hardware = driver.hardware._replace(**{name: value})
            else:
                monkeypatch.setattr(driver, name, value)

        self.calls = []  # those that allocate, copy or wait, with their sizes in bytes
        self.kernels = set()  # all that were asked for
        self._watch("allocate", lambda size: self.calls.append(("allocate", size)))
        self._watch("upload", lambda _, array, *at: self.calls.append(("upload", array.nbytes)))
        self._watch("download", lambda array, *_: self.calls.append(("download", array.nbytes)))
        self._watch("synchronize", lambda: self.calls.append(("synchronize", 0)))
        self._watch("build", self.kernels.update)

        known = registry._accelerators
        make = getattr(discovery, "make_backend", GpuBackend)
        self.backend = make(f"{kind}:{len(known(kind))}", driver)
        extended = [*known(kind), self.backend]
        monkeypatch.setattr(
            registry, "_accelerators", lambda x: extended if x == kind else known(x)
        )
        self.device = sp.Device(str(self.backend))

    def _watch(self, name, record):
        method = getattr(self.driver, name)

        def watched(*arguments):
            record(*arguments)
            return method(*arguments)

        setattr(self.driver, name, watched)


def learner(device, mode=sp.compile):
    """A small model, its optimizer and its step, the same each time."""
    sp.manual_seed(1)
    model = nn.Sequential(nn.Embedding(10, 5), nn.Dropout(0.3), nn.Linear(5, 3)).to(device)
    optimizer = optim.Adam(model.parameters(), lr=0.05)

    @mode
    def step(tokens, labels):
        optimizer.zero_grad()
        loss = F.cross_entropy(model(tokens), labels)
        loss.backward()
        optimizer.step()
        return loss

    return model, optimizer, step


def batch():
    return sp.tensor([1, 4, 4, 9]), sp.tensor([0, 2, 1, 2])
