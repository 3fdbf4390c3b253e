"""A trained custom network. Its file names no code that loading would run."""

from __future__ import annotations

import dataclasses
import functools
import warnings
from collections import defaultdict
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, Self

from sampan.data import Dataset, Lengths, Loader, Stream, provider
from sampan.data.files import Files
from sampan.data.input_types import InputType
from sampan.data.providers import Provider
from sampan.formats import Snapshot, onnx
from sampan.formats.onnx.network import OnnxNet
from sampan.nn import Module
from sampan.nn.functional.losses import IGNORE_INDEX
from sampan.nn.module import load_current
from sampan.tasks import local_paths
from sampan.tasks.custom import networks, user_code
from sampan.tasks.custom.objective import ClassScores, Objective
from sampan.tasks.custom.settings import Settings
from sampan.tasks.example import Example
from sampan.tasks.model import Answer, Scores, TaskModel
from sampan.tasks.predictions import Predictions, to_json
from sampan.training import Trainer


class CustomModel(TaskModel[Settings]):
    """The user's own network. `evaluate` and `predict_files` need `provider=`.

    An example is a sample as the provider would yield it, without its label. Its answer has a
    "label" and "probabilities", or "labels", or "values", as the type of the label has it.

    A network in Python is saved as its traced graph. One that cannot be traced needs `network=`.
    """

    task = "custom"
    _settings_type = Settings

    def __init__(self, settings: Settings, input_types: Mapping[str, InputType]) -> None:
        self.input_types = dict(input_types)
        self.label = settings.label or list(input_types)[-1]
        self._inputs = {name: x for name, x in input_types.items() if name != self.label}
        if self.label not in input_types or not self._inputs:
            raise ValueError(
                f"the provider must give the label {self.label!r} and another input, but gives "
                f"only {', '.join(input_types)}"
            )
        self.objective = Objective(input_types[self.label], settings.loss, settings.loss_args or {})
        self.settings = dataclasses.replace(settings, label=self.label, loss=self.objective.name)
        self.network = self._build(settings)
        self._runner_of = functools.lru_cache(1)(Trainer)  # so that `predict` compiles only once

    def _predict(self, examples: Iterable[Any], settings: Settings) -> list[Answer]:
        listed = list(examples)

        def given(settings: Any, filename: str) -> list[Any]:
            return listed

        stream = provider(self._inputs, check=True)(given)([], is_train=False)
        stream.files = ["the samples"]
        with user_code.blamed():
            return self._answers(stream, settings) if listed else []

    def save(self, path: str | Path) -> None:
        """Write the model file, with the traced graph of a network in Python."""
        tensors, metadata = self.network.state_dict(), self._metadata()
        if (graph := self._graph()) is not None:
            tensors, metadata["traced"] = networks.with_graph(self.network, graph)
        Snapshot(tensors, metadata).save(path)

    def _graph(self) -> OnnxNet | None:
        """What can run in the place of a network in Python."""
        if isinstance(self.network, networks.Weights):
            return self.network.graph
        if not isinstance(self.settings.network, str):
            return None
        module, inputs, dynamic_axes, _ = self._example()
        try:
            return onnx.trace(module, tuple(inputs.values()), list(inputs), None, dynamic_axes)
        except Exception as error:  # the user's code may raise anything, and must not cost the run
            warnings.warn(
                f"the model holds only the weights of {self.settings.network}, and needs "
                f"--set network= again, because that cannot be traced: {error}",
                stacklevel=3,
            )
            return None

    def _build(self, settings: Settings) -> Module:
        if isinstance(settings.network, str):
            given = local_paths.located("network_args", settings.network_args, settings.network)
            return networks.from_code(settings.network, given, self._inputs)
        if settings.network is None:
            return networks.Weights()
        if settings.network_args:
            raise ValueError("network_args are for a network in Python, not for a description")
        return networks.from_description(settings.network, self._inputs)

    def _example(self) -> Example:
        network = self._network_for(self.settings)
        return Example.of(network, networks.input_forms(network, self._inputs), [])

    def _exported(self) -> Example:
        network = self._network_for(self.settings)
        return Example(network, {}, {}, []) if isinstance(network, OnnxNet) else self._example()

    def _describe(self) -> dict[str, Any]:
        return {"input_types": [{"name": name, **vars(x)} for name, x in self.input_types.items()]}

    @classmethod
    def _rebuild(cls, settings: Settings, metadata: Mapping[str, Any]) -> Self:
        """The names of code are forgotten here, so that only the user can give them again."""
        description = settings.network if isinstance(settings.network, dict) else None
        types = {
            x["name"]: InputType(x["kind"], x["dim"], x["depth"]) for x in metadata["input_types"]
        }
        if not all(isinstance(name, str) for name in types):
            raise ValueError("its inputs do not all have names")
        model = cls(dataclasses.replace(settings, network=description, provider=None), types)
        if description is None:
            model.network = networks.Weights(metadata.get("traced"))
        return model

    def _evaluate(self, files: Files, settings: Settings) -> Scores:
        with user_code.blamed():
            return self._score(self._open(files, settings, self.input_types), settings)

    def _predict_files(self, files: Files, settings: Settings) -> Predictions:
        with user_code.blamed():
            stream = self._open(files, settings, self._inputs).unlabelled(self.label)
            answers = self._answers(stream, settings)
        lines = [_in_brief(next(iter(answer.values()))) for answer in answers]
        return Predictions(Dataset({"input": range(1, len(answers) + 1)}), answers, lines)

    def _open(self, files: Files, settings: Settings, needed: Mapping[str, InputType]) -> Stream:
        stream = open_stream(files, settings, is_train=False)
        require_types(stream, needed)
        return stream

    def _network_for(self, settings: Settings) -> Module:
        """The network, or the one that `settings` name with its weights."""
        own = self.settings
        if (settings.network, settings.network_args) == (own.network, own.network_args):
            if not isinstance(self.network, networks.Weights):
                return self.network
            if self.network.graph is None:
                raise missing("network")
            return self.network.graph
        if isinstance(own.network, dict):
            raise ValueError("this model holds its own network, which cannot be changed")
        network = self._build(settings)
        if isinstance(network, networks.Weights):
            raise missing("network")
        try:
            load_current(network, self.network.state_dict())
        except (ValueError, KeyError, RuntimeError) as error:
            raise ValueError(
                f"the model's weights do not fit {settings.network}: {error}"
            ) from None
        return network.to(_device_of(self.network)).eval()

    def _batches(self, stream: Stream, network: Module, size: int, **options: Any) -> Loader:
        names = networks.tensor_names(network, self._inputs)
        fields = [*(stream.fields[name] for name in names), self.label]
        return Loader(stream, fields, size, padding={self.label: IGNORE_INDEX}, **options)

    def _score(self, stream: Stream, settings: Settings) -> Scores:
        network = self._network_for(settings)
        objective = self.objective.to(_device_of(self.network))
        by_class = ClassScores()
        metrics = [*objective.metrics(settings.metrics), *[by_class] * objective.has_classes]
        trainer = Trainer(network, None, objective, metrics=metrics)
        scores: Scores = trainer.evaluate(self._batches(stream, network, settings.batch_size))
        if objective.has_classes:
            scores |= by_class.scores()
        return scores | {"examples": stream.count, "skipped": stream.dropped}

    def _answers(self, stream: Stream, settings: Settings) -> list[Answer]:
        network = self._network_for(settings)
        fields = [stream.fields[name] for name in networks.tensor_names(network, self._inputs)]
        depth = self.objective.label.depth
        # A sequence of labels is as long as the input whose padded shape the output always has.
        followed = {name for name, kind in self._inputs.items() if 0 < depth <= kind.depth}
        names = [name for name in self._inputs if name in followed]
        asked: list[str | Lengths] = []
        for name in names:
            asked += [name, *(Lengths(name, level + 1) for level in range(depth))]
        lengths: dict[str, list[list[Any]]] = {name: [[] for _ in range(depth)] for name in names}
        parts: dict[str, list[Any]] = defaultdict(list)
        for batch in Loader(stream, [*fields, *asked], settings.batch_size):
            (output,) = self._runner_of(network).predict([batch[: len(fields)]])
            for key, rows in self.objective.answers(output).items():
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


def open_stream(files: Files, settings: Settings, is_train: bool) -> Stream:
    if settings.provider is None:
        raise missing("provider")
    found = user_code.load(settings.provider, "provider")
    if not isinstance(found, Provider):
        raise ValueError(f"{settings.provider} is not a provider; put @provider(...) above it")
    given = local_paths.located("provider_args", settings.provider_args, settings.provider)
    given |= {"is_train": is_train, "encoding": settings.encoding}
    stream: Stream = user_code.call(found, "provider_args", given, files)
    return stream


def require_types(stream: Stream, needed: Mapping[str, InputType]) -> None:
    for name, kind in needed.items():
        if (found := stream.input_types.get(name)) != kind:
            raise ValueError(
                f"the model takes {name!r} as {kind}, but for {stream.files[0]} the provider gives "
                f"{found or 'no such input'}"
            )


def missing(setting: str) -> ValueError:
    return ValueError(
        f"give --set {setting}=FILE.py:NAME; code that a model file names is never run"
    )


def _device_of(network: Module) -> Any:
    if isinstance(network, networks.Weights):
        return network.device
    return next((x.device for x in network.parameters()), "cpu")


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
