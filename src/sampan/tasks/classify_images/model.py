"""An image classifier as its users meet it."""

from __future__ import annotations

import dataclasses
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from itertools import islice
from pathlib import Path
from statistics import fmean
from typing import TYPE_CHECKING, Any, NamedTuple, Self, cast

import numpy as np

from sampan.core.device import Device
from sampan.core.jit.compile import repeatable
from sampan.data import Images
from sampan.data.files import Files
from sampan.data.images.working import default_workers, mapped, with_progress
from sampan.distributed import world
from sampan.ir.dtypes import uint8
from sampan.ir.node import Array
from sampan.tasks.class_scores import require_distinct, score_rankings
from sampan.tasks.classify_images import answers
from sampan.tasks.classify_images.answers import Outcome
from sampan.tasks.classify_images.confusion import ConfusionPicture
from sampan.tasks.classify_images.framing import Framing
from sampan.tasks.classify_images.inputs import Picture, name_of, opened, true_labels
from sampan.tasks.classify_images.network import LAST_FEATURES, Normalised
from sampan.tasks.classify_images.settings import Settings
from sampan.tasks.distribution import in_turns
from sampan.tasks.example import Example
from sampan.tasks.images import HOW_TO_SKIP, feature_predictions, read
from sampan.tasks.model import Answer, Scores, TaskModel, is_published, require_several
from sampan.tasks.predictions import Predictions
from sampan.training.trainer import StaticTrainer
from sampan.zoo import Preprocessing, image_network, pretrained_network

if TYPE_CHECKING:
    from PIL.Image import Image

_PIXELS_A_BATCH = 1 << 19  # ten images of 224 x 224
_LARGEST_BATCH = 100


class _Album(NamedTuple):
    """Images that are opened by their position."""

    names: Sequence[str]
    image: Callable[[int], Image]


class ImageClassifier(TaskModel[Settings]):
    """Labels images with its `classes`.

    An example is a path, a file's bytes, an open file, a PIL image or an array of pixels. Its
    answer has a "label", and the "probabilities" of the `top_k` likeliest classes.
    """

    task = "classify-images"
    _settings_type = Settings

    network: Normalised

    def __init__(
        self, settings: Settings, architecture: str, network: Normalised, classes: Sequence[str]
    ) -> None:
        require_distinct(classes)
        self.settings = settings
        self.architecture = architecture
        self.network = network.eval()
        self.classes = tuple(classes)
        self._framing = Framing(network.preprocessing, whole=settings.crop == "whole")
        self._runner = StaticTrainer(network)

    @classmethod
    def load(cls, path: str | Path, device: str | Device = "auto") -> Self:
        """Read a run or a model file, or a published network by its hub id or its folder."""
        if not is_published(path):
            return super().load(path, device)
        body, architecture, rule, classes = pretrained_network(path)
        settings = Settings(
            model=str(path), size=rule.size, grey=len(rule.mean) == 1, crop="centre", flip=True
        )
        return cls(settings, architecture, Normalised(body, rule).to(device), classes)

    @repeatable()
    def features(
        self, images: Iterable[Picture], layer: str = LAST_FEATURES, **overrides: Any
    ) -> Array:
        """A layer's output, with a row for each image. By default it is what the head reads."""
        require_several(images)
        return self._features(self._album_of(images), layer, self.settings.for_use(overrides))

    def _predict(self, examples: Iterable[Picture], settings: Settings) -> list[Answer]:
        settings.refuse("layer", "is not for predict in Python; call features")
        return self._answers(self._album_of(examples), settings)

    def _predict_files(self, files: Files, settings: Settings) -> Predictions:
        settings.refuse("confusion", "is for evaluate, as it needs labels")
        images = read(files, settings, None, labelled=False)
        album = self._album_in(images)
        if settings.layer is None:
            return answers.label_predictions(images.names, self._answers(album, settings))
        features = self._features(album, settings.layer, settings)
        return feature_predictions(images.names, features)

    def _evaluate(self, files: Files, settings: Settings) -> Scores:
        settings.refuse("layer", "is for predict")
        picture = ConfusionPicture(settings.confusion) if settings.confusion else None
        return self._score(read(files, settings, "test", labelled=True), settings, picture)

    def _answers(self, album: _Album, settings: Settings) -> list[Answer]:
        outcomes = self._log_probabilities(album, settings)
        return [answers.answer(outcome, self.classes, settings.top_k) for outcome in outcomes]

    def _features(self, album: _Album, layer: str, settings: Settings) -> Array:
        outputs = self._outputs(album, settings, self.network.layer_called(layer))
        return answers.stacked([x if isinstance(x, ValueError) else x.mean(0) for x in outputs])

    def _score(
        self, images: Images, settings: Settings, picture: ConfusionPicture | None
    ) -> Scores:
        """A class that the model lacks is an error in every score but the loss, which omits it."""
        numbers = {name: number for number, name in enumerate(self.classes)}
        labels = true_labels(images, self.classes)
        album = self._album_in(images)

        def judged(positions: range) -> list[tuple[list[int], float] | None]:
            """Each readable image's likeliest classes, and its loss."""
            part = _Album([album.names[x] for x in positions], lambda n: album.image(positions[n]))
            outcomes = zip(positions, self._log_probabilities(part, settings), strict=True)
            return [
                None
                if isinstance(x, ValueError)
                else (answers.ranking(x, settings.top_k), -float(x[numbers.get(labels[n], 0)]))
                for n, x in outcomes
            ]

        verdicts = zip(labels, in_turns(len(labels), judged), strict=True)
        scored = [(label, x[0], x[1]) for label, x in verdicts if x]
        true = [label for label, _, _ in scored]
        ranked = [[self.classes[n] for n in top] for _, top, _ in scored]
        losses = [loss for label, _, loss in scored if label in numbers]
        if not losses:
            raise ValueError("no image of the model's classes can be read")
        if picture and not world().rank:
            picture.draw([top[0] for top in ranked], true)
        return {
            "loss": fmean(losses),
            **score_rankings(ranked, true, settings.top_k, len(self.classes)),
            "unseen": len(true) - len(losses),
            "skipped": len(labels) - len(true),
        }

    def _log_probabilities(self, album: _Album, settings: Settings) -> Iterator[Outcome]:
        """Of the mean of the views' probabilities."""
        for logits in self._outputs(album, settings, ""):
            if isinstance(logits, ValueError):
                yield logits
                continue
            shifted = logits.astype(np.float64) - logits.max(1, keepdims=True)
            each = shifted - np.log(np.exp(shifted).sum(1, keepdims=True))
            yield np.logaddexp.reduce(each) - np.log(len(each))

    def _outputs(self, album: _Album, settings: Settings, layer: str) -> Iterator[Outcome]:
        """For each image in order, the network's outputs as (views, ...), or why it was skipped."""
        views = (10 if settings.flip else 5) if settings.ten_crop else 1
        rows = min(_PIXELS_A_BATCH // self.network.preprocessing.size**2, _LARGEST_BATCH)

        def framed(position: int) -> Outcome:
            try:
                return self._framing.views(album.image(position), views)
            except ValueError as error:
                if settings.skip_unreadable:
                    return error
                raise ValueError(f"{error}; {HOW_TO_SKIP}") from None

        skipped: list[ValueError] = []
        with closing(mapped(framed, range(len(album.names)), default_workers())) as loaded:
            counted = with_progress(loaded, len(album.names), "classifying")
            while group := list(islice(counted, max(rows // views, 1))):
                skipped += [x for x in group if isinstance(x, ValueError)]
                outputs = self._forward([x for x in group if not isinstance(x, ValueError)], layer)
                yield from (x if isinstance(x, ValueError) else next(outputs) for x in group)
        if skipped:
            warnings.warn(
                f"skipped {len(skipped):,} of {len(album.names):,} images as unreadable: "
                f"{skipped[0]}{'; ...' * (len(skipped) > 1)}",
                stacklevel=2,
            )

    def _forward(self, framed: Sequence[Array], layer: str) -> Iterator[Array]:
        pixels = np.ascontiguousarray(np.concatenate(framed))
        (output,) = self._runner.predict([(pixels, layer)])
        values = output.numpy()
        if not np.isfinite(values).all():
            raise FloatingPointError(
                "the network's outputs are not finite; its weights, mean or std are damaged"
            )
        yield from np.split(values, len(framed))

    def _album_in(self, images: Images) -> _Album:
        images = dataclasses.replace(images, channels=self._framing.channels)
        return _Album(images.names, images.reduced(self._framing.detail, cache=False).image)

    def _album_of(self, pictures: Iterable[Picture]) -> _Album:
        if isinstance(pictures, Images):
            return self._album_in(pictures)
        if getattr(pictures, "ndim", 0) == 2:
            raise TypeError("expected a list of examples; put a single one in brackets")
        if getattr(pictures, "ndim", 0) == 3 and 3 in cast(Array, pictures).shape[::2]:
            raise TypeError(
                "an array of this shape may be one colour image or several grey ones; "
                "give a list of examples"
            )
        listed, framing = list(pictures), self._framing
        grey = framing.channels == 1
        names = [name_of(picture, number) for number, picture in enumerate(listed, 1)]
        return _Album(names, lambda n: opened(listed[n], names[n], grey, framing.detail))

    def _example(self) -> Example:
        rule = self.network.preprocessing
        pixels = uint8, ("batch", len(rule.mean), rule.size, rule.size)
        return Example.of(self.network, {"pixels": pixels}, ["logits"])

    def _describe(self) -> dict[str, Any]:
        rule = dataclasses.asdict(self.network.preprocessing)
        return {"architecture": self.architecture, "classes": self.classes, "preprocessing": rule}

    @classmethod
    def _rebuild(cls, settings: Settings, metadata: Mapping[str, Any]) -> Self:
        architecture, classes = metadata["architecture"], metadata["classes"]
        values = metadata["preprocessing"]
        rule = Preprocessing(**{**values, "mean": (*values["mean"],), "std": (*values["std"],)})
        body = image_network(architecture, len(classes), len(rule.mean), rule.size)
        return cls(settings, architecture, Normalised(body, rule), classes)
