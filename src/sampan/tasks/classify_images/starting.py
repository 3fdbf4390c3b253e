"""The model that training starts from: new, published, or an earlier run's."""

from __future__ import annotations

import dataclasses
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

from sampan.nn.parameter import uninitialized
from sampan.tasks.classify_images import defaults
from sampan.tasks.classify_images.defaults import Survey
from sampan.tasks.classify_images.inputs import count_through
from sampan.tasks.classify_images.model import ImageClassifier
from sampan.tasks.classify_images.network import Normalised
from sampan.tasks.classify_images.settings import Settings
from sampan.tasks.continuing import carry_over, settings_and_earlier
from sampan.tasks.model import is_published
from sampan.zoo import IMAGE_NETWORKS, Preprocessing, image_network


def settings_and_source(overrides: Mapping[str, Any]) -> tuple[Settings, ImageClassifier | None]:
    """The settings as given or inherited, and the trained model that "model" names, if any."""
    named = overrides.get("model")
    if isinstance(named, str | Path) and named not in IMAGE_NETWORKS and is_published(named):
        given, published = Settings.parse(overrides), ImageClassifier.load(named, "cpu")
        own = published.settings
        if given.grey not in (None, own.grey):
            raise ValueError(f"grey cannot change from the published network's, {own.grey}")
        frame = {"size": own.size, "grey": own.grey, "crop": own.crop}
        return given.filled(new_head=True, **frame), published
    given, earlier = settings_and_earlier(ImageClassifier, overrides)
    if earlier:
        flip = earlier.settings.flip
        return given.filled(new_head=False, freeze=False, flip=flip), earlier
    if given.model not in (None, *IMAGE_NETWORKS):
        raise ValueError(f"there is no run or published network in {given.model}")
    for name in ("freeze", "new_head"):
        if getattr(given, name):
            given.refuse(name, "needs trained weights; name a run or a hub id with --model")
    return given, None


def new_model(given: Settings, survey: Survey, classes: Sequence[str]) -> ImageClassifier:
    settings = defaults.for_new_network(given, survey)
    architecture = str(settings.model)
    assert settings.size is not None
    mean, std = ((fmean(x),) if settings.grey else x for x in (survey.mean, survey.std))
    rule = Preprocessing(settings.size, mean=mean, std=std)
    body = image_network(architecture, len(classes), len(mean), settings.size)
    settings = defaults.for_training(settings, survey, body, is_new=True)
    return ImageClassifier(settings, architecture, Normalised(body, rule), classes)


def adapted_model(
    given: Settings, survey: Survey, classes: Sequence[str], source: ImageClassifier
) -> ImageClassifier:
    """With a new head for `classes`, or with those that are new added to the old one."""
    rule = source.network.preprocessing
    rule = dataclasses.replace(rule, size=given.size or rule.size)
    with uninitialized():
        body = image_network(source.architecture, len(source.classes), len(rule.mean), rule.size)
    body.load_state_dict(source.network.body.state_dict())
    if not given.new_head:
        if count_through(classes, source.classes):
            warnings.warn(
                f"the label {classes[0]} becomes a new class; if it stands for the model's "
                f"{source.classes[int(classes[0])]!r}, label the images by name",
                stacklevel=3,
            )
        classes = list(dict.fromkeys([*source.classes, *classes]))
    body.replace_head(len(classes))
    network = Normalised(body, rule)
    if not given.new_head:
        carry_over(source.network.head(), network.head())
    settings = defaults.for_training(given, survey, body, is_new=False)
    return ImageClassifier(settings, source.architecture, network, classes)
