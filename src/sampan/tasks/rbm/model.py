"""A restricted Boltzmann machine as its users meet it, with the shape of its images."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Self

import numpy as np

from sampan.core.autograd import no_grad
from sampan.core.jit.compile import compile, repeatable
from sampan.core.tensor import Tensor
from sampan.core.tensor.creation import tensor
from sampan.data.files import Files
from sampan.data.images.pixels import as_pixels
from sampan.ir.dtypes import uint8
from sampan.ir.node import Array
from sampan.tasks.classify_images.inputs import Picture, name_of, opened
from sampan.tasks.example import Example, WithForward
from sampan.tasks.images import decoding, feature_predictions, read, usable
from sampan.tasks.model import Answer, Scores, TaskModel, require_several
from sampan.tasks.predictions import Predictions
from sampan.tasks.rbm.network import Reconstruction
from sampan.tasks.rbm.reading import Batches, Shape
from sampan.tasks.rbm.settings import Settings


class RBMModel(TaskModel[Settings]):
    """Turns images into the probabilities of its hidden units.

    An example is an image, as for `ImageClassifier`. Its answer has those as "features".
    """

    task = "rbm"
    _settings_type = Settings
    network: Reconstruction

    def __init__(self, settings: Settings, shape: Shape) -> None:
        self.settings = settings
        self.shape = shape
        self.network = Reconstruction(math.prod(shape), settings.hidden, settings.gibbs_steps)
        self.network.eval()
        self._errors = compile(self.network.forward, static=True)
        self._hidden = compile(self.network.hidden, static=True)

    @no_grad()
    @repeatable()
    def features(self, images: Iterable[Picture]) -> Array:
        """The answers as one array, with a row for each image."""
        require_several(images)
        shape, pixels = self.shape, []
        for number, picture in enumerate(images, 1):
            name, is_grey = name_of(picture, number), shape.channels == 1
            image = opened(picture, name, is_grey, max(shape.width, shape.height))
            pixels.append(as_pixels(shape.fit(image.convert("L" if is_grey else "RGB"))))
        if not pixels:
            return np.zeros((0, self.settings.hidden), np.float32)
        return self._hidden(tensor(np.stack(pixels))).numpy()

    def _predict(self, examples: Iterable[Picture], settings: Settings) -> list[Answer]:
        return [{"features": row} for row in self.features(examples).tolist()]

    def _evaluate(self, files: Files, settings: Settings) -> Scores:
        images = read(files, settings, "test", labelled=False)
        kept = usable(images, settings)
        with decoding():
            scores = self._scores(Batches(kept, self.shape, settings))
        return scores | {"skipped": len(images) - len(kept)}

    def _scores(self, batches: Batches) -> Scores:
        errors = _joined(self._errors, batches)
        return {
            "reconstruction_error": float(errors.mean(dtype=np.float64)),
            "examples": len(errors),
        }

    def _predict_files(self, files: Files, settings: Settings) -> Predictions:
        """An image that is skipped keeps its row, which is all NaN."""
        images = read(files, settings, None, labelled=False)
        kept = usable(images, settings)
        hidden = np.full((len(images), settings.hidden), np.nan, np.float32)
        is_kept = list(map(set(kept.names).__contains__, images.names))
        with decoding():
            hidden[is_kept] = _joined(self._hidden, Batches(kept, self.shape, settings))
        return feature_predictions(images.names, hidden)

    def _example(self) -> Example:
        network = WithForward(self.network, self.network.hidden)
        return Example.of(network, {"pixels": (uint8, ("batch", *self.shape))}, ["hidden"])

    def _describe(self) -> dict[str, Any]:
        return {"shape": self.shape._asdict()}

    @classmethod
    def _rebuild(cls, settings: Settings, metadata: Mapping[str, Any]) -> Self:
        shape = Shape(**metadata["shape"])
        if shape.channels not in (1, 3) or not all(type(x) is int and x > 0 for x in shape):
            raise ValueError(f"its images cannot have the shape {tuple(shape)}")
        return cls(settings, shape)


@no_grad()
def _joined(function: Callable[[Tensor], Tensor], batches: Batches) -> Array:
    return np.concatenate([function(pixels).numpy() for pixels, _ in batches])
