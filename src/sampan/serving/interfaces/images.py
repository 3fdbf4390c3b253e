"""The tasks that read images. An image is a file's bytes, and never a path or an address."""

from __future__ import annotations

import base64
import io
from typing import Annotated, Any

from PIL import Image
from pydantic import AfterValidator, BaseModel, WithJsonSchema

from sampan.data.images.decoding import count_pixels
from sampan.serving import limits
from sampan.serving.interfaces.base import Control, Figure, Interface, Labelled, M, TopK
from sampan.serving.limits import require_at_most
from sampan.tasks.classify_images import ImageClassifier
from sampan.tasks.images import HOW_TO_SKIP
from sampan.tasks.rbm import RBMModel

IMAGE_SCHEMA = {"type": "string", "contentEncoding": "base64", "description": "An image file"}


def from_base64(text: str) -> bytes:
    """Line breaks are allowed, since the `base64` command writes them."""
    try:
        return base64.b64decode(text.replace("\n", "").replace("\r", ""), validate=True)
    except ValueError:
        raise ValueError("an image must be its file in base64, not a path or a URL") from None


def blank_image(side: int) -> str:
    file = io.BytesIO()
    Image.new("L", (side, side), 128).save(file, "PNG")
    return base64.b64encode(file.getvalue()).decode()


def pixels_in(inputs: list[Any]) -> int:
    """Of the inputs that are image files, by their headers."""
    numbered = enumerate(inputs, 1)
    return sum(count_pixels(x, f"image {n}") for n, x in numbered if isinstance(x, bytes))


class Features(BaseModel):
    features: list[Figure]


class _OfImages(Interface[M]):
    input_type: Any = Annotated[str, AfterValidator(from_base64), WithJsonSchema(IMAGE_SCHEMA)]
    form = (Control("image", "image"),)

    def sample(self, length: int) -> str:
        return blank_image(8)

    def check(self, inputs: list[Any], **options: Any) -> list[Any]:
        require_at_most(limits.MAX_PIXELS, pixels_in(inputs), "pixels")
        return inputs

    def warm_up(self) -> None:
        for count in (1, 2, 3):
            self.rehearse({"inputs": [self.example] * count})


class Classifying(_OfImages[ImageClassifier]):
    output_type = Labelled
    labels_images = True

    def __init__(self, model: ImageClassifier) -> None:
        super().__init__(model)
        self.options = {"top_k": (TopK, model.settings.top_k)}

    def answer(self, inputs: list[Any], **options: Any) -> list[dict[str, Any]]:
        try:
            return self.model.predict(inputs, **options)
        except ValueError as error:  # without advice that a client cannot follow
            raise ValueError(str(error).removesuffix(f"; {HOW_TO_SKIP}")) from None


class Encoding(_OfImages[RBMModel]):
    output_type = Features
