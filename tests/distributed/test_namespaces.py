"""A job whose ranks have separate network stacks, joined by one cable, as two hosts would be."""

import contextlib
import json
import os
import shutil
import subprocess
import sys
import time

import numpy as np
import pytest
from helpers import assert_close

import sampan as sp
from sampan import nn, optim
from sampan.distributed import world

STEPS, WIDTH = 20, 256
GRADIENT_BYTES = STEPS * WIDTH * (WIDTH + 1) * 4
OVER_TCP = {"MPIR_CVAR_NOLOCAL": "1", "UCX_TLS": "tcp", "UCX_NET_DEVICES": "cable"}


def train():
    sp.manual_seed(0)
    rng, model = np.random.default_rng(0), nn.Linear(WIDTH, WIDTH)
    batches = [(rng.random((5, WIDTH), "float32"), rng.integers(0, WIDTH, 5)) for _ in range(STEPS)]
    optimizer = optim.SGD(model.parameters(), lr=0.1)
    sp.Trainer(model, optimizer, compile=False, progress=False).fit(batches)
    return model.state_dict()


def ip(words):
    return subprocess.run(["ip", *words.split()], check=True, capture_output=True).stdout


def is_running(host):
    return json.loads(ip(f"-n {host} -json link show cable"))[0]["operstate"] == "UP"


@pytest.fixture
def hosts():
    """Two namespaces that reach each other and nothing else."""
    if not shutil.which("ip"):
        pytest.skip("network namespaces need the ip command of iproute2")
    names = [f"sampan-{os.getpid()}-{n}" for n in range(2)]
    with contextlib.ExitStack() as stack:
        try:
            for name in names:
                ip(f"netns add {name}")
                stack.callback(ip, f"netns delete {name}")
            ip(f"link add cable netns {names[0]} type veth peer name cable netns {names[1]}")
        except subprocess.CalledProcessError as error:
            pytest.skip(f"network namespaces and veth need root: {error.stderr.decode().strip()}")
        for number, name in enumerate(names, start=1):
            ip(f"-n {name} address add 192.0.2.{number}/24 dev cable")
            ip(f"-n {name} link set cable up")
            ip(f"-n {name} link set lo up")
        while not all(map(is_running, names)):  # UCX would pass over the cable until then
            time.sleep(0.1)
        yield names


def test_gradients_cross_the_cable(mpiexec, hosts, tmp_path):
    first, second = (["-n", "1", "ip", "netns", "exec", x, sys.executable, __file__] for x in hosts)
    tests = os.path.dirname(os.path.dirname(__file__))
    path = os.pathsep.join([tests, *filter(None, [os.getenv("PYTHONPATH")])])
    variables = os.environ | OVER_TCP | {"PYTHONPATH": path, "MPIEXEC_TIMEOUT": "600"}
    subprocess.run([mpiexec, *first, ":", *second], cwd=tmp_path, env=variables, check=True)

    expected = train()
    for rank, host in enumerate(hosts):
        assert_close(sp.Snapshot.load(tmp_path / f"{rank}.safetensors").tensors, expected)
        (link,) = json.loads(ip(f"-n {host} -json -statistics link show cable"))
        # Of two ranks, each must send as much as its whole gradient. The rest is headers, and rank
        # 0's weights at the start and the end.
        assert GRADIENT_BYTES <= link["stats64"]["tx"]["bytes"] < 1.25 * GRADIENT_BYTES


if __name__ == "__main__":
    assert (world().size, world().machine.size) == (2, 1)
    sp.Snapshot(train()).save(f"{world().rank}.safetensors")
