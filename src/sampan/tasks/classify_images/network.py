"""A zoo network that reads pixels as they are stored."""

from __future__ import annotations

import difflib

from sampan import nn
from sampan.core.tensor import Tensor
from sampan.nn.utils import layer_outputs
from sampan.zoo import ImageNetwork, Preprocessing

LAST_FEATURES = "embedding"  # in any network, a name for the layer that feeds the head

_MOST_LISTED = 40


class Normalised(nn.Module):
    """Takes uint8 (batch, channels, size, size), so that a compiled step does the conversion."""

    def __init__(self, body: ImageNetwork, preprocessing: Preprocessing) -> None:
        self.body = body
        self.preprocessing = preprocessing

    def forward(self, pixels: Tensor, layer: str = "") -> Tensor:
        """The logits, or the output of a `layer` of the body."""
        images = self.preprocessing.normalize(pixels)
        output: Tensor = (
            layer_outputs(self.body, layer, images)[layer] if layer else self.body(images)
        )
        return output

    def head(self) -> nn.Module:
        return self.body.get_submodule(self.body.head_name)

    def layer_called(self, name: str) -> str:
        """An error lists the outer layers, and those inside the ones that `name` has right."""
        if name == LAST_FEATURES:
            return self.body.feature_name
        names = [each for each, _ in self.body.named_modules() if each]
        if name in names:
            return name
        near = [x for x in names if "." not in x or name.startswith(x.rpartition(".")[0] + ".")]
        listed = names if len(names) <= _MOST_LISTED else near
        inner = [x for x in names if x not in listed]
        examples = difflib.get_close_matches(name, inner, n=1) or inner[:1]
        more = f"; and layers inside them, such as {examples[0]}" if examples else ""
        raise ValueError(
            f"there is no layer {name!r}; there are: {LAST_FEATURES}, {', '.join(listed)}{more}"
        )
