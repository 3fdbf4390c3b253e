"""A custom network, from its settings to its answers. Its file names no code that would be run."""

from __future__ import annotations

import dataclasses
import functools
import warnings
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np

from sampan import optim
from sampan.core.tensor.creation import tensor
from sampan.data import Dataset, Lengths, Loader, Stream
from sampan.data.files import Files
from sampan.data.input_types import InputType
from sampan.data.providers import Provider
from sampan.formats import Snapshot, onnx
from sampan.formats.onnx.network import OnnxNet
from sampan.ir.node import Array
from sampan.nn import Module
from sampan.nn.functional.losses import IGNORE_INDEX
from sampan.nn.module import load_current
from sampan.tasks import bodies, local_paths, user_code
from sampan.tasks.bodies import Weights, device_of
from sampan.tasks.custom.samples import LOSSES, ClassScores, Head, Reader, Samples
from sampan.tasks.holdout import Splitter
from sampan.tasks.interface import EXAMPLE_LENGTH, Interface, by_shape, json_control
from sampan.tasks.predict import Predictions, Predictor, to_json
from sampan.tasks.registry import register
from sampan.tasks.run import train_function
from sampan.tasks.settings import Names, Table, TaskSettings, setting
from sampan.tasks.task import (
    Answer,
    Data,
    Example,
    Objective,
    Plan,
    Purpose,
    Scores,
    Setup,
    TaskModel,
    carry_over,
)
from sampan.training import Trainer

OPTIMIZERS = {
    name.lower(): getattr(optim, name)
    for name in ("Adam", "AdamW", "Adamax", "Adagrad", "Adadelta", "RMSprop", "SGD", "LAMB", "LARS")
}
_DEFAULT_EPOCHS = 10


@dataclass(frozen=True)
class Settings(TaskSettings):
    """docs/config.md says what each one means."""

    naming_code = ("network", "provider")

    network: str | Table | None = setting(None, "use")
    network_args: Table | None = setting(None, "use")
    provider: str | None = setting(None, "use")
    provider_args: Table | None = setting(None, "use")
    model: str | None = None
    label: str | None = setting(None, "network")
    loss: str | None = setting(None, "network", choices=tuple(LOSSES))
    loss_args: Table | None = None
    metrics: Names | None = setting(None, "use")
    optimizer: str = setting("adam", choices=tuple(OPTIMIZERS))
    optimizer_args: Table | None = None
    lr: float | None = setting(None, at_least=0)
    max_grad_norm: float = setting(0.0, at_least=0)
    batch_size: int = setting(32, "use", at_least=1)
    bucket_by: Names = ()


@register
class CustomModel(TaskModel[Settings, Samples]):
    """The user's own network. `evaluate` and `predict_files` need `provider=`.

    An example is a sample as the provider would yield it, without its label. Its answer has a
    "label" and "probabilities", or "labels", or "values", as the type of the label has it.

    A network in Python is saved as its traced graph. One that cannot be traced needs `network=`.
    """

    task = "custom"
    settings_type = Settings
    index_advice = "with check=True, the provider names the sample"

    def __init__(self, settings: Settings, input_types: Mapping[str, InputType]) -> None:
        self.input_types = dict(input_types)
        self.label = _label_among(input_types, settings)
        self._reader = Reader({name: x for name, x in input_types.items() if name != self.label})
        self._head = Head(input_types[self.label], settings.loss, settings.loss_args or {})
        self.settings = dataclasses.replace(settings, label=self.label, loss=self._head.name)
        self.network = self._new_body(settings)
        self._predictor_of = functools.lru_cache(1)(_predictor)  # so that it compiles only once

    def save(self, path: str | Path) -> None:
        """Write the model file, with the traced graph of a network in Python."""
        tensors, metadata = self.network.state_dict(), self.metadata()
        if (graph := self._graph()) is not None:
            tensors, metadata["traced"] = bodies.with_graph(self.network, graph)
        Snapshot(tensors, metadata).save(path)

    @classmethod
    def configure(cls, overrides: Mapping[str, Any]) -> tuple[Settings, Self | None]:
        settings, earlier = super().configure(overrides)
        for name in ("network", "provider"):
            if getattr(settings, name) is None:
                raise ValueError(f'the custom task needs a {name}, as in: {name} = "FILE.py:NAME"')
        return settings if settings.steps else settings.filled(epochs=_DEFAULT_EPOCHS), earlier

    @classmethod
    def read(
        cls, files: Files, settings: Settings, model: Self | None, purpose: Purpose
    ) -> Data[Samples]:
        """Nothing is read yet."""
        augmented = _open_stream(files, settings, is_train=True) if purpose == "train" else None
        plain, taker = _open_stream(files, settings, is_train=False), augmented or model
        assert taker is not None
        needed = dict(taker.input_types)
        if model and purpose == "predict":
            del needed[model.label]
        for name, kind in needed.items():
            if (found := plain.input_types.get(name)) != kind:
                raise ValueError(
                    f"the model takes {name!r} as {kind}, but for {plain.files[0]} the provider "
                    f"gives {found or 'no such input'}"
                )
        return Data(Samples(plain, augmented))

    @classmethod
    def pairs(cls, examples: Samples, settings: Settings) -> Iterator[tuple[Any, Any]]:
        return examples.pairs(_label_among(examples.plain.input_types, settings))

    @classmethod
    def hold_out(cls, examples: Samples, settings: Settings, splitter: Splitter) -> Array:
        """As `Stream.split` would, unless there are duplicates or samples that were learnt."""
        is_held = examples.drawn(settings.held_out, settings.seed)
        if is_held.all() or not is_held.any():
            raise ValueError(f"{len(examples):,} samples are too few to hold any out; give --valid")
        are_distinct = len(np.unique(splitter.groups)) == len(examples)
        if are_distinct and splitter.is_new.all():
            return is_held
        return splitter.choose(settings.held_out)

    @classmethod
    def build(cls, setup: Setup[Settings, Samples]) -> Self:
        settings, earlier = setup.settings, setup.earlier
        make = functools.partial(cls, settings, setup.training.plain.input_types)
        model = bodies.within_weight_limit(make) if isinstance(settings.network, dict) else make()
        if earlier:
            carry_over(earlier.network, model.network, _added(earlier, model))
        return model

    def batches(self, examples: Samples, is_training: bool) -> Loader:
        settings, stream = self.settings, examples.stream(is_training)
        options = {"seed": settings.seed, "bucket_by": settings.bucket_by}
        return self._loader(stream, self.network, settings.batch_size, **options)

    def steps(self, batches: Loader) -> int | None:
        """A stream's batches cannot be counted beforehand."""
        return self.settings.steps

    def objective(self, plan: Plan[Samples]) -> Objective:
        settings = self.settings
        rate = {} if settings.lr is None else {"lr": settings.lr}
        arguments, kind = (settings.optimizer_args or {}) | rate, OPTIMIZERS[settings.optimizer]
        return Objective(
            self._head.to(settings.device),  # for its class weights
            user_code.call(kind, "optimizer_args", arguments, list(self.network.parameters())),
            metrics=self._head.metrics(settings.metrics),
            max_grad_norm=settings.max_grad_norm,
        )

    def score(self, examples: Samples, settings: Settings) -> Scores:
        body, stream, by_class = self._body_for(settings), examples.stream(), ClassScores()
        head = self._head.to(device_of(self.network))
        metrics = [*head.metrics(settings.metrics), *[by_class] * head.has_classes]
        trainer = Trainer(body, None, head, metrics=metrics)
        scores: Scores = trainer.evaluate(self._loader(stream, body, settings.batch_size))
        if head.has_classes:
            scores |= by_class.scores()
        return scores | {"examples": stream.count, "skipped": stream.dropped}

    def answer(self, inputs: Iterable[Any], settings: Settings) -> list[Answer]:
        listed = list(inputs)
        return self._answers(self._reader.stream(listed), settings) if listed else []

    def answer_files(self, files: Files, settings: Settings) -> Predictions:
        stream = self.read(files, settings, self, "predict").examples.stream()
        answers = self._answers(stream.unlabelled(self.label), settings)
        lines = [_in_brief(next(iter(answer.values()))) for answer in answers]
        return Predictions(Dataset({"input": range(1, len(answers) + 1)}), answers, lines)

    def interface(self) -> Interface:
        reader = self._reader
        return Interface(
            reader.request_type(),
            self._head.answer_type(),
            reader.made_up,
            check=reader.check,
            predict=functools.partial(by_shape, self.predict),
            shares_batches=False,  # the network may mix its rows, and so two clients' data
            form=[json_control(*x) for x in reader.made_up(EXAMPLE_LENGTH).items()],
            packing="object",
        )

    def example(self) -> Example:
        body, reader = self._body_for(self.settings), self._reader
        return bodies.example_of(body, [reader.ports[name] for name in reader.names_for(body)])

    def describe(self) -> dict[str, Any]:
        return {"input_types": [{"name": name, **vars(x)} for name, x in self.input_types.items()]}

    @classmethod
    def rebuild(cls, settings: Settings, metadata: Mapping[str, Any]) -> Self:
        """The names of code are forgotten here, so that only the user can give them again."""
        description = settings.network if isinstance(settings.network, dict) else None
        types = {
            x["name"]: InputType(x["kind"], x["dim"], x["depth"]) for x in metadata["input_types"]
        }
        if not all(isinstance(name, str) for name in types):
            raise ValueError("its inputs do not all have names")
        model = cls(dataclasses.replace(settings, network=description, provider=None), types)
        if description is None:
            model.network = Weights(metadata.get("traced"))
        return model

    def _exported(self) -> Example:
        body = self._body_for(self.settings)
        return bodies.as_it_is(body) if isinstance(body, OnnxNet) else self.example()

    def _new_body(self, settings: Settings) -> Module:
        named, arguments = settings.network, settings.network_args
        if named is None:
            return Weights()
        if isinstance(named, str):
            body = bodies.from_code(named, local_paths.located("network_args", arguments, named))
            user_code.require_arguments(
                body.forward, self._reader.names_for(body), f"{named}.forward"
            )
            return body
        if arguments:
            raise ValueError("network_args are for a network in Python, not for a description")
        body = bodies.from_description(self._reader.completed(named))
        self._reader.names_for(body)  # which refuses an input that the provider lacks
        return body

    def _body_for(self, settings: Settings) -> Module:
        """The network, or the one that `settings` name with its weights."""
        own = self.settings
        if (settings.network, settings.network_args) == (own.network, own.network_args):
            if not isinstance(self.network, Weights):
                return self.network
            if self.network.graph is None:
                raise _missing("network")
            return self.network.graph
        if isinstance(own.network, dict):
            raise ValueError("this model holds its own network, which cannot be changed")
        network = self._new_body(settings)
        if isinstance(network, Weights):
            raise _missing("network")
        try:
            load_current(network, self.network.state_dict())
        except (ValueError, KeyError, RuntimeError) as error:
            raise ValueError(
                f"the model's weights do not fit {settings.network}: {error}"
            ) from None
        return network.to(device_of(self.network)).eval()

    def _graph(self) -> OnnxNet | None:
        """What can run in the place of a network in Python."""
        if isinstance(self.network, Weights):
            return self.network.graph
        if not isinstance(self.settings.network, str):
            return None
        module, inputs, dynamic_axes, _ = self.example()
        try:
            return onnx.trace(module, tuple(inputs.values()), list(inputs), None, dynamic_axes)
        except Exception as error:  # the user's code may raise anything, and must not cost the run
            warnings.warn(
                f"the model holds only the weights of {self.settings.network}, and needs "
                f"--set network= again, because that cannot be traced: {error}",
                stacklevel=3,
            )
            return None

    def _input_fields(self, stream: Stream, body: Module) -> list[str | Lengths]:
        return [stream.fields[name] for name in self._reader.names_for(body)]

    def _loader(self, stream: Stream, body: Module, size: int, **options: Any) -> Loader:
        fields = [*self._input_fields(stream, body), self.label]
        return Loader(stream, fields, size, padding={self.label: IGNORE_INDEX}, **options)

    def _answers(self, stream: Stream, settings: Settings) -> list[Answer]:
        body, types, depth = self._body_for(settings), self._reader.types, self._head.label.depth
        fields = self._input_fields(stream, body)
        # A sequence of labels is as long as the input whose padded shape the output always has.
        names = [name for name, kind in types.items() if 0 < depth <= kind.depth]
        followed = set(names)
        asked: list[str | Lengths] = []
        for name in names:
            asked += [name, *(Lengths(name, level + 1) for level in range(depth))]
        lengths: dict[str, list[list[Any]]] = {name: [[] for _ in range(depth)] for name in names}
        parts: dict[str, list[Any]] = defaultdict(list)
        for batch in Loader(stream, [*fields, *asked], settings.batch_size):
            output = tensor(self._predictor_of(body)([batch[: len(fields)]]))
            for key, rows in self._head.answers(output).items():
                parts[key] += rows
            rest = iter(batch[len(fields) :])
            for name in names:
                if next(rest).shape[: depth + 1] != output.shape[: depth + 1]:
                    followed.discard(name)
                for level in lengths[name]:
                    level += next(rest).tolist()
        first, *others = [lengths[name] for name in names if name in followed] or [[]]
        if settings.batch_size > 1 and any(other != first for other in others):
            return self._answers(stream, dataclasses.replace(settings, batch_size=1))  # unpadded
        trimmed = (_trimmed(part, *first) for part in parts.values())
        return [dict(zip(parts, row, strict=True)) for row in zip(*trimmed, strict=True)]


train = train_function(CustomModel)


def _open_stream(files: Files, settings: Settings, is_train: bool) -> Stream:
    if settings.provider is None:
        raise _missing("provider")
    found = user_code.load(settings.provider, "provider")
    if not isinstance(found, Provider):
        raise ValueError(f"{settings.provider} is not a provider; put @provider(...) above it")
    given = local_paths.located("provider_args", settings.provider_args, settings.provider)
    given |= {"is_train": is_train, "encoding": settings.encoding}
    stream: Stream = user_code.call(found, "provider_args", given, files)
    return stream


def _missing(setting: str) -> ValueError:
    return ValueError(
        f"give --set {setting}=FILE.py:NAME; code that a model file names is never run"
    )


def _label_among(types: Mapping[str, InputType], settings: Settings) -> str:
    label = settings.label or list(types)[-1]
    if label not in types or len(types) < 2:
        raise ValueError(
            f"the provider must give the label {label!r} and another input, but gives only "
            f"{', '.join(types)}"
        )
    return label


def _added(earlier: CustomModel, model: CustomModel) -> list[int]:
    """How many entries each vocabulary, and the label, has gained."""
    return [
        kind.dim - earlier.input_types[name].dim
        for name, kind in model.input_types.items()
        if name in earlier.input_types and (kind.kind != "dense_vector" or name == model.label)
    ]


def _predictor(body: Module) -> Predictor:
    return Predictor(body, lambda *inputs: body(*inputs).float())


def _trimmed(rows: list[Any], *lengths: list[Any]) -> list[Any]:
    """Without the padding that `lengths` tell of, level by level."""
    if not lengths:
        return rows
    each = zip(rows, *lengths, strict=False)
    return [_trimmed(row[:length], *inner) for row, length, *inner in each]


def _in_brief(answer: Any) -> str:
    is_flat = isinstance(answer, list) and not any(isinstance(x, list) for x in answer)
    return (
        " ".join(f"{x:.6g}" if isinstance(x, float) else str(x) for x in answer)
        if is_flat
        else to_json(answer)
    )
