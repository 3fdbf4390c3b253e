"""Two single-thread workers on char-lstm, against two independent processes and PyTorch's DDP.

    python -m benchmarks.distributed

Every process has 32 rows a step, and Sampan's go through `Trainer.fit`. DDP runs on Gloo over
loopback, from the same weights and on the same batches as the workers. Each round starts all three
afresh, in alternating order, and times them after some steps of warm-up.
"""

from __future__ import annotations

import argparse
import json
import math
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks import machine, workloads
from benchmarks.results import Ratio, in_turn

PROCESSES = 2
WARM_UP = 10  # steps
WORKLOAD: Any = workloads.STANDARD["char-lstm"]


class Timing(NamedTuple):
    seconds: float
    loss: float  # of the last step, over all the rows that its update followed


def batches(steps: int) -> list[workloads.Batch]:
    """Of all processes' rows: tokens and targets, both (time, rows)."""
    drawn = workloads.batches(replace(WORKLOAD, batch=PROCESSES * WORKLOAD.batch))
    shaped = [(tokens, targets.reshape(tokens.shape)) for tokens, targets in drawn]
    return [shaped[step % len(shaped)] for step in range(WARM_UP + steps)]


def own_rows(batch: workloads.Batch, rank: int) -> workloads.Batch:
    return tuple(x[:, rank * WORKLOAD.batch : (rank + 1) * WORKLOAD.batch].copy() for x in batch)


def with_sampan(steps: int, together: bool) -> tuple[int, Timing]:
    import sampan as sp
    from benchmarks.contenders.sampan import LanguageModel
    from sampan.distributed import world
    from sampan.training import Callback, Run

    class Clock(Callback):
        def on_step(self, run: Run, loss: float) -> None:
            if run.step == WARM_UP:
                world().barrier()  # independent processes must compete for the machine too
                self.started = time.perf_counter()
            elif run.step == WARM_UP + steps:
                self.timing = Timing(time.perf_counter() - self.started, loss)

    rank, model, clock = world().rank, LanguageModel(WORKLOAD), Clock()
    model.load_state_dict({k: sp.tensor(x) for k, x in workloads.initial_weights(WORKLOAD).items()})
    trainer = sp.Trainer(
        model,
        sp.optim.Adam(model.parameters(), workloads.LEARNING_RATE),
        lambda logits, targets: sp.nn.functional.cross_entropy(logits, targets.flatten()),
        callbacks=[clock],
        progress=False,
        strategy="allreduce" if together else "single",
        batch_dim=1,
    )
    trainer.fit([batch if together else own_rows(batch, rank) for batch in batches(steps)])
    return rank, clock.timing


def with_ddp(steps: int, rank: int, folder: Path) -> Timing:
    import torch
    from torch import distributed

    from benchmarks.contenders.torch import LanguageModel

    torch.set_flush_denormal(True)
    meeting = (folder / "store").as_uri()
    distributed.init_process_group("gloo", meeting, rank=rank, world_size=PROCESSES)
    model = LanguageModel(WORKLOAD)
    weights = workloads.initial_weights(WORKLOAD)
    model.load_state_dict({name: torch.from_numpy(x) for name, x in weights.items()})
    replica = torch.nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
    optimizer = torch.optim.Adam(model.parameters(), workloads.LEARNING_RATE, fused=True)
    own = [tuple(map(torch.from_numpy, own_rows(batch, rank))) for batch in batches(steps)]
    for step, (tokens, targets) in enumerate(own):
        if step == WARM_UP:
            distributed.barrier()
            started = time.perf_counter()
        optimizer.zero_grad()
        loss = torch.nn.functional.cross_entropy(replica(tokens), targets.flatten())
        loss.backward()
        optimizer.step()
    seconds, total = time.perf_counter() - started, loss.detach()
    distributed.all_reduce(total)
    distributed.destroy_process_group()
    return Timing(seconds, total.item() / PROCESSES)


def run_process(entrant: str, steps: int, rank: int, folder: Path) -> None:
    machine.keep_freed_memory()
    if entrant == "ddp":
        timing = with_ddp(steps, rank, folder)
    else:
        rank, timing = with_sampan(steps, together=entrant == "workers")
    (folder / f"{rank}.json").write_text(json.dumps(timing))


def run_entrant(entrant: str, steps: int) -> list[Timing]:
    """Each process's timing."""
    from sampan.distributed.launch import _ON_THIS_MACHINE, mpiexec_path

    loopback = "lo0" if sys.platform == "darwin" else "lo"
    environment = machine.environment(threads=1) | {"GLOO_SOCKET_IFNAME": loopback}
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", __spec__.name, "--steps", str(steps)]
        command += ["--only", entrant, "--folder", folder]
        commands = [[*command, "--rank", str(rank)] for rank in range(PROCESSES)]
        if entrant != "ddp":
            commands = [[mpiexec_path(), *_ON_THIS_MACHINE, "-n", str(PROCESSES), *command]]
        running = [subprocess.Popen(x, env=environment, stdin=subprocess.DEVNULL) for x in commands]
        try:
            if any(process.wait() for process in running):
                raise SystemExit(f"{entrant} failed")
        finally:
            for process in running:
                process.terminate()
        texts = [Path(folder, f"{rank}.json").read_text() for rank in range(PROCESSES)]
    return [Timing(*json.loads(text)) for text in texts]


def main() -> None:
    entrants = ["independent", "workers", "ddp"]
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--steps", type=int, default=100, help="timed in each round")
    parser.add_argument("--only", choices=entrants, help=argparse.SUPPRESS)
    parser.add_argument("--rank", type=int, default=0, help=argparse.SUPPRESS)
    parser.add_argument("--folder", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if min(options.rounds, options.steps) < 1:
        parser.error("--rounds and --steps must be at least 1")
    if options.only:
        run_process(options.only, options.steps, options.rank, options.folder)
        return

    rates: dict[str, list[float]] = {name: [] for name in entrants}  # tokens a second
    tokens, losses = options.steps * WORKLOAD.batch * WORKLOAD.steps, {}
    for number in range(options.rounds):
        for name in in_turn(entrants, number):
            timings = run_entrant(name, options.steps)
            rates[name].append(sum(tokens / timing.seconds for timing in timings))
            losses[name] = timings[0].loss
            print(
                f"{name}: {rates[name][-1]:,.0f} tokens/s, loss {losses[name]:.4f}", file=sys.stderr
            )
    for name in entrants:
        print(f"{name}: {statistics.median(rates[name]):,.0f} tokens/s")
    for name in ("independent", "ddp"):
        print(f"workers over {name}: {Ratio.of(rates['workers'], rates[name])}")
    if not math.isclose(losses["workers"], losses["ddp"], rel_tol=0.01):
        raise SystemExit(f"the workers and DDP did not learn alike: their losses are {losses}")


if __name__ == "__main__":
    main()
