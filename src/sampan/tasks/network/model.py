"""An imported or traced network as its users meet it: a reader, a body and a head."""

from __future__ import annotations

import contextlib
import math
import sys
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Annotated, Any, NamedTuple, Self, TypeVar

import numpy as np
from pydantic import AfterValidator, BaseModel, WithJsonSchema

from sampan.core.autograd import no_grad
from sampan.core.device import Device
from sampan.core.tensor import Tensor
from sampan.core.tensor.creation import zeros
from sampan.core.trees import flatten
from sampan.data import Images, Loader
from sampan.data.files import Files
from sampan.data.images.folders import Split
from sampan.formats import onnx
from sampan.formats.onnx import OnnxNet
from sampan.formats.onnx.network import net_of
from sampan.ir.node import Array
from sampan.nn import Module
from sampan.nn.net.interface import GraphNet, Port, Shape, graph_of
from sampan.tasks import bodies
from sampan.tasks.classes import count_through, require_distinct
from sampan.tasks.holdout import Learnt, Splitter
from sampan.tasks.images import (
    IMAGE_SCHEMA,
    MAX_REQUEST_PIXELS,
    blank_image,
    from_base64,
    image_pairs,
    pixels_in,
)
from sampan.tasks.interface import (
    EXAMPLE_LENGTH,
    MAX_VALUES,
    Checked,
    Control,
    Figure,
    Interface,
    TopK,
    by_shape,
    json_control,
    nested_schema,
    padded_shape,
    record,
    require_at_most,
    require_sendable,
    require_short,
)
from sampan.tasks.model_files import format_of
from sampan.tasks.network.body import Outputs, Ports, Runner
from sampan.tasks.network.head import AccuracyOfFirst, Head, TrainingLoss, classes_in
from sampan.tasks.network.prepared import Prepared, filled_from, image_input
from sampan.tasks.network.reader import Arrays, Part, Reader, joined
from sampan.tasks.network.settings import (
    OF_IMAGES,
    OF_SCALING,
    Note,
    Settings,
    Source,
    read_labels,
    read_mean_image,
    still_unknown,
)
from sampan.tasks.network.training import filled_for_training, new_optimizer, with_new_last_layers
from sampan.tasks.predict import Predictions
from sampan.tasks.registry import register
from sampan.tasks.run import train_function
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
    WithForward,
    count_steps,
)
from sampan.training.logs import Record
from sampan.untrusted import within

M = TypeVar("M", bound="NetworkModel")

MAX_ANSWERED = 10_000_000  # numbers in the outputs for one request to the server

_USUAL_SIDE = 224  # of made-up images of any size, which must survive the network's pooling
_BUILT_IN = (*OF_IMAGES, "labels", "mean_image", "output", "classify", "batched")
_SPLITS: dict[Purpose, Split] = {"train": "train", "validate": "valid", "evaluate": "test"}
_EPOCHS, _FEWEST_STEPS = 5, 100


class _Fit(NamedTuple):
    """How a network is to learn from the data at hand."""

    loss: TrainingLoss
    size: int  # of one example's answer
    rows: int  # in a batch
    accumulation: int  # batches in a step
    reads_images: bool


@register
class NetworkModel(TaskModel[Settings, Any]):
    """A `FeedForwardNet` or an `OnnxNet`, its `body`, with the way to read images for it.

    An example is an image (a path, a file's bytes, an open file, a PIL image or uint8 pixels), or
    the input's numbers as an array or lists, or a dict of those by input. In place of the list of
    examples, an array or a dict of arrays is a whole batch. An answer has the "outputs" by name,
    and for classes a "label" and "probabilities".
    """

    task = "network"
    settings_type = Settings
    _has_finite_weights = False
    _takes_columns = True

    network: Prepared
    _fit: _Fit  # of a model that `build` has made

    def __init__(
        self,
        settings: Settings,
        body: GraphNet,
        classes: Sequence[str] | None = None,
        mean_image: Tensor | None = None,
        source: Source | None = None,
    ) -> None:
        """The files that `settings` name are read now, in place of `classes` and `mean_image`."""
        if settings.labels:
            classes = read_labels(settings.labels, settings.encoding)
        if settings.mean_image:
            mean_image = read_mean_image(settings.mean_image)
        require_distinct(classes or ())
        self.body = body
        self.classes = tuple(classes) if classes else None
        self.source = source or Source()
        self.ports = ports = Ports(body)
        rule = image_input(settings, ports.inputs)
        self._outputs = [settings.output] if settings.output else [x.name for x in ports.outputs]
        self.network = Prepared(body, self._outputs, rule, mean_image).eval()
        if rule:
            if not rule.dtype.is_floating_point:
                self.source = replace(self.source, unknown=())
            left_open = {name: getattr(settings, name) for name in self.source.unknown}
            settings = replace(filled_from(settings, rule), **left_open)
        self.settings = replace(settings, labels=None, mean_image=None)

        is_batched = (
            ports.look_batched(bool(rule)) if settings.batched is None else settings.batched
        )
        self._reader = Reader(ports.inputs, rule, is_batched)
        self._runner = Runner(self.network, ports, is_batched, self.source.unknown)
        self._head = Head.of(settings, ports, self.classes, takes_images=bool(rule))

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
        rule = image_input(replace(given, resize=None), body.inputs)
        if rule and rule.size is None:
            shape = flatten(args)[0][0].shape
            given = given.filled(size=shape[2:] if rule.layout == "nchw" else shape[1:3])
        return cls(given, body, classes)

    @classmethod
    def load(cls, path: str | Path, device: str | Device = "auto") -> Self:
        """Read a run, a model file or an .onnx file."""
        if format_of(path) != "ONNX":
            return super().load(path, device)
        model = from_onnx(cls, Path(path), {})
        model.network.to(device)
        return model

    # Training

    @classmethod
    def configure(cls, overrides: Mapping[str, Any]) -> tuple[Settings, Self]:
        named = Settings.parse(overrides).model
        if named is None:
            raise ValueError("name the network to train with --model; `sampan import` makes one")
        earlier = cls.load(named, "cpu")
        settings = earlier.settings.continued(overrides)
        model = earlier._changed(filled_for_training(settings, earlier.source, overrides))
        if not model._reader.is_batched:
            raise ValueError("training needs a network whose first axis counts the examples")
        return model.settings, model

    @classmethod
    def read(
        cls, files: Files, settings: Settings, model: Self | None, purpose: Purpose
    ) -> Data[Any]:
        """One `Part` to train or validate on. Otherwise a list of them, which need not be alike."""
        assert model is not None
        if purpose in ("evaluate", "predict"):
            reader, is_labelled = model._used_with(settings)._reader, purpose == "evaluate"
            return Data(reader.read(files, settings, _SPLITS.get(purpose), is_labelled))
        settings = settings if purpose == "train" else replace(settings, split=None)
        part = joined(model._reader.read(files, settings, _SPLITS[purpose], labelled=True))
        if purpose == "validate" and isinstance(part, Images) != model._fit.reads_images:
            raise ValueError("the training and validation data must both be images, or both arrays")
        return Data(part)

    @classmethod
    def pairs(cls, examples: Part, settings: Settings) -> Iterator[tuple[Any, Any]]:
        if isinstance(examples, Images):
            return image_pairs(examples)
        return zip(examples.rows(), np.asarray(examples.labels), strict=True)

    @classmethod
    def hold_out(cls, examples: Part, settings: Settings, splitter: Splitter) -> Array:
        """The same share of each class."""
        labels = np.asarray(examples.labels)
        are_classes = labels.ndim == 1 and labels.dtype.kind != "f"
        return splitter.choose(settings.held_out, labels.tolist() if are_classes else None)

    @classmethod
    def build(cls, setup: Setup[Settings, Part]) -> Self:
        """The earlier model, with the classes of the data."""
        model: Self = setup.earlier
        settings, source, learnt = setup.settings, model.source, setup.training
        if isinstance(learnt, Arrays) and settings.flip and not source.training.flip:
            raise ValueError("the setting flip is for images, but these are arrays of the inputs")
        if isinstance(learnt, Images) and source.unknown:
            # Training suits the weights to any scaling, so the default one becomes the model's.
            model.source = replace(source, unknown=())
            model = model._changed(settings)
        model, loss, size = model._with_classes_of(learnt)
        if setup.begun.get("kind") == "OnnxNet" and format_of(settings.model or "") == "ONNX":
            # Another release may import the file otherwise than the run began with.
            model = model._changed(model.settings, OnnxNet.from_config(setup.begun["network"]))

        # A network with a fixed batch takes several of them for one step.
        assert settings.batch_size is not None
        rows = model.ports.fixed_batch() or min(settings.batch_size, len(learnt))
        solver = source.training.solver
        accumulation = max(settings.batch_size // rows, 1) * (solver.iter_size if solver else 1)
        model._fit = _Fit(loss, size, rows, accumulation, isinstance(learnt, Images))
        return model

    def batches(self, examples: Part, is_training: bool) -> Loader:
        if (fixed := self.ports.fixed_batch()) and len(examples) < fixed:
            raise ValueError(f"the network takes batches of {fixed}, and there are fewer examples")
        rows = min(self._fit.rows, len(examples))
        targets = self._head.targets(examples, self._fit.size)
        return self._reader.loader(examples, targets, rows, self.settings, is_training)

    def steps(self, batches: Loader) -> int:
        in_epoch = math.ceil(len(batches) / self._fit.accumulation)
        return count_steps(self.settings, in_epoch, _EPOCHS, _FEWEST_STEPS)

    def objective(self, plan: Plan[Part]) -> Objective:
        """Until `finish`, the network gives the values that the loss takes."""
        config, fit = self.source.training, self._fit
        optimizer, scheduler = new_optimizer(self.body, self.settings, config, plan.steps)
        self.source = replace(self.source, is_trained=True, untrained=())
        self.network.outputs = fit.loss.values
        self.network.bytes_are_frames = fit.reads_images  # a network may take bytes itself
        can_compile = getattr(self.body, "can_compile", True)
        return Objective(
            fit.loss,
            optimizer,
            scheduler,
            [AccuracyOfFirst()] * self._head.has_classes,
            config.solver.clip_gradients if config.solver else None,
            options={"accumulation": fit.accumulation, "compile": can_compile},
        )

    def summary(self, plan: Plan[Part]) -> str:
        settings, solver = self.settings, self.source.training.solver
        kind = settings.optimizer or (solver and solver.type)
        return f"{super().summary(plan)}, by {kind} at a rate of {settings.lr:g}"

    def finish(self, validation: Part | None, out: Path, records: Sequence[Record]) -> Scores:
        self.network.outputs = tuple(self._outputs)
        self.network.bytes_are_frames = self.network.preparation is not None
        return super().finish(validation, out, records)

    def _with_classes_of(self, learnt: Part) -> tuple[Self, TrainingLoss, int]:
        """The model, its loss, and how many numbers its answer has."""
        head, answer = self._head, self._first_answer(learnt)
        gives_probabilities = head.has_classes and head.are_probabilities(answer)
        loss = TrainingLoss(head, self.ports, self.source.training.losses, gives_probabilities)
        if not head.has_classes:
            return self, loss, len(answer)
        known, found = head.class_names(len(answer)), classes_in(learnt)
        if set(found) <= set(known) or count_through(found, known):
            return self, loss, len(answer)
        if len(found) < 2:
            raise ValueError(f"every example has the label {found[0]!r}; there must be two classes")
        body = self.body
        if self.source.is_trained or len(found) != len(known):
            body = with_new_last_layers(body, loss.scoring_classes(), len(known), len(found))
            print(f"the last layer starts afresh, for {len(found):,} classes", file=sys.stderr)
        model = self._changed(self.settings, body, found)
        with contextlib.suppress(ValueError):
            if len(model._first_answer(learnt)) == len(found):
                return model, loss, len(found)
        raise ValueError(
            f"the data has {len(found):,} new classes, such as {found[0]!r}, and this network's "
            f"last layer cannot be replaced; label it with the old {len(known):,}, such as "
            f"{known[0]!r}"
        )

    def _first_answer(self, part: Part) -> Array:
        (sample,) = self._reader.samples_in(part[np.arange(1)])
        return self._runner.alone(sample, eagerly=True)[self._head.output].ravel()

    # Scoring and answering

    def score(self, examples: Part | list[Part], settings: Settings) -> Scores:
        parts = examples if isinstance(examples, list) else [examples]
        model = self._used_with(settings)
        return model._head.score(parts, model._outputs_for(parts), settings.top_k)

    def answer(self, inputs: Any, settings: Settings) -> list[Answer]:
        self._warn_if_untrained()
        model = self._used_with(settings)
        each = model._runner.outputs(model._reader.samples_of(inputs))
        return [model._head.answer(outputs, settings.top_k) for outputs in each]

    def answer_files(self, files: Files, settings: Settings) -> Predictions:
        model = self._used_with(settings)
        parts = self.read(files, settings, self, "predict").examples
        names = [name for part in parts for name in part.names]
        return model._head.predictions(names, list(model._outputs_for(parts)), settings.top_k)

    def interface(self) -> Interface:
        self._warn_if_untrained()
        return _Served(self._reader, self._runner, self._head, self.settings.top_k).interface()

    def _outputs_for(self, parts: Iterable[Part]) -> Iterator[Outputs]:
        self._warn_if_untrained()
        return self._runner.outputs(chain.from_iterable(map(self._reader.samples_in, parts)))

    def _warn_if_untrained(self) -> None:
        if (names := self.source.untrained) or not self.source.is_trained:
            layers = f" for {', '.join(map(repr, names))}" if names else ""
            warnings.warn(
                f"this network was imported without weights{layers}, so its answers are random; "
                "import it together with them, or train it",
                stacklevel=4,
            )

    def _used_with(self, settings: Settings) -> Self:
        """This model, or one with the same body if `settings` change how it is used."""
        is_same = all(getattr(settings, x) == getattr(self.settings, x) for x in _BUILT_IN)
        return self if is_same else self._changed(settings)

    def _changed(
        self, settings: Settings, body: GraphNet | None = None, classes: Sequence[str] = ()
    ) -> Self:
        given = {k: x for k, x in vars(settings).items() if x != getattr(self.settings, k)}
        source = replace(self.source, unknown=still_unknown(self.source.unknown, given))
        body, mean_image = self.body if body is None else body, self.network.mean_image
        model = type(self)(settings, body, classes or self.classes, mean_image, source)
        model.learnt = self.learnt
        return model

    # Exporting and storing

    def example(self) -> Example:
        ports = self.ports
        example = bodies.example_of(self.body, ports.inputs, [x.name for x in ports.outputs])
        if rule := self.network.preparation:
            ((name, small),) = example.inputs.items()
            frames = zeros(len(small), rule.channels, *(rule.size or (_USUAL_SIDE,) * 2))
            example.inputs[name] = rule.numbers(frames, None)
        return example

    def _exported(self) -> Example:
        """With the value that answers, even if that is no output of the body."""
        if isinstance(self.body, OnnxNet):
            return bodies.as_it_is(self._with_output(self.body, self._head.output))
        example = self.example()
        names = list(dict.fromkeys([*example.output_names, self._head.output]))
        module = WithForward(self.body, lambda *inputs: self.body(*inputs, outputs=names))
        return example._replace(module=module, output_names=names)

    @no_grad()
    def _with_output(self, body: OnnxNet, name: str) -> OnnxNet:
        if name in [port.name for port in body.outputs]:
            return body
        device = bodies.device_of(body)
        value = body(*(x.to(device) for x in self.example().inputs.values()), outputs=name)
        port = Port(name, value.dtype.numpy, (None,) * value.ndim)
        return OnnxNet(replace(body.graph, outputs=[*body.outputs, port]))

    def _note(self) -> dict[str, Any]:
        settings, head, mean = self.settings, self._head, self.network.mean_image
        if settings.output:  # which becomes an output, and so might then look like classes
            settings = settings.filled(classify=head.has_classes)
        note = Note(
            settings=settings.about("use"),
            classes=list(self.classes) if self.classes else None,
            mean_image=None if mean is None else mean.tolist(),
            unknown=list(self.source.unknown),
        )
        scores = "probabilities" if head.gives_probabilities else "logits"
        return dict(note) | {
            "batched": self._reader.is_batched,
            "output": head.output,
            "scores": scores if head.has_classes else None,
        }

    def describe(self) -> dict[str, Any]:
        mean = self.network.mean_image
        return {
            "kind": graph_of(self.body).kind,
            "network": self.body.to_config(),
            "classes": self.classes,
            "mean_image": None if mean is None else mean.shape,
            **self.source.to_json(),
        }

    @classmethod
    def rebuild(cls, settings: Settings, metadata: Mapping[str, Any]) -> Self:
        """Any files that the settings name are forgotten, so that a model cannot have them read."""
        shape = metadata["mean_image"]
        return cls(
            replace(settings, labels=None, mean_image=None),
            net_of(metadata["kind"], metadata["network"]),
            metadata["classes"],
            None if shape is None else zeros(shape),
            Source.from_json(metadata),
        )


train = train_function(NetworkModel)


def from_onnx(kind: type[M], path: Path, given: Mapping[str, Any]) -> M:
    """As any note in the file says, but with the settings that were `given`."""
    body, note = onnx.load(path), Note.read(path)
    source = Source(unknown=still_unknown(note.unknown if note else OF_SCALING, given))
    if note is None:
        return kind(Settings.parse(given), body, source=source)
    model = kind(
        Settings.parse({**note.settings, **given}), body, note.classes, note.mean(), source
    )
    model.learnt = Learnt(is_partial=True)  # it may be a run's, whose data the note omits
    return model


class _Served(NamedTuple):
    """For the server, an input is an image, or one example's numbers, or those by name."""

    reader: Reader
    runner: Runner
    head: Head
    top_k: int

    def interface(self) -> Interface:
        rule, shapes, has_classes = self.reader.preparation, self._shapes(), self.head.has_classes
        arrays = {name: nested_schema({"type": "number"}, x) for name, x in shapes.items()}
        forms: list[Any] = [{"type": "object", "properties": arrays, "required": list(arrays)}]
        if len(arrays) == 1:
            forms += arrays.values()
        if rule:
            forms.append(IMAGE_SCHEMA)
            form = [Control("image", "image")]
        else:
            require_sendable(sum(math.prod(_sizes(x, 1)) for x in shapes.values()))
            form = [json_control(*x) for x in self._made_up(EXAMPLE_LENGTH).items()]
        read = AfterValidator(lambda x: from_base64(x) if rule and isinstance(x, str) else x)
        labelled = {"label": str, "probabilities": dict[str, Figure]} if has_classes else {}
        return Interface(
            Annotated[Any, read, WithJsonSchema({"anyOf": forms})],
            record("Answer", {"outputs": dict[str, Any], **labelled}, BaseModel),
            self._made_up,
            options={"top_k": (TopK, self.top_k)} if has_classes else {},
            check=self._check,
            predict=self._predict,
            labels_images=has_classes and rule is not None,
            form=form,
            packing="value" if rule else "object",
            takes_any_sample=False,
        )

    def _shapes(self) -> dict[str, Shape | None]:
        return {port.name: self.reader.shape_of_one(port) for port in self.reader.inputs}

    def _made_up(self, length: int) -> Any:
        if rule := self.reader.preparation:
            return blank_image(8 if rule.size else _USUAL_SIDE + length - 1)
        shapes = self._shapes().items()
        return {name: np.ones(_sizes(x, length), int).tolist() for name, x in shapes}

    def _check(self, inputs: list[Any], **options: Any) -> list[Checked]:
        if rule := self.reader.preparation:
            limit = MAX_REQUEST_PIXELS if rule.size else MAX_VALUES
            require_at_most(limit, pixels_in(inputs), "pixels")
        return [
            Checked(x, ()) if isinstance(x, bytes) else self._arrays(x, number)
            for number, x in enumerate(inputs)
        ]

    def _arrays(self, given: Any, number: int) -> Checked:
        with within(f"inputs[{number}]"):
            for value in self.reader.by_name(given).values():
                padded_shape(value)
        arrays, shapes = self.reader.sample(given, number + 1).arrays, self._shapes()
        for array, wanted in zip(arrays, shapes.values(), strict=True):
            axes = zip(array.shape, wanted or [None] * array.ndim, strict=True)
            require_short([size for size, axis in axes if not isinstance(axis, int)])
        return Checked(dict(zip(shapes, arrays, strict=True)), tuple(x.shape for x in arrays))

    def _predict(self, inputs: list[Checked], top_k: int | None = None) -> list[Answer]:
        """Outputs are counted before they become lists, as a small image may get a large one."""
        count = 0

        def predict(examples: list[Any]) -> Iterator[Answer]:
            nonlocal count
            for outputs in self.runner.outputs(self.reader.samples_of(examples)):
                count += sum(x.size for x in outputs.values())
                require_at_most(MAX_ANSWERED, count, "numbers in the answer")
                yield self.head.answer(outputs, top_k or self.top_k)

        return by_shape(predict, inputs)


def _sizes(shape: Shape | None, length: int) -> list[int]:
    """With `length` for the axes that are open."""
    return [x if isinstance(x, int) else length for x in shape or ()]
