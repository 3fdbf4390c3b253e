"""An imported or traced network as its users meet it."""

from __future__ import annotations

import dataclasses
import warnings
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain
from pathlib import Path
from typing import Any, Self

from sampan.core.autograd import no_grad
from sampan.core.device import Device
from sampan.core.tensor import Tensor
from sampan.core.tensor.creation import zeros
from sampan.core.trees import flatten
from sampan.data.files import Files
from sampan.formats import onnx
from sampan.formats.onnx import OnnxNet
from sampan.ir.dtypes import float32, from_numpy
from sampan.nn import FeedForwardNet, Module
from sampan.nn.net.interface import Port
from sampan.tasks.class_scores import require_distinct
from sampan.tasks.example import Example, WithForward
from sampan.tasks.model import Answer, Scores, TaskModel
from sampan.tasks.network import scoring
from sampan.tasks.network.answers import Meaning
from sampan.tasks.network.lesson import Lesson
from sampan.tasks.network.note import Noted, with_note
from sampan.tasks.network.ports import Body, Ports, described
from sampan.tasks.network.preparation import Preparation
from sampan.tasks.network.prepared import Prepared
from sampan.tasks.network.running import Outputs, Runner
from sampan.tasks.network.samples import Part, Sampler
from sampan.tasks.network.settings import OF_IMAGES, Settings, still_unknown
from sampan.tasks.network.side_files import read_labels, read_mean_image
from sampan.tasks.predictions import Predictions

_BUILT_IN = (*OF_IMAGES, "labels", "mean_image", "output", "classify", "batched")
_EXAMPLE_SIDE = 224  # of images of any size, which must survive the network's pooling


class NetworkModel(TaskModel[Settings]):
    """A `FeedForwardNet` or an `OnnxNet`, its `body`, with the way to read images for it.

    An example is an image (a path, a file's bytes, an open file, a PIL image or uint8 pixels), or
    the input's numbers as an array or lists, or a dict of those by input. In place of the list of
    examples, an array or a dict of arrays is a whole batch. An answer has the "outputs" by name,
    and for classes a "label" and "probabilities".
    """

    task = "network"
    _settings_type = Settings
    _has_finite_weights = False
    _takes_columns = True

    network: Prepared

    def __init__(
        self,
        settings: Settings,
        body: Body,
        classes: Sequence[str] | None = None,
        mean_image: Tensor | None = None,
        *,
        is_trained: bool = True,
        untrained: Sequence[str] = (),
        lesson: Lesson | None = None,
        unknown: Sequence[str] = (),
    ) -> None:
        """The files that `settings` name are read now, in place of `classes` and `mean_image`.

        Images are refused until one of the settings in `unknown` is given. `untrained` names the
        layers that a trained network got no weights for.
        """
        if settings.labels:
            classes = read_labels(settings.labels, settings.encoding)
        if settings.mean_image:
            mean_image = read_mean_image(settings.mean_image)
        require_distinct(classes or ())
        self.body = body
        self.classes = tuple(classes) if classes else None
        self._is_trained = is_trained
        self._untrained = tuple(untrained)
        self._lesson = lesson or Lesson()
        self._ports = ports = Ports(body)
        rule = Preparation.of(settings, ports.inputs)
        outputs = [settings.output] if settings.output else [x.name for x in ports.outputs]
        self.network = Prepared(body, outputs, rule, mean_image).eval()
        self._unknown = tuple(unknown) if rule is None or rule.takes_floats else ()
        if rule:
            left_open = {name: getattr(settings, name) for name in self._unknown}
            settings = dataclasses.replace(rule.filled(settings), **left_open)
        self.settings = dataclasses.replace(settings, labels=None, mean_image=None)

        is_batched = (
            ports.look_batched(bool(rule)) if settings.batched is None else settings.batched
        )
        self._meaning = Meaning.of(settings, ports, self.classes, takes_images=bool(rule))
        self._sampler = Sampler(ports.inputs, rule, is_batched)
        self._runner = Runner(self.network, ports, is_batched, self._unknown)

    @classmethod
    def from_module(
        cls,
        module: Module,
        args: Any,
        input_names: Sequence[str] | None = None,
        output_names: Sequence[str] | None = None,
        dynamic_axes: Mapping[str, Any] | None = None,
        *,
        classes: Sequence[str] | None = None,
        **settings: Any,
    ) -> Self:
        """The graph that `module` runs on `args` in evaluation mode, and a copy of its weights.

        The first arguments are those of `onnx.trace`, and other keywords are settings. Images get
        the size of those in `args`, even if the network could take any.
        """
        given = Settings.parse(settings)
        body = onnx.trace(module, args, input_names, output_names, dynamic_axes)
        rule = Preparation.of(dataclasses.replace(given, resize=None), body.inputs)
        if rule and rule.size is None:
            shape = flatten(args)[0][0].shape
            given = given.filled(size=shape[2:] if rule.layout == "nchw" else shape[1:3])
        return cls(given, body, classes)

    @classmethod
    def load(cls, path: str | Path, device: str | Device = "auto") -> Self:
        """Read a run, a model file or an .onnx file."""
        if Path(path).suffix.lower() != ".onnx":
            return super().load(path, device)
        model = cls._from_onnx(Path(path), {})
        model.network.to(device)
        return model

    @classmethod
    def _from_onnx(cls, path: Path, given: Mapping[str, Any]) -> Self:
        body = onnx.load(path)
        settings, classes, mean_image, unknown = with_note(given, path)
        return cls(settings, body, classes, mean_image, unknown=unknown)

    def _predict(self, examples: Any, settings: Settings) -> list[Answer]:
        model = self._ready_for(settings)
        return [model._meaning.answer(x, settings.top_k) for x in model._outputs(examples)]

    def _outputs(self, examples: Any) -> Iterator[Outputs]:
        return self._runner.outputs(self._sampler.samples_of(examples))

    def _predict_files(self, files: Files, settings: Settings) -> Predictions:
        model = self._ready_for(settings)
        sampler = model._sampler
        parts = sampler.read(files, settings, None, labelled=False)
        each = list(model._runner.outputs(chain.from_iterable(map(sampler.samples_in, parts))))
        names = [name for part in parts for name in sampler.names_in(part)]
        return model._meaning.predictions(names, each, settings.top_k)

    def _evaluate(self, files: Files, settings: Settings) -> Scores:
        model = self._ready_for(settings)
        return model._score(model._sampler.read(files, settings, "test", labelled=True), settings)

    def _score(self, parts: Sequence[Part], settings: Settings) -> Scores:
        each = self._runner.outputs(chain.from_iterable(map(self._sampler.samples_in, parts)))
        return scoring.score(self._meaning, parts, each, settings.top_k)

    def _ready_for(self, settings: Settings) -> Self:
        """This model, or one with the same body if `settings` change how it is used."""
        self._warn_if_untrained()
        is_same = all(getattr(settings, x) == getattr(self.settings, x) for x in _BUILT_IN)
        return self if is_same else self._with(settings, self.body, self.classes)

    def _warn_if_untrained(self) -> None:
        if self._untrained or not self._is_trained:
            layers = f" for {', '.join(map(repr, self._untrained))}" if self._untrained else ""
            warnings.warn(
                f"this network was imported without weights{layers}, so its answers are random; "
                "import it together with them, or train it",
                stacklevel=4,
            )

    def _with(
        self, settings: Settings, body: Body, classes: Sequence[str] | None, settles: bool = False
    ) -> Self:
        changed = {k: x for k, x in vars(settings).items() if x != getattr(self.settings, k)}
        return type(self)(
            settings,
            body,
            classes,
            self.network.mean_image,
            is_trained=self._is_trained,
            untrained=self._untrained,
            lesson=self._lesson,
            unknown=() if settles else still_unknown(self._unknown, changed),
        )

    def _example(self) -> Example:
        rule, forms = self.network.preparation, {}
        for port in self._ports.inputs:
            if port.shape is None:
                raise ValueError(f"the input {described(port)} does not declare its axes")
            axes = [f"{port.name}_{n}" if x is None else x for n, x in enumerate(port.shape)]
            forms[port.name] = float32 if port.dtype is None else from_numpy(port.dtype), axes
        example = Example.of(self.body, forms, [port.name for port in self._ports.outputs])
        if rule:
            ((name, small),) = example.inputs.items()
            frames = zeros(len(small), rule.channels, *(rule.size or (_EXAMPLE_SIDE,) * 2))
            example.inputs[name] = rule.numbers(frames, None)
        return example

    def _exported(self) -> Example:
        """With the value that answers, even if that is no output of the body."""
        if isinstance(self.body, OnnxNet):
            return Example(self._with_output(self.body, self._meaning.output), {}, {}, [])
        example = self._example()
        names = list(dict.fromkeys([*example.output_names, self._meaning.output]))
        module = WithForward(self.body, lambda *inputs: self.body(*inputs, outputs=names))
        return example._replace(module=module, output_names=names)

    @no_grad()
    def _with_output(self, body: OnnxNet, name: str) -> OnnxNet:
        if name in [port.name for port in body.outputs]:
            return body
        device = next((x.device for x in body.state_dict().values()), "cpu")
        value = body(*(x.to(device) for x in self._example().inputs.values()), outputs=name)
        port = Port(name, value.dtype.numpy, (None,) * value.ndim)
        return OnnxNet(dataclasses.replace(body.graph, outputs=[*body.outputs, port]))

    def _note(self) -> dict[str, Any]:
        settings = self.settings
        if settings.output:  # which becomes an output, and so might then look like classes
            settings = settings.filled(classify=self._meaning.has_classes)
        noted = Noted(settings, self.classes, self.network.mean_image, self._unknown)
        scores = "probabilities" if self._meaning.gives_probabilities else "logits"
        return noted.to_json() | {
            "batched": self._sampler.is_batched,
            "output": self._meaning.output,
            "scores": scores if self._meaning.has_classes else None,
        }

    def _describe(self) -> dict[str, Any]:
        mean = self.network.mean_image
        rare = {"unknown": self._unknown, "untrained": self._untrained}
        return {
            "kind": "OnnxNet" if isinstance(self.body, OnnxNet) else "FeedForwardNet",
            "network": self.body.to_config(),
            "classes": self.classes,
            "mean_image": None if mean is None else mean.shape,
            "is_trained": self._is_trained,
            "lesson": self._lesson.to_json(),
        } | {key: names for key, names in rare.items() if names}

    @classmethod
    def _rebuild(cls, settings: Settings, metadata: Mapping[str, Any]) -> Self:
        """Any files that the settings name are forgotten, so that a model cannot have them read."""
        kind, config, shape = metadata["kind"], metadata["network"], metadata["mean_image"]
        if kind not in ("OnnxNet", "FeedForwardNet"):
            raise ValueError(f"its network is of the unknown kind {kind!r}")
        body = OnnxNet.from_config(config) if kind == "OnnxNet" else FeedForwardNet(**config)
        return cls(
            dataclasses.replace(settings, labels=None, mean_image=None),
            body,
            metadata["classes"],
            None if shape is None else zeros(shape),
            is_trained=bool(metadata["is_trained"]),
            untrained=list(map(str, metadata.get("untrained", ()))),
            lesson=Lesson.from_json(metadata["lesson"]),
            unknown=still_unknown(metadata.get("unknown", ()), {}),
        )
