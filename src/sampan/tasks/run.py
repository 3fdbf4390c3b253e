"""A run's directory, and the files in it."""

from __future__ import annotations

import dataclasses
import json
from pathlib import Path

from sampan.tasks.settings import TaskSettings

MODEL = "model.safetensors"
METRICS = "metrics.jsonl"
SETTINGS = "settings.json"


def start_run(out: str | Path, settings: TaskSettings) -> Path:
    """Claim the directory `out` for a new run by writing its settings there."""
    directory = Path(out)
    if any((directory / name).exists() for name in (MODEL, METRICS, SETTINGS)):
        raise FileExistsError(f"{out} already holds a run; remove it, or choose another --out")
    try:
        directory.mkdir(parents=True, exist_ok=True)
        with open(directory / SETTINGS, "x", encoding="utf-8") as file:  # one of two racers fails
            print(json.dumps(dataclasses.asdict(settings), indent=2), file=file)
    except OSError as error:
        raise OSError(f"cannot start a run in {out}: {error.strerror}") from None
    return directory


def model_file(path: str | Path) -> Path:
    """The model that `path` means: the file itself, or the one in a run's directory."""
    return Path(path, MODEL) if Path(path).is_dir() else Path(path)
