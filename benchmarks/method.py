"""How a workload is measured.

1. Each contender takes its first step in a fresh process with an empty cache of compiled code, and
   again in a second process with the cache that the first left. The second process stays, and so
   does the cache, with which a later run may skip the first process.
2. From equal weights, its first losses or logits must match PyTorch's, or it is not timed. Dropout
   is off for these steps, and on for the timed ones. Where PyTorch is not timed on the same work
   and device, it gives its outputs on the CPU and takes no further part.
3. It warms up for some seconds, in which plain Sampan code goes from NumPy to compiled programs.
   Its peak memory is read after that, and only then is its allocator tuned for speed at the cost of
   memory, so that it is at its best in both figures.
4. The contenders take turns, round after round; on the CPU, its peak is measured in each round.
   A shared machine can drift by a factor of two, so only times from one round are compared.

The variants of `entrants` go through the same, except that their first steps are not timed.
"""

from __future__ import annotations

import contextlib
import shutil
import sys
import tempfile
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path

from benchmarks import machine
from benchmarks.contenders import PEERS, REFERENCE, decorated
from benchmarks.contenders.runner import Output
from benchmarks.entrants import Entrant, Variant, line_up
from benchmarks.peak import Peak
from benchmarks.results import Entry, Result, in_turn
from benchmarks.target import CPU, Target
from benchmarks.worker import Worker, WorkerError
from benchmarks.workloads import BATCHES, ResNet, Workload

CHECKED_STEPS = BATCHES + 1  # a batch's second loss shows most plainly what was learnt from it
TOLERANCES = (1e-4,) * CHECKED_STEPS
# Adam's first updates follow the sign of each gradient, however small, and a ResNet magnifies the
# differences. With only its memory layout changed, PyTorch differs from itself on resnet18 by
# 2e-7, 9e-4, 7e-3, 5e-2 and 2e-2 in these steps, while the loss falls by 1.
RESNET_TOLERANCES = (1e-4, 5e-3, 3e-2, 0.2, 0.2)
# On CUDA everyone multiplies in TF32. With operands rounded to its 10 bits on a CPU, PyTorch's
# losses moved by up to 7e-4 on mlp and 1e-3 on resnet20.
TF32_TOLERANCE = 3e-3
BF16_TOLERANCE = 8 * TF32_TOLERANCE  # it has 7 bits
PROFILED_STEPS = 21


@dataclass(frozen=True)
class Settings:
    contenders: list[str]
    rounds: int
    turn_seconds: float  # how long a contender is timed in each round
    limit_seconds: float  # for any one request, of which the first step is the slowest
    cache: Path  # of compiled code for this workload, with a folder for each contender
    cold: Collection[str] = ()  # those whose folders are emptied, and whose first steps are timed
    variants: Collection[Variant] = ()
    target: Target = CPU
    warm_up_seconds: float = 0  # the least, for each entrant


def measure(workload: Workload, settings: Settings) -> Result:
    entrants = line_up(workload, settings.target, settings.contenders, settings.variants)
    result = Result(workload.flops, {each.name: Entry(each.variant) for each in entrants})
    with contextlib.ExitStack() as stack:
        workers: dict[str, Worker] = {}
        for entrant in entrants:
            with _noting_failure(entrant.name, entry := result.entries[entrant.name]):
                is_cold = entrant.name in settings.cold
                if is_cold:
                    entry.cold_seconds = _start_cold(entrant, settings)
                worker = workers[entrant.name] = stack.enter_context(_worker(entrant, settings))
                seconds, output = _start(worker, entrant, entrant.name)
                entry.warm_seconds = seconds if is_cold else None
                entry.outputs = [output, *worker.ask("outputs", CHECKED_STEPS - 1)]
        _check(result, entrants, settings)
        _warm_up(result, workers, settings)
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        _run_rounds(result, workers, Peak(scratch) if settings.target == CPU else None, settings)
    return result


def profile(workload: Workload, settings: Settings) -> str:
    """The time of each of Sampan's kernels in a typical warm step, under each variant."""
    profiles = []
    for entrant in line_up(workload, settings.target, [decorated(workload)], settings.variants):
        with _worker(entrant, settings) as worker:
            _start(worker, entrant, entrant.name)
            profiles.append(f"{entrant.name}\n{worker.ask('profile', PROFILED_STEPS)}")
    return "\n\n".join(profiles)


def progress(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def _worker(entrant: Entrant, settings: Settings) -> Worker:
    cache = settings.cache / entrant.contender
    return Worker(entrant.contender, cache, settings.limit_seconds, entrant.threads)


def _start(worker: Worker, entrant: Entrant, label: str) -> tuple[float, Output]:
    worker.ask("build", entrant.workload, entrant.target)
    seconds, output = worker.ask("first_step")
    progress(f"  {label}: first step in {seconds:.2f} s")
    return seconds, output


def _start_cold(entrant: Entrant, settings: Settings) -> float:
    with contextlib.suppress(FileNotFoundError):
        shutil.rmtree(settings.cache / entrant.contender)
    with _worker(entrant, settings) as worker:
        return _start(worker, entrant, f"{entrant.name}, cold")[0]


def _check(result: Result, entrants: list[Entrant], settings: Settings) -> None:
    is_left_out = REFERENCE in PEERS[settings.target.type] and REFERENCE not in settings.contenders
    expected: dict[Workload, list[Output]] = {}
    for entrant in entrants:  # the first of each workload says which variant that workload is
        if entrant.workload not in expected and not is_left_out:
            reference = Entrant(REFERENCE, entrant.workload, CPU, entrant.variant)
            if not (entry := result.entries.get(reference.name)):
                entry = result.oracles[reference.name] = _consult(reference, settings)
            entry.check([], [])
            expected[entrant.workload] = entry.outputs
        outputs = [] if entrant.name == REFERENCE else expected.get(entrant.workload, [])
        result.entries[entrant.name].check(outputs, _tolerances(entrant))


def _consult(reference: Entrant, settings: Settings) -> Entry:
    entry = Entry(reference.variant)
    with _noting_failure(reference.name, entry), _worker(reference, settings) as worker:
        worker.ask("build", reference.workload, reference.target)
        entry.outputs = worker.ask("outputs", CHECKED_STEPS)
    return entry


def _tolerances(entrant: Entrant) -> list[float]:
    network = getattr(entrant.workload, "network", entrant.workload)
    limits = RESNET_TOLERANCES if isinstance(network, ResNet) else TOLERANCES
    least = TF32_TOLERANCE if entrant.target.type == "cuda" else 0
    if entrant.target.precision == "bf16":
        least = BF16_TOLERANCE
    return [max(limit, least) for limit in limits]


def _warm_up(result: Result, workers: dict[str, Worker], settings: Settings) -> None:
    for name, entry in _competing(result):
        with _noting_failure(name, entry):
            workers[name].ask("warm_up", settings.warm_up_seconds, settings.turn_seconds)
            memory = workers[name].ask("memory")
            entry.peak_bytes, entry.bytes_above_import, entry.device_bytes = memory
            workers[name].ask("tune_allocator")


def _run_rounds(
    result: Result, workers: dict[str, Worker], peak: Peak | None, settings: Settings
) -> None:
    for number in range(1, settings.rounds + 1):
        if peak:
            result.peak_rates.append(peak.measure(settings.turn_seconds / 2, machine.cores()))
            if Variant.ONE_THREAD in settings.variants:
                result.one_thread_peak_rates.append(peak.measure(settings.turn_seconds / 2, 1))
        for name, entry in in_turn(_competing(result), number - 1):
            with _noting_failure(name, entry):
                entry.step_seconds.append(workers[name].ask("take_turn"))
        times = [f"{name} {e.step_seconds[-1] * 1e3:.3f} ms" for name, e in _competing(result)]
        rates = [f"peak {rate / 1e9:.0f} GFLOP/s" for rate in result.peak_rates[-1:]]
        progress(f"  round {number} of {settings.rounds}: {', '.join(times + rates)}")


def _competing(result: Result) -> list[tuple[str, Entry]]:
    return [(name, entry) for name, entry in result.entries.items() if not entry.problem]


@contextlib.contextmanager
def _noting_failure(name: str, entry: Entry) -> Iterator[None]:
    """One contender's failure goes in the report, and the others carry on."""
    try:
        yield
    except WorkerError as error:
        entry.problem = str(error)
        progress(f"  {name}: {error}")
