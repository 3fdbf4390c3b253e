"""What an exported ONNX file notes about using its network, so that importing it loses nothing."""

from __future__ import annotations

import json
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from sampan.formats.onnx.refusals import read_file
from sampan.tasks.network.settings import Settings
from sampan.zoo import Preprocessing

_KEY = "sampan"
_MESSAGES = {"ModelProto": "14 metadata_props Entry[]", "Entry": "1 key string, 2 value string"}
_BEGINNINGS = (b'{"task": "network", ', b'{"task": "classify-images", ')


def note_of(settings: Settings, classes: Sequence[str] | None, has_mean: bool) -> dict[str, Any]:
    """A mean image is too large for it."""
    use = settings._about("use")
    return {"task": "network", "settings": use, "classes": classes, "mean_image": has_mean}


def with_note(given: Mapping[str, Any], path: Path) -> tuple[Settings, list[str] | None]:
    """The settings, with those that were not given from the file's note; and the classes."""
    from sampan.formats.messages import Schema  # which needs protobuf

    content = read_file(path)
    if not any(x in content for x in _BEGINNINGS):  # which spares parsing any other file twice
        return Settings.parse(given), None
    entries = Schema(_MESSAGES).from_bytes("ModelProto", content, path).metadata_props
    texts = [entry.value for entry in entries if entry.key == _KEY]
    if not texts:
        return Settings.parse(given), None
    try:
        note = json.loads(texts[0])
        if note["task"] == "classify-images":
            note = _of_classifier(note)
        noted = {x: note["settings"][x] for x in Settings()._about("use") if x in note["settings"]}
        Settings.parse(noted)
        classes, has_mean = note["classes"] and list(note["classes"]), note["mean_image"]
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
        raise ValueError(f"{path}: the metadata {_KEY!r} is damaged: {error}") from None
    if has_mean and not given.get("mean_image"):
        warnings.warn(
            f"{path} is fed images less a mean image, which it does not hold; "
            "import it together with that",
            stacklevel=3,
        )
    return Settings.parse({**noted, **given}), classes


def _of_classifier(note: Mapping[str, Any]) -> dict[str, Any]:
    """The graph of a `classify-images` model normalises its pixels, so only the frame is left."""
    rule, crop = Preprocessing(**note["preprocessing"]), note["settings"]["crop"]
    resize = None if crop == "whole" else rule.shorter
    settings = Settings(
        resize=resize, interpolation=rule.interpolation, top_k=note["settings"]["top_k"]
    )
    return note_of(settings, note["classes"], has_mean=False)
