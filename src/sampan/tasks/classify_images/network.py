"""The network, which reads pixels as they are stored: new or adapted, and how it is optimised."""

from __future__ import annotations

import dataclasses
import difflib
from statistics import fmean
from typing import Any

from sampan import nn
from sampan.core.tensor import Tensor
from sampan.nn.parameter import uninitialized
from sampan.nn.utils import layer_outputs
from sampan.optim import SGD, AdamW, Optimizer
from sampan.tasks.classify_images.settings import Settings, Survey
from sampan.tasks.task import carry_over
from sampan.zoo import ImageNetwork, Preprocessing, image_network

LAST_FEATURES = "embedding"  # in any network, a name for the layer that feeds the head

_MOST_LISTED = 40
_HEAD_HASTE = 10  # a trained network's head learns at this many times the body's rate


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

    def freeze_body(self) -> None:
        self.train()  # so that the Trainer leaves the body, and its statistics, as they are
        self.body.requires_grad_(False).eval()
        self.head().requires_grad_()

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


def new_network(settings: Settings, survey: Survey, classes: int) -> Normalised:
    assert settings.size is not None
    mean, std = ((fmean(x),) if settings.grey else x for x in (survey.mean, survey.std))
    rule = Preprocessing(settings.size, mean=mean, std=std)
    return Normalised(image_network(str(settings.model), classes, len(mean), rule.size), rule)


def adapted_network(
    settings: Settings, source: Normalised, architecture: str, classes: int
) -> Normalised:
    """A copy with a head for so many `classes`, which is new or else the old one grown."""
    rule = source.preprocessing
    rule = dataclasses.replace(rule, size=settings.size or rule.size)
    with uninitialized():
        body = image_network(architecture, source.body.num_classes, len(rule.mean), rule.size)
    body.load_state_dict(source.body.state_dict())
    body.replace_head(classes)
    network = Normalised(body, rule)
    if not settings.new_head:
        carry_over(source.head(), network.head())
    return network


def optimizer_for(network: Normalised, settings: Settings, is_new: bool) -> Optimizer:
    """Trained weights get AdamW, whose steps do not depend on the scale of their gradients."""
    lr, decay = settings.lr or 0.0, settings.weight_decay or 0.0
    if is_new:
        return SGD(network.parameters(), lr, momentum=0.9, weight_decay=decay, nesterov=True)
    head = list(network.head().parameters())
    groups: list[dict[str, Any]] = [{"params": head, "lr": lr * _HEAD_HASTE}]
    if not settings.freeze:
        known = set(head)
        groups.insert(0, {"params": [x for x in network.parameters() if x not in known]})
    return AdamW(groups, lr, weight_decay=decay)
