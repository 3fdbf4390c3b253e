"""`sampan serve` with one client, and then with many, whose answers must be the same bytes.

    python -m benchmarks.serving runs/reviews reviews.txt
    python -m benchmarks.serving runs/cifar images/

The inputs are the lines of a file, or the images in a folder. Nine requests in ten have one input,
and the rest two to eight. Each client sends its next request as soon as it has an answer. The
status is 1 if any answer was an error or differed, or if the server's memory grew.
"""

from __future__ import annotations

import argparse
import asyncio
import base64
import json
import random
import re
import statistics
import subprocess
import sys
import threading
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager
from pathlib import Path

from sampan import tasks
from sampan.data.images.decoding import EXTENSIONS
from sampan.serving.service import Service

MOST_INPUTS = 2000
MOST_GROWTH = 1.02  # of resident memory, over the second half of the run
COST_INPUTS = 30

Ask = Callable[[bytes], Awaitable[tuple[int, bytes]]]


def read_inputs(path: Path) -> list[str]:
    if not path.is_dir():
        return path.read_text(encoding="utf-8").splitlines()[:MOST_INPUTS]
    files = sorted(x for x in path.rglob("*") if x.suffix.lower() in EXTENSIONS)
    chosen = files[:: len(files) // MOST_INPUTS + 1]
    return [base64.b64encode(x.read_bytes()).decode() for x in chosen]


def draw_bodies(inputs: list[str], count: int) -> list[bytes]:
    rng = random.Random(0)
    sizes = [1 if n % 10 else rng.randint(2, 8) for n in range(count)]
    return [json.dumps({"inputs": rng.choices(inputs, k=size)}).encode() for size in sizes]


@contextmanager
def server(model: str) -> Iterator[tuple[int, int]]:
    """Its process id and port."""
    command = [sys.executable, "-m", "sampan", "serve", model, "--port", "0", "--device", "cpu"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        assert process.stderr
        try:
            for line in process.stderr:
                if line.startswith("serving"):
                    threading.Thread(target=sys.stderr.writelines, args=[process.stderr]).start()
                    yield process.pid, int(line.rpartition(":")[2])
                    return
                sys.stderr.write(line)
            sys.exit("the server did not start")
        finally:
            process.terminate()
            process.wait()


@asynccontextmanager
async def connection(port: int) -> AsyncIterator[Ask]:
    """A full HTTP client would take more of the processor than the server does."""
    reader, writer = await asyncio.open_connection("127.0.0.1", port)

    async def ask(body: bytes) -> tuple[int, bytes]:
        head = b"POST /predict HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n"
        writer.write(head % len(body) + body)
        reply = await reader.readuntil(b"\r\n\r\n")
        (length,) = re.findall(rb"content-length: (\d+)", reply)
        return int(reply.split()[1]), await reader.readexactly(int(length))

    try:
        yield ask
    finally:
        writer.close()


def resident_mib(pid: int) -> float:
    (kib,) = re.findall(r"VmRSS:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())
    return int(kib) / 1024


def report(clients: int, latencies: list[float], seconds: float) -> None:
    cuts = statistics.quantiles(latencies, n=100, method="inclusive")
    print(
        f"{clients} at once: {len(latencies):,} requests, {len(latencies) / seconds:,.0f} a second;"
        f" median {1000 * cuts[49]:.1f} ms, 99th percentile {1000 * cuts[98]:.1f} ms"
    )


async def alone(port: int, bodies: list[bytes]) -> dict[bytes, bytes]:
    answers, latencies = {}, []
    async with connection(port) as ask:
        for body in bodies:
            start = time.perf_counter()
            status, answers[body] = await ask(body)
            latencies.append(time.perf_counter() - start)
            if status != 200:
                sys.exit(f"{status}: {answers[body].decode()}")
    report(1, latencies, sum(latencies))
    return answers


async def together(
    pid: int, port: int, solo: dict[bytes, bytes], clients: int, seconds: float
) -> bool:
    bodies, start = list(solo), time.perf_counter()
    latencies, errors, differences, memory = [], 0, 0, [resident_mib(pid)]

    async def client(rng: random.Random) -> None:
        nonlocal errors, differences
        async with connection(port) as ask:
            while (sent := time.perf_counter()) < start + seconds:
                status, answer = await ask(body := rng.choice(bodies))
                latencies.append(time.perf_counter() - sent)
                errors += status != 200
                differences += status == 200 and answer != solo[body]

    async def watch() -> None:
        for _ in range(4):
            await asyncio.sleep(seconds / 4)
            memory.append(resident_mib(pid))

    await asyncio.gather(watch(), *(client(random.Random(n)) for n in range(clients)))
    report(clients, latencies, time.perf_counter() - start)
    print(f"{errors} errors; {differences} answers differed from their solo answers")
    print("MiB at the start and after each quarter:", *(f"{x:.1f}" for x in memory))
    return not errors and not differences and memory[4] <= MOST_GROWTH * memory[2]


def report_cost(model: str, inputs: list[str]) -> None:
    """Of `batch_invariant` for one input, without HTTP. Each is timed by the best of three."""
    loaded = tasks.load(model, "cpu")
    service = Service(loaded)
    predict = service.interface.predict or loaded.predict
    times: dict[Callable[..., object], list[float]] = {predict: [], service.run: []}
    for given in inputs[:COST_INPUTS]:
        options = dict(service.request.model_validate({"inputs": [given]}))
        checked = service.check(options.pop("inputs"), **options)
        for function, found in times.items():
            tries = []
            for _ in range(3):
                start = time.perf_counter()
                function(checked, **options)
                tries.append(time.perf_counter() - start)
            found.append(1000 * min(tries))
    usual, invariant = map(statistics.median, times.values())
    print(f"one input, median: {usual:.2f} ms, and {invariant:.2f} ms with batch_invariant")


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model")
    parser.add_argument("inputs", type=Path)
    parser.add_argument("--clients", type=int, default=64)
    parser.add_argument("--seconds", type=float, default=60)
    parser.add_argument("--requests", type=int, default=1000, help="how many distinct ones")
    parser.add_argument("--cost", action="store_true", help="time only batch_invariant")
    given = parser.parse_args()
    inputs = read_inputs(given.inputs)
    if given.cost:
        report_cost(given.model, inputs)
        return 0
    with server(given.model) as (pid, port):
        solo = asyncio.run(alone(port, draw_bodies(inputs, given.requests)))
        return 0 if asyncio.run(together(pid, port, solo, given.clients, given.seconds)) else 1


if __name__ == "__main__":
    sys.exit(main())
