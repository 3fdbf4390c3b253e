"""What an epoch with augmentation costs, over the bare steps in it.

    python -m benchmarks.augmentation cifar-10-batches-bin

The epoch is the `Trainer` on images that are shuffled, shifted and mirrored as it goes. The bare
steps are the same network and update, compiled by hand, on a few batches that lie ready. They take
turns in one process, after a first turn each that builds the kernels.
"""

from __future__ import annotations

import argparse
import itertools
import sys
import time
from collections.abc import Callable

import sampan as sp
from benchmarks.results import Ratio, in_turn
from benchmarks.workloads import BATCHES
from sampan import Tensor, nn
from sampan.data import ImageLoader, Images, ShiftCrop, read_images
from sampan.nn import functional as F
from sampan.zoo import image_network

SHIFT = 4  # pixels, as is usual on CIFAR


class Classifier(nn.Module):
    def __init__(self, network: str, images: Images) -> None:
        self.network = image_network(network, len(images.classes), images.channels, images.size)

    def forward(self, pixels: Tensor) -> Tensor:
        return self.network(pixels.float() / 127.5 - 1)


def epochs(network: str, images: Images, batch: int) -> dict[str, Callable[[], object]]:
    """The two ways to take as many steps as `images` has batches."""
    model = Classifier(network, images)
    optimizer = sp.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
    trainer = sp.Trainer(model, optimizer, progress=False)
    loader = ImageLoader(images, ShiftCrop(SHIFT, flip=True), batch, shuffle=True)
    ready = list(ImageLoader(images[: BATCHES * batch], None, batch))

    @sp.compile
    def step(pixels: Tensor, labels: Tensor) -> None:
        optimizer.zero_grad()
        F.cross_entropy(model(pixels), labels).backward()
        optimizer.step()

    def bare() -> None:
        for pixels, labels in itertools.islice(itertools.cycle(ready), len(loader)):
            step(pixels, labels)

    return {"epoch": lambda: trainer.fit(loader), "bare steps": bare}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("files", nargs="+", help="labelled images of one size, for `read_images`")
    parser.add_argument("--network", default="resnet20", help="from the zoo (default: resnet20)")
    parser.add_argument("--batch", type=int, default=128, help="default: 128")
    parser.add_argument("--steps", type=int, default=16, help="at most, in an epoch (default: 16)")
    parser.add_argument("--rounds", type=int, default=5, help="default: 5")
    options = parser.parse_args()
    if min(options.batch, options.steps, options.rounds) < 1:
        parser.error("--batch, --steps and --rounds must be positive")
    images = read_images(options.files, labelled=True, split="train")
    steps = min(options.steps, len(images) // options.batch)
    if not steps:
        parser.error(f"{len(images)} images do not fill a batch of {options.batch}")

    turns = epochs(options.network, images[: steps * options.batch], options.batch)
    seconds: dict[str, list[float]] = {name: [] for name in turns}
    for turn in turns.values():
        turn()
    for number in range(options.rounds):
        for name in in_turn(turns, number):
            start = time.perf_counter()
            turns[name]()
            seconds[name].append(time.perf_counter() - start)
            print(f"{name}: {seconds[name][-1]:.2f} s", file=sys.stderr)
    ratio = Ratio.of(seconds["epoch"], seconds["bare steps"])
    print(f"epoch over its {steps} bare steps: {ratio}")


if __name__ == "__main__":
    main()
