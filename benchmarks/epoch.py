"""One real epoch of the `translate` task, against the same model in PyTorch.

    python -m benchmarks.epoch train.de train.en

Each run is a fresh process, timed from the first byte read to the last update, so tokenising,
batching, tracing and any kernel builds count, and imports do not. Both sides take the same batches
from Sampan's loader and start from the same weights.
"""

from __future__ import annotations

import argparse
import json
import sys
import time
from collections.abc import Callable
from typing import Any

import sampan as sp
from benchmarks import machine
from benchmarks.results import Ratio, in_turn
from sampan.tasks.task import Setup
from sampan.tasks.translate import Settings, Translator

RATE = 1e-3
BETAS = (0.9, 0.98)

Learn = Callable[[Translator, Any], float]  # trains on the batches, and returns the mean loss


def with_sampan() -> Learn:
    def learn(model: Translator, batches: Any) -> float:
        network, settings = model.network, model.settings
        optimizer = sp.optim.AdamW(
            network.parameters(), RATE, BETAS, weight_decay=settings.weight_decay
        )
        limit = settings.max_grad_norm
        trainer = sp.Trainer(network, optimizer, model._loss, max_grad_norm=limit, progress=False)
        return trainer.fit(batches)[-1]["loss"]

    return learn


def with_torch() -> Learn:
    import torch

    from benchmarks.contenders.torch_translator import TorchTranslator

    torch.set_flush_denormal(True)
    torch.optim.AdamW([torch.zeros(1)])  # the first optimizer imports much of PyTorch

    def learn(model: Translator, batches: Any) -> float:
        settings, total, count = model.settings, 0.0, 0
        network = TorchTranslator(model.network, settings.dropout)
        optimizer = torch.optim.AdamW(
            network.parameters(), RATE, BETAS, weight_decay=settings.weight_decay, fused=True
        )
        for batch in batches:
            *inputs, target = (torch.from_dlpack(x).long() for x in batch)
            loss = torch.nn.functional.cross_entropy(
                network(*inputs).flatten(0, 1),
                target.flatten(),
                label_smoothing=settings.label_smoothing,
            )
            optimizer.zero_grad()
            loss.backward()
            torch.nn.utils.clip_grad_norm_(network.parameters(), settings.max_grad_norm)
            optimizer.step()
            tokens = int((target >= 0).sum())
            total, count = total + loss.item() * tokens, count + tokens
        return total / count

    return learn


CONTENDERS = {"sampan": with_sampan, "torch": with_torch}


def run_epoch(contender: str, files: list[str]) -> dict[str, float]:
    learn, settings = CONTENDERS[contender](), Settings()
    machine.keep_freed_memory()
    start = time.perf_counter()
    data = Translator.read(files, settings, None, "train")
    sp.manual_seed(settings.seed)
    model = Translator.build(Setup(settings, data, data.examples, files))
    loss = learn(model, model.batches(data.examples, is_training=True))
    return {"seconds": time.perf_counter() - start, "loss": loss}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("files", nargs="+", help="as for `sampan train translate`")
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--only", choices=CONTENDERS, help="run it once, in this process")
    options = parser.parse_args()
    if options.rounds < 1:
        parser.error("--rounds must be at least 1")
    if options.only:
        print(json.dumps(run_epoch(options.only, options.files)))
        return

    seconds: dict[str, list[float]] = {name: [] for name in CONTENDERS}
    for number in range(options.rounds):
        for name in in_turn(CONTENDERS, number):
            result = json.loads(machine.run_cold(__spec__.name, *options.files, "--only", name))
            seconds[name].append(result["seconds"])
            print(f"{name}: {result['seconds']:.1f} s, loss {result['loss']:.3f}", file=sys.stderr)
    print(f"speed-up {Ratio.of(seconds['torch'], seconds['sampan'])}")


if __name__ == "__main__":
    main()
