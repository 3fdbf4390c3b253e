"""The networks that are measured, with their weights and inputs, in no framework's terms.

A step is the forward pass, mean cross-entropy, the backward pass and a dense Adam update, all in
float32 and on random inputs. Weights have PyTorch's names, layout and initial distributions.

A new kind of network needs a class here and a model in each module of `contenders`.
"""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass, replace
from typing import Any, Literal, TypeAlias

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]
Weights: TypeAlias = dict[str, Array]
Batch: TypeAlias = tuple[Array, Array]  # inputs, and the class of each prediction

LEARNING_RATE = 1e-3
BATCHES = 4  # that the steps rotate through


@dataclass(frozen=True)
class Mlp:
    """Linear layers with ReLU between them."""

    widths: tuple[int, ...]
    batch: int

    @property
    def flops(self) -> int:
        """In a step's matrix products: three a layer, but the input needs no gradient."""
        sizes = [inputs * outputs for inputs, outputs in itertools.pairwise(self.widths)]
        return 2 * self.batch * (3 * sum(sizes) - sizes[0])

    def draw_weights(self, random: Generator) -> Weights:
        weights: Weights = {}
        for layer, (inputs, outputs) in enumerate(itertools.pairwise(self.widths)):
            weights |= _linear(random, f"layers.{layer}", inputs, outputs)
        return weights

    def draw_batch(self, random: Generator) -> Batch:
        features = random.standard_normal((self.batch, self.widths[0]), np.float32)
        return features, random.integers(self.widths[-1], size=self.batch)


@dataclass(frozen=True)
class LanguageModel:
    """An embedding, recurrent layers that start from zeros, and a linear layer at every step.

    The "custom" cell is one that no library has a kernel for: an LSTM with LayerNorm on the summed
    gates and on the cell state as it enters the output.
    """

    cell: Literal["lstm", "gru", "custom"]
    vocabulary: int
    embedding: int
    width: int
    layers: int
    batch: int
    steps: int

    @property
    def gates(self) -> int:
        """The size of all of a cell's gates together."""
        return self.width * (3 if self.cell == "gru" else 4)

    @property
    def layer_inputs(self) -> list[int]:
        return [self.embedding] + [self.width] * (self.layers - 1)

    @property
    def flops(self) -> int:
        """In a step's matrix products: one forward and two backward for each weight."""
        recurrent = sum(self.gates * (inputs + self.width) for inputs in self.layer_inputs)
        return 6 * self.batch * self.steps * (recurrent + self.width * self.vocabulary)

    def draw_weights(self, random: Generator) -> Weights:
        table = random.standard_normal((self.vocabulary, self.embedding), np.float32)
        weights = {"embedding.weight": table}
        draw_layer = self._custom_layer if self.cell == "custom" else self._standard_layer
        for layer, inputs in enumerate(self.layer_inputs):
            weights |= draw_layer(random, layer, inputs)
        return weights | _linear(random, "head", self.width, self.vocabulary)

    def draw_batch(self, random: Generator) -> Batch:
        tokens, targets = random.integers(self.vocabulary, size=(2, self.steps, self.batch))
        return tokens, targets.ravel()

    def _standard_layer(self, random: Generator, layer: int, inputs: int) -> Weights:
        shapes = {
            "weight_ih": (self.gates, inputs),
            "weight_hh": (self.gates, self.width),
            "bias_ih": (self.gates,),
            "bias_hh": (self.gates,),
        }
        return {
            f"recurrent.{kind}_l{layer}": _uniform(random, shape, self.width)
            for kind, shape in shapes.items()
        }

    def _custom_layer(self, random: Generator, layer: int, inputs: int) -> Weights:
        name = f"recurrent.{layer}"
        return {
            **_linear(random, f"{name}.from_input", inputs, self.gates),
            f"{name}.from_hidden.weight": _uniform(random, (self.gates, self.width), self.width),
            **_norm(f"{name}.gate_norm", self.gates),
            **_norm(f"{name}.memory_norm", self.width),
        }


Workload: TypeAlias = Mlp | LanguageModel

_CHAR = LanguageModel("lstm", vocabulary=65, embedding=128, width=256, layers=2, batch=32, steps=64)
_ODD_CHAR = replace(_CHAR, vocabulary=83, embedding=100, width=300, batch=17, steps=50)

STANDARD: dict[str, Workload] = {
    "mlp": Mlp((784, 512, 512, 10), batch=128),
    "char-lstm": _CHAR,
    "char-gru": replace(_CHAR, cell="gru"),
    "char-custom": replace(_CHAR, cell="custom", layers=1),
    "word-lstm": LanguageModel(
        "lstm", vocabulary=10_000, embedding=200, width=200, layers=2, batch=20, steps=20
    ),
}

# The same networks at sizes that suit no vector or tile, to show that speed is not tuned to a size.
AWKWARD: dict[str, Workload] = {
    "mlp-awkward": Mlp((777, 300, 300, 11), batch=17),
    "char-lstm-awkward": _ODD_CHAR,
    "char-gru-awkward": replace(_ODD_CHAR, cell="gru"),
    "char-custom-awkward": replace(_ODD_CHAR, cell="custom", layers=1),
    "word-lstm-awkward": LanguageModel(
        "lstm", vocabulary=9_973, embedding=150, width=300, layers=2, batch=17, steps=23
    ),
}

WORKLOADS = STANDARD | AWKWARD


def initial_weights(workload: Workload) -> Weights:
    """The same in every process."""
    return workload.draw_weights(np.random.default_rng(0))


def batches(workload: Workload) -> list[Batch]:
    """The same in every process."""
    random = np.random.default_rng(1)
    return [workload.draw_batch(random) for _ in range(BATCHES)]


def _linear(random: Generator, name: str, inputs: int, outputs: int) -> Weights:
    return {
        f"{name}.weight": _uniform(random, (outputs, inputs), inputs),
        f"{name}.bias": _uniform(random, (outputs,), inputs),
    }


def _norm(name: str, size: int) -> Weights:
    return {f"{name}.weight": np.ones(size, np.float32), f"{name}.bias": np.zeros(size, np.float32)}


def _uniform(random: Generator, shape: tuple[int, ...], fan_in: int) -> Array:
    values = random.random(shape, np.float32)
    values -= 0.5  # in place, because temporaries would count towards a contender's peak memory
    values *= 2 / math.sqrt(fan_in)
    return values
