"""The commands: each turns its flags into one call of a task."""

import dataclasses
import enum
import json
import math
import platform
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from typer import Argument, BadParameter, Option, Typer

import sampan
from sampan.core.device import ACCELERATOR_TYPES, why_unavailable
from sampan.tasks import language_model
from sampan.tasks.language_model import LanguageModel

app = Typer(
    help="Train and use neural networks.",
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)


class Task(enum.StrEnum):
    LANGUAGE_MODEL = "language-model"


_RECIPES = {Task.LANGUAGE_MODEL: language_model}

_DEVICE_HELP = "Where to compute: cpu, cuda, cuda:N, opencl, opencl:N, or auto for the best device."
_ENCODING_HELP = "The encoding of the text files."

Data = Annotated[list[Path], Argument(metavar="FILE...", help="Text files, plain or .gz.")]
Model = Annotated[
    Path, Argument(metavar="MODEL", help="A run's directory, or its model.safetensors.")
]


@app.command()
def train(
    task: Annotated[Task, Argument(metavar="TASK", help="What to learn.")],
    data: Data,
    out: Annotated[Path, Option(metavar="DIR", help="For the model, metrics and checkpoints.")],
    valid: Annotated[
        list[Path] | None,
        Option(metavar="FILE", help="Validation text; otherwise the last tenth is held out."),
    ] = None,
    model: Annotated[str | None, Option(help="The network: lstm (default), gru or rnn.")] = None,
    epochs: Annotated[int | None, Option(help="Passes over the data.")] = None,
    steps: Annotated[int | None, Option(help="Batches to train on, instead of --epochs.")] = None,
    batch_size: Annotated[int | None, Option(help="Rows in a batch.")] = None,
    lr: Annotated[float | None, Option(help="The peak learning rate.")] = None,
    assignments: Annotated[
        list[str] | None,
        Option("--set", metavar="KEY=VALUE", help="Any setting, such as unit=word or hidden=512."),
    ] = None,
    device: Annotated[str | None, Option(help=_DEVICE_HELP)] = None,
    seed: Annotated[int | None, Option(help="Equal seeds give equal runs.")] = None,
    encoding: Annotated[str | None, Option(help=f"{_ENCODING_HELP} UTF-8 unless given.")] = None,
    resume: Annotated[
        bool, Option("--resume", help="Go on from the latest checkpoint in --out, if there is one.")
    ] = False,
) -> None:
    """Train a model, and print its scores on the validation data."""
    flags = {"model": model, "epochs": epochs, "steps": steps, "batch_size": batch_size, "lr": lr}
    flags |= {"device": device, "seed": seed, "encoding": encoding}
    recipe = _RECIPES[task]
    settings = recipe.Settings.parse(_merge(flags, assignments or []))
    _, scores = recipe.train(data, out, valid, resume=resume, **dataclasses.asdict(settings))
    _print_scores(scores)


@app.command()
def evaluate(
    model: Model,
    data: Data,
    as_json: Annotated[bool, Option("--json", help="Print one JSON object.")] = False,
    device: Annotated[str, Option(help=_DEVICE_HELP)] = "auto",
    encoding: Annotated[str, Option(help=_ENCODING_HELP)] = "utf-8",
) -> None:
    """Print a model's loss and perplexity on a text."""
    scores = LanguageModel.load(model, device).evaluate(data, encoding)
    if as_json:  # which has no infinity
        print(json.dumps({name: x if math.isfinite(x) else None for name, x in scores.items()}))
    else:
        _print_scores(scores)


@app.command()
def generate(
    model: Model,
    prompt: Annotated[str, Option(help="The text to continue.", show_default=False)] = "",
    length: Annotated[int, Option(help="How many characters or words to add.")] = 500,
    temperature: Annotated[float, Option(help="Lower is safer; 0 takes the likeliest.")] = 1.0,
    top_k: Annotated[int | None, Option(help="Draw from only this many candidates.")] = None,
    seed: Annotated[int | None, Option(help="Equal seeds give equal texts.")] = None,
    device: Annotated[str, Option(help=_DEVICE_HELP)] = "auto",
) -> None:
    """Print new text from a language model."""
    loaded = LanguageModel.load(model, device)
    print(loaded.generate(prompt, length, temperature=temperature, top_k=top_k, seed=seed))


@app.command()
def version() -> None:
    """Print the version, the devices and their compilers."""
    print(f"sampan {sampan.__version__}")
    print(f"Python {platform.python_version()}, NumPy {np.__version__}")
    for device in sampan.devices():
        print(f"device {device}")
        for name, fact in device.describe().items():
            print(f"  {name}: {fact}")
    for kind in ACCELERATOR_TYPES:
        if reason := why_unavailable(kind):
            print(f"no {kind} device: {reason}")


def _merge(flags: Mapping[str, Any], assignments: list[str]) -> dict[str, Any]:
    settings = {name: value for name, value in flags.items() if value is not None}
    for assignment in assignments:
        key, equals, value = assignment.partition("=")
        name = key.strip().replace("-", "_")
        if not equals:
            raise BadParameter(f"expected KEY=VALUE, not {assignment!r}", param_hint="--set")
        if name in settings:
            raise BadParameter(f"{name} is given twice", param_hint="--set")
        settings[name] = value.strip()
    return settings


def _print_scores(scores: Mapping[str, float]) -> None:
    for name, value in scores.items():
        print(f"{name:<12}{value:.4f}" if isinstance(value, float) else f"{name:<12}{value}")
