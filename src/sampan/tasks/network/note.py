"""What an exported ONNX file notes about using its network, so that importing it loses nothing."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from sampan.core.tensor import Tensor
from sampan.core.tensor.creation import tensor
from sampan.formats.onnx.limits import read_file
from sampan.tasks.network.settings import OF_MEAN, OF_SCALING, Settings, still_unknown
from sampan.zoo import Preprocessing

_KEY = "sampan"
_MESSAGES = {"ModelProto": "14 metadata_props Entry[]", "Entry": "1 key string, 2 value string"}
_BEGINNINGS = (b'{"task": "network", ', b'{"task": "classify-images", ')


class Noted(NamedTuple):
    """How a network is to be fed and read."""

    settings: Settings
    classes: Sequence[str] | None = None
    mean_image: Tensor | None = None
    unknown: Sequence[str] = ()  # settings, of which images need one that nothing has given

    def to_json(self) -> dict[str, Any]:
        return {
            "task": "network",
            "settings": self.settings._about("use"),
            "classes": self.classes,
            "mean_image": None if self.mean_image is None else self.mean_image.tolist(),
            "unknown": self.unknown,
        }


def with_note(given: Mapping[str, Any], path: Path) -> Noted:
    """What the file's note says, but with the settings that were given."""
    from sampan.formats.protobuf import Schema  # which needs protobuf

    content, texts = read_file(path), []
    if any(x in content for x in _BEGINNINGS):  # which spares parsing any other file twice
        entries = Schema(_MESSAGES).from_bytes("ModelProto", content, path).metadata_props
        texts = [entry.value for entry in entries if entry.key == _KEY]
    if not texts:
        return Noted(Settings.parse(given), unknown=still_unknown(OF_SCALING, given))
    try:
        note = json.loads(texts[0])
        if note["task"] == "classify-images":
            note = _of_classifier(note)
        noted = {x: note["settings"][x] for x in Settings()._about("use") if x in note["settings"]}
        Settings.parse(noted)
        classes, mean = note["classes"] and list(note["classes"]), note["mean_image"]
        # The first release noted only that there was a mean image.
        unknown = still_unknown(OF_MEAN if mean is True else note.get("unknown", ()), given)
        image = tensor(np.array(mean, np.float32)) if isinstance(mean, list) else None
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
        raise ValueError(f"{path}: the metadata {_KEY!r} is damaged: {error}") from None
    return Noted(Settings.parse({**noted, **given}), classes, image, unknown)


def _of_classifier(note: Mapping[str, Any]) -> dict[str, Any]:
    """The graph of a `classify-images` model normalises its pixels, so only the frame is left."""
    rule, crop = Preprocessing(**note["preprocessing"]), note["settings"]["crop"]
    resize = None if crop == "whole" else rule.shorter
    settings = Settings(
        resize=resize, interpolation=rule.interpolation, top_k=note["settings"]["top_k"]
    )
    return Noted(settings, note["classes"]).to_json()
