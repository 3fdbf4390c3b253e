"""What a task is: a `TaskModel` that says how to read, build, batch, learn and score.

`run.train` calls those methods, and `sampan train`, `evaluate`, `predict`, `inspect`, `export` and
`serve` need nothing else.
"""

from __future__ import annotations

import json
import math
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence, Sized
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, Generic, Literal, NamedTuple, Self, TypeAlias, TypeVar

from sampan.core.autograd import no_grad
from sampan.core.device import Device
from sampan.core.jit.compile import repeatable
from sampan.core.tensor import Tensor
from sampan.core.tensor.creation import element_limit, zeros
from sampan.data.files import Files
from sampan.formats import Snapshot
from sampan.ir.dtypes import DType
from sampan.ir.node import Array
from sampan.metrics import Metric
from sampan.nn import Module
from sampan.nn.parameter import uninitialized
from sampan.optim import Optimizer
from sampan.optim.lr_scheduler import LRScheduler
from sampan.tasks import local_paths, stored, user_code
from sampan.tasks.holdout import Learnt, Splitter
from sampan.tasks.interface import Interface
from sampan.tasks.model_files import model_file
from sampan.tasks.predict import Predictions, to_json
from sampan.tasks.settings import TaskSettings
from sampan.training.batches import Batch, Loss
from sampan.training.directory import SETTINGS
from sampan.training.logs import Record

S = TypeVar("S", bound=TaskSettings)
# Examples in any container that has a length and can be indexed by an array of positions
E = TypeVar("E", bound=Any)

# Numbers by name. A value may also be a table, as {row: {column: number}}.
Scores: TypeAlias = dict[str, Any]
Answer: TypeAlias = dict[str, Any]  # for one example: JSON values by name
Purpose: TypeAlias = Literal["train", "validate", "evaluate", "predict"]
# A dtype, and for each axis its size, or a name if the size may vary
Form: TypeAlias = tuple[DType, Sequence[int | str]]

MAX_MADE_UP = 1 << 27  # numbers in an input that only a model's declared sizes ask for
_FEWEST_TO_RANK = 200  # with fewer held out, accuracies tie, so the loss picks the best epoch
_USUAL_EPOCHS = 10


@dataclass(frozen=True)
class Data(Generic[E]):
    """What a task has read: its `examples`, and any `columns` that it chose for them."""

    examples: E
    columns: Any = None


@dataclass(frozen=True)
class Setup(Generic[S, E]):
    """All that a new model may depend on."""

    settings: S
    data: Data[E]  # all that the files hold
    training: E  # and the part of it that is not held out
    files: Files
    valid: Files | None = None
    out: Path | None = None  # None if the model is only to be looked at
    given: Collection[str] = ()  # the names of the settings that were not left to their defaults
    earlier: Any = None  # the model that training continues from
    begun: Mapping[str, Any] = field(default_factory=dict)  # the metadata of a run that is resumed


@dataclass(frozen=True)
class Plan(Generic[E]):
    """What a run is about to train on, and for how long."""

    training: E
    validation: E | None
    batches: Any  # of `training`
    steps: int  # 0 if only the epochs are known


@dataclass(frozen=True)
class Objective:
    """What a task minimises, and how. Most fields are the `Trainer`'s, and `options` has any other.

    The model ends with the weights of its best epoch, unless `keep_best` is false. That has the
    highest validation score of the name `best_by`, or else the lowest validation loss.
    With `static`, warm steps skip Python, as in `compile`.
    """

    loss: Loss
    optimizer: Optimizer
    scheduler: LRScheduler | None = None
    metrics: Sequence[Metric] = ()
    max_grad_norm: float | None = None
    best_by: str | None = None
    keep_best: bool = True
    static: bool = False
    options: Mapping[str, Any] = field(default_factory=dict)


class Example(NamedTuple):
    """What a task's network takes and gives, for exporting and outlining it."""

    module: Module
    inputs: dict[str, Tensor]  # in the order of the call
    dynamic_axes: dict[str, dict[int, str]]
    output_names: list[str]

    @classmethod
    def of(cls, module: Module, inputs: Mapping[str, Form], outputs: Sequence[str]) -> Example:
        """On zeros, from each input's dtype and axes. An axis is a size, or a name if it varies."""
        sizes: dict[str, int] = {}
        tensors, dynamic = {}, {}
        for name, (dtype, axes) in inputs.items():
            shape = [x if isinstance(x, int) else sizes.setdefault(x, len(sizes) + 2) for x in axes]
            if math.prod(shape) > MAX_MADE_UP:
                raise ValueError(
                    f"the input {name!r} has the sizes {tuple(axes)}, but an example of it may "
                    f"have at most {MAX_MADE_UP:,} numbers"
                )
            tensors[name] = zeros(shape, dtype=dtype)
            dynamic[name] = {n: axis for n, axis in enumerate(axes) if isinstance(axis, str)}
        return cls(module, tensors, dynamic, list(outputs))


class WithForward(Module):
    """A network's layers and weights, under their own names, with another `forward`."""

    def __init__(self, network: Module, forward: Callable[..., Any]) -> None:
        self.forward = forward
        for kind in ("_parameters", "_buffers", "_modules"):
            vars(self)[kind] = dict(getattr(network, kind))


class TaskModel(ABC, Generic[S, E]):
    """A network with all that it needs to read its inputs and name its outputs.

    Models come from a task's `train` and from `load`; their constructors are private. `network` is
    an ordinary module, and `settings` has the run's settings as attributes. Keywords of `evaluate`,
    `predict` and `predict_files` override those that are about use, such as the columns to read.

    Those three, `save`, `export` and `load` are for users. The rest is what a task fills in. Its
    defaults suit a class that is made from its settings alone, and examples that are a `Dataset`
    with the fields "input" and "target".
    """

    task: ClassVar[str]
    settings_type: ClassVar[type[Any]] = TaskSettings
    also_writes: ClassVar[tuple[str, ...]] = ()  # in a run's directory, beside what all tasks do
    index_advice: ClassVar[str] = ""  # for an index out of range, where users make the examples
    _takes_published: ClassVar[bool] = False  # whether "model" may be a hub id or its folder
    _has_finite_weights: ClassVar[bool] = True  # a foreign graph's masks need not be
    _takes_columns: ClassVar[bool] = False  # whether `predict` takes all examples as one dict

    settings: S
    network: Module
    learnt: Learnt = Learnt()

    def __init__(self, settings: S) -> None:
        self.settings = settings

    # Using a model

    @repeatable()
    def evaluate(self, files: Files, /, **overrides: Any) -> Scores:
        """The task's scores by name, on files like those that it learns from."""
        settings = self.settings.for_use(overrides)
        with user_code.blamed(self.index_advice):
            return self.score(self.read(files, settings, self, "evaluate").examples, settings)

    @repeatable()
    def predict(self, examples: Iterable[Any], **overrides: Any) -> list[Answer]:
        """A dict of JSON values for each example, in order. The task's class says what both are."""
        require_several(examples)
        is_table = isinstance(examples, Mapping) or hasattr(examples, "columns")
        if is_table and not self._takes_columns:  # iterating it would give the columns' names
            raise TypeError(
                "expected a list of examples, not a dict or a data frame; give one of its columns, "
                "or if it is a single example, put it in brackets"
            )
        with user_code.blamed(self.index_advice):
            return self.answer(examples, self.settings.for_use(overrides))

    @repeatable()
    def predict_files(self, files: Files, /, **overrides: Any) -> Predictions:
        """One prediction for each example, in order. The files need no labels."""
        with user_code.blamed(self.index_advice):
            return self.answer_files(files, self.settings.for_use(overrides))

    def save(self, path: str | Path) -> None:
        """Write the one safetensors file that `load` needs."""
        Snapshot(self.network.state_dict(), self.metadata()).save(path)

    def export(self, path: str | Path) -> None:
        """Write the network as an ONNX file, with the vocabularies and classes as its metadata."""
        from sampan.formats import onnx  # few programs need it, and it is slow to import

        module, inputs, axes, outputs = self._exported()
        arguments, metadata = tuple(inputs.values()), {"sampan": json.dumps(self._note())}
        onnx.export(module, arguments, path, list(inputs), outputs, axes, metadata=metadata)

    @classmethod
    def load(cls, path: str | Path, device: str | Device = "auto") -> Self:
        """Read a model file, or the one in a run's directory."""
        path = model_file(path)
        return cls.from_snapshot(Snapshot.load(path), path, device)

    # Training, in the order in which `train` calls these

    @classmethod
    def configure(cls, overrides: Mapping[str, Any]) -> tuple[S, Self | None]:
        """The settings of a new run, and the earlier model if the setting "model" names one."""
        named, networks = overrides.get("model"), cls.settings_type.choices("model")
        if not isinstance(named, str | Path) or named in networks:
            return cls.settings_type.parse(overrides), None
        path = Path(named)
        if not (path.is_file() or (path / SETTINGS).is_file()):
            if cls._takes_published and _may_be_published(path):
                return cls.settings_type.parse(overrides), None
            others = f", or one of {', '.join(networks)}" if networks else ""
            raise ValueError(
                f"there is no run or network {str(named)!r}; model must name an earlier run{others}"
            )
        earlier = cls.load(named, "cpu")
        rest = {name: value for name, value in overrides.items() if name != "model"}
        return earlier.settings.continued(rest), earlier

    @classmethod
    @abstractmethod
    def read(cls, files: Files, settings: S, model: Self | None, purpose: Purpose) -> Data[E]:
        """The examples in `files`, to "train", "validate", "evaluate" or "predict".

        `model` is the one that will take them, or to train, the earlier one if there is one.
        """

    @classmethod
    def pairs(cls, examples: E, settings: S) -> Iterable[tuple[Any, Any]]:
        """Each example's input and target, by which duplicates and changed data are recognised."""
        return zip(examples["input"], examples["target"], strict=True)

    @classmethod
    def hold_out(cls, examples: E, settings: S, splitter: Splitter) -> Array:
        """A mask of the examples to validate on, where there are no files for that."""
        return splitter.choose(settings.held_out)

    @classmethod
    def build(cls, setup: Setup[S, E]) -> Self:
        """The model to train, on the CPU. Only `setup.training` may shape its weights."""
        model = cls(setup.settings)
        if setup.earlier:
            carry_over(setup.earlier.network, model.network)
        return model

    @abstractmethod
    def batches(self, examples: E, is_training: bool) -> Iterable[Batch]:
        """For the `Trainer`: the network's inputs, and then the target."""

    def steps(self, batches: Any) -> int | None:
        """How long to train on these `batches`. None leaves that to the settings' epochs."""
        return count_steps(self.settings, len(batches), _USUAL_EPOCHS)

    @abstractmethod
    def objective(self, plan: Plan[E]) -> Objective: ...

    def summary(self, plan: Plan[E]) -> str:
        """The line that a run begins with."""
        learnt, held = len(plan.training), len(plan.validation or ())
        weights = count_weights(self.network)
        return f"{learnt:,} examples to learn from, {held:,} held out; {weights:,} weights"

    def finish(self, validation: E | None, out: Path, records: Sequence[Record]) -> Scores:
        """What `train` returns, once the run in `out` has ended with these `records`."""
        return {} if validation is None else self.score(validation, self.settings)

    @property
    def refits(self) -> bool:
        """Whether a new model is then trained for as many epochs, on the held-out examples too."""
        return False

    # Scoring and answering

    @abstractmethod
    def score(self, examples: E, settings: S) -> Scores: ...

    @abstractmethod
    def answer(self, inputs: Any, settings: S) -> list[Answer]:
        """What `predict` returns."""

    def answer_files(self, files: Files, settings: S) -> Predictions:
        """What `predict_files` returns."""
        inputs = self.read(files, settings, self, "predict").examples.select("input")
        answers = self.answer(inputs["input"], settings)
        return Predictions(inputs, answers, list(map(to_json, answers)))

    @abstractmethod
    def interface(self) -> Interface:
        """The types of an input and an answer, for the server."""

    @abstractmethod
    def example(self) -> Example:
        """The network as it is exported and outlined."""

    # Storing

    def describe(self) -> dict[str, Any]:
        """What the file needs beside the settings and the weights, as JSON values."""
        return {}

    @classmethod
    def rebuild(cls, settings: S, metadata: Mapping[str, Any]) -> Self:
        """An untrained model from what `describe` gave. The file may have been damaged."""
        return cls(settings)

    def metadata(self) -> dict[str, Any]:
        """All that is stored beside the weights, in a model file or a checkpoint."""
        head = {"task": self.task, "model_version": stored.MODEL_VERSION}
        settings, learnt = self.settings.as_stored(), {"learnt": self.learnt.to_text()}
        return local_paths.concealed({**head, "settings": settings, **self.describe(), **learnt})

    @classmethod
    @repeatable()
    def from_snapshot(cls, snapshot: Snapshot, path: Path, device: str | Device) -> Self:
        if (task := snapshot.metadata.get("task")) != cls.task:
            found = f"a {task} model" if task else "a snapshot of no task"
            raise ValueError(f"{path} is {found}, not a {cls.task} model")
        metadata = stored.upgraded(snapshot.metadata, cls.settings_type, path)
        try:
            if not isinstance(values := metadata.get("settings"), dict):
                raise ValueError("its settings are missing")
            values = local_paths.restored(values, path.parent)
            # A small file must not be able to ask for a large network.
            limit = element_limit(set(snapshot.tensors.values()), "it describes more than it holds")
            with limit, uninitialized():
                model = cls.rebuild(cls.settings_type.parse(values), metadata)
            model.learnt = Learnt.from_text(metadata.get("learnt"))
            finite = [name for name, x in model.network.state_dict().items() if x.isfinite().all()]
            model.network.load_state_dict(snapshot.tensors)
            are_finite = (snapshot.tensors[name].isfinite().all() for name in finite)
            if cls._has_finite_weights and not all(are_finite):
                raise ValueError("some of its weights are not finite")
        except (ValueError, KeyError, TypeError, IndexError, AttributeError) as error:
            reason = f"it lacks {error}" if isinstance(error, KeyError) else error
            raise ValueError(f"{path} is a damaged model: {reason}") from None
        model.network.to(device).eval()
        return model

    def _exported(self) -> Example:
        """Without inputs, its module is an `OnnxNet` that is written as it is."""
        return self.example()

    def _note(self) -> dict[str, Any]:
        """What an exported file says about using its network."""
        return {key: value for key, value in self.metadata().items() if key != "learnt"}


@no_grad()
def carry_over(earlier: Module, network: Module, added: Collection[int] | None = None) -> None:
    """Copy the weights in. Where a vocabulary or the classes have grown, new rows stay fresh.

    Any other growth would put weights in the wrong places, as among an LSTM's gates. Where settings
    do not rule that out, `added` has the number of new entries in each vocabulary and in the
    classes, and an axis may grow only by one of those.
    """
    fresh, kept = network.state_dict(), earlier.state_dict()
    for name, old in kept.items():
        if name not in fresh or not _has_room(old.shape, fresh[name].shape, added):
            found = fresh[name].shape if name in fresh else "no such tensor"
            raise ValueError(
                f"the earlier model's {name!r} has the shape {old.shape}, but this network has "
                f"{found}; only vocabularies and classes can change, by growing at their ends"
            )
    for name, old in kept.items():
        fresh[name][tuple(map(slice, old.shape))].copy_(old)


def count_steps(
    settings: TaskSettings, batches: int, epochs: int, at_least: int = 0, at_most: float = math.inf
) -> int:
    """How long to train on `batches` an epoch: as told, or else `epochs` within the two limits."""
    if settings.epochs is not None:
        return settings.epochs * batches
    return settings.steps or int(min(max(epochs, math.ceil(at_least / batches)) * batches, at_most))


def best_by(score: str, held_out: Sized | None) -> str | None:
    """`score`, if enough is held out for it to tell epochs apart."""
    return score if len(held_out or ()) >= _FEWEST_TO_RANK else None


def count_weights(network: Module) -> int:
    return sum(x.numel() for x in network.parameters() if x.requires_grad)


def rise_and_fall(steps: int, warm_up: float) -> Callable[[int], float]:
    """A share of the peak rate, which rises for the share `warm_up` of the steps and then falls."""
    rising = math.ceil(warm_up * steps)
    return lambda step: min((step + 1) / rising, (steps - step) / max(steps - rising, 1))


def require_several(examples: object) -> None:
    """A single text or file can be iterated too, and would be taken apart."""
    is_one = isinstance(examples, str | bytes | os.PathLike) or hasattr(examples, "read")
    if is_one or not (hasattr(examples, "__iter__") or hasattr(examples, "__getitem__")):
        raise TypeError("expected a list of examples; put a single one in brackets")


def _may_be_published(path: Path) -> bool:
    """A folder or a hub's `owner/name`. Beside runs, a name is a slip."""
    return path.is_dir() or (len(path.parts) == 2 and not any(path.parent.glob(f"*/{SETTINGS}")))


def _has_room(old: tuple[int, ...], new: tuple[int, ...], added: Collection[int] | None) -> bool:
    growths = [after - before for before, after in zip(old, new, strict=False) if after != before]
    return len(old) == len(new) and all(x > 0 and (added is None or x in added) for x in growths)
