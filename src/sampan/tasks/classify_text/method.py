"""What differs between families of classifiers: how text becomes numbers, and the network."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, NamedTuple, Self, TypeAlias

from sampan.data import Dataset, Lengths, Loader
from sampan.ir.node import Array
from sampan.nn import Module
from sampan.optim import Optimizer
from sampan.tasks.classify_text.labels import Labels
from sampan.tasks.classify_text.settings import Settings
from sampan.tasks.classify_text.tokens import split
from sampan.tasks.example import Form

Texts: TypeAlias = Sequence[str]  # one example's, one for each column


class Encoded(NamedTuple):
    arrays: Dataset
    inputs: Sequence[str | Lengths]  # the network's arguments, from the fields of `arrays`
    truncated: int  # how many examples lost their ends

    def batches(self, size: int, targets: Array | None = None, **options: Any) -> Loader:
        """Examples of similar length go together, so `Loader.order` says which answer is whose."""
        arrays, fields = self.arrays, list(self.inputs)
        if targets is not None:
            arrays, fields = arrays.with_fields(targets=targets), [*fields, "targets"]
        return Loader(arrays, fields, size, bucket_by=self.arrays.names[0], **options)


class Method(ABC):
    # Unless told how long to train: so many epochs, but within these numbers of steps
    epochs: ClassVar[int]
    step_limits: ClassVar[tuple[int, int]]
    max_grad_norm: ClassVar[float | None] = None

    network: Module
    summary: str  # what it has learnt to read, for the first line of a run

    @classmethod
    @abstractmethod
    def start(
        cls, settings: Settings, examples: Dataset, labels: Labels, earlier: Self | None
    ) -> Self:
        """Ready to train on `examples`. An earlier network's weights are copied in afterwards."""

    @classmethod
    @abstractmethod
    def rebuild(cls, settings: Settings, classes: int, metadata: Mapping[str, Any]) -> Self:
        """With an untrained network, from what `describe` gave."""

    @abstractmethod
    def describe(self) -> dict[str, Any]: ...

    @abstractmethod
    def encode(self, examples: Sequence[Texts], max_length: int) -> Encoded: ...

    @abstractmethod
    def input_forms(self, texts: int) -> dict[str, Form]:
        """The network's arguments, for examples of so many texts."""

    @abstractmethod
    def optimizer(self, settings: Settings) -> Optimizer: ...


def tokenised(texts: Texts, max_length: int) -> tuple[list[list[str]], bool]:
    """The first tokens of each text, and whether any had more."""
    tokens = list(map(split, texts))
    return [each[:max_length] for each in tokens], any(len(each) > max_length for each in tokens)
