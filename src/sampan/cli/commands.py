"""The commands: each turns its flags into one call of a task."""

import dataclasses
import os
import platform
import warnings
from pathlib import Path
from typing import Annotated

import numpy as np
from typer import Argument, BadParameter, Context, Exit, Option, Typer

import sampan
from sampan import tasks
from sampan.cli import exchange, viewing
from sampan.cli.options import Assignments, Data, Device, Encoding, Label, Model, Text, settings_of
from sampan.cli.ranks import launch_if_asked
from sampan.cli.scores import score_lines
from sampan.core.device import ACCELERATOR_TYPES, why_unavailable
from sampan.data import pack_images, read_images
from sampan.distributed.parameter_server.dedicated import run_server
from sampan.serving import require_extra
from sampan.tasks.job import Job, is_config
from sampan.tasks.language_model import LanguageModel
from sampan.tasks.predictions import to_json
from sampan.tasks.registry import TASKS

app = Typer(
    help="Train and use neural networks.",
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)


@app.command()
def train(
    context: Context,
    task: Annotated[
        str, Argument(metavar="TASK", help=f"One of {', '.join(TASKS)}; or a CONFIG.toml.")
    ],
    data: Annotated[
        list[Path] | None, Argument(metavar="FILE...", help="Data files, plain or .gz.")
    ] = None,
    out: Annotated[
        Path | None, Option(metavar="DIR", help="For the model, metrics and checkpoints.")
    ] = None,
    valid: Annotated[
        list[Path] | None,
        Option(metavar="FILE", help="Validation data; otherwise a tenth is held out."),
    ] = None,
    model: Annotated[
        str | None, Option(metavar="NAME", help="The network, or an earlier run to continue from.")
    ] = None,
    epochs: Annotated[int | None, Option(help="Passes over the data.")] = None,
    steps: Annotated[int | None, Option(help="Batches to train on, instead of --epochs.")] = None,
    batch_size: Annotated[int | None, Option(help="Rows in a batch.")] = None,
    lr: Annotated[float | None, Option(help="The peak learning rate.")] = None,
    text: Text = None,
    label: Label = None,
    encoding: Encoding = None,
    assignments: Assignments = None,
    device: Device = None,
    seed: Annotated[int | None, Option(help="Equal seeds give equal runs.")] = None,
    workers: Annotated[
        int | None, Option(help="Processes to train with, which divide this machine's cores.")
    ] = None,
    resume: Annotated[
        bool, Option("--resume", help="Go on from the latest checkpoint in --out, if there is one.")
    ] = False,
) -> None:
    """Train a model, and print its scores on the validation data."""
    flags = {"model": model, "epochs": epochs, "steps": steps, "batch_size": batch_size, "lr": lr}
    flags |= {"device": device, "seed": seed, "encoding": encoding, "workers": workers}
    settings = settings_of(assignments, {**flags, "text": text, "label": label})
    job = Job.read(task) if is_config(task) else Job(task)
    job = dataclasses.replace(
        job,
        data=data or job.data,
        valid=valid or job.valid,
        out=out or job.out,
        resume=resume or job.resume,
    ).with_settings(settings)
    if (status := launch_if_asked(job, context.obj)) is not None:
        raise Exit(status)
    _warn_of_files_after_valid(context.obj, data or [])
    _, scores = job.run()
    print(*score_lines(scores), sep="\n")


def _warn_of_files_after_valid(words: list[str], data: list[Path]) -> None:
    """In `a.de a.en --valid b.de b.en`, the last is an argument like the first two."""
    for flag, following in zip(words, words[2:], strict=False):
        if flag == "--valid" and Path(following) in data[1:]:
            warnings.warn(
                f"{following} is taken for training data; --valid takes one file, "
                "so repeat it before each",
                stacklevel=2,
            )


@app.command()
def evaluate(
    model: Model,
    data: Data,
    as_json: Annotated[bool, Option("--json", help="Print one JSON object.")] = False,
    text: Text = None,
    label: Label = None,
    encoding: Encoding = None,
    assignments: Assignments = None,
    device: Device = None,
) -> None:
    """Print a model's scores on labelled data."""
    settings = settings_of(assignments, {"text": text, "label": label, "encoding": encoding})
    scores = tasks.load(model, device or "auto").evaluate(data, **settings)
    print(*[to_json(scores)] if as_json else score_lines(scores), sep="\n")


@app.command()
def predict(
    model: Model,
    data: Data,
    as_json: Annotated[bool, Option("--json", help="Print a JSON object for each.")] = False,
    out: Annotated[
        Path | None,
        Option(metavar="FILE", help="Write the inputs and answers as .csv, or features as .npy."),
    ] = None,
    text: Text = None,
    label: Label = None,
    encoding: Encoding = None,
    assignments: Assignments = None,
    device: Device = None,
) -> None:
    """Print one line for each example, in order."""
    if out and (as_json or out.suffix.lower() not in (".csv", ".npy")):
        raise BadParameter(
            "it writes a .csv file, or features as .npy; for JSON, redirect --json",
            param_hint="--out",
        )
    if out and out.exists() and any(path.exists() and out.samefile(path) for path in data):
        raise BadParameter(f"{out} is an input, and would be overwritten", param_hint="--out")
    settings = settings_of(assignments, {"text": text, "label": label, "encoding": encoding})
    predictions = tasks.load(model, device or "auto").predict_files(data, **settings)
    if out:
        (predictions.write_npy if out.suffix.lower() == ".npy" else predictions.write_csv)(out)
        return
    for line in predictions.json_lines() if as_json else predictions.lines:
        print(line if as_json else " ".join(line.splitlines()))


@app.command()
def generate(
    model: Model,
    prompt: Annotated[str, Option(help="The text to continue.", show_default=False)] = "",
    length: Annotated[int, Option(help="How many characters or words to add.")] = 500,
    temperature: Annotated[float, Option(help="Lower is safer; 0 takes the likeliest.")] = 1.0,
    top_k: Annotated[int | None, Option(help="Draw from only this many candidates.")] = None,
    seed: Annotated[int | None, Option(help="Equal seeds give equal texts.")] = None,
    device: Device = None,
) -> None:
    """Print new text from a language model."""
    loaded = LanguageModel.load(model, device or "auto")
    print(loaded.generate(prompt, length, temperature=temperature, top_k=top_k, seed=seed))


@app.command()
def serve(
    model: Model,
    host: Annotated[str, Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, help="With 0, any free one.")] = 9999,
    token: Annotated[
        str | None, Option(help="Require this bearer token; SAMPAN_TOKEN sets it too.")
    ] = None,
    device: Device = None,
) -> None:
    """Answer requests over HTTP, with a page to try the model on."""
    require_extra()
    from sampan.serving import server

    token = os.environ.get("SAMPAN_TOKEN") if token is None else token
    server.serve(model, host, port, token, device or "auto")


app.command("import")(exchange.import_model)
app.command()(exchange.export)
app.command()(viewing.inspect)
app.command()(viewing.diagram)


@app.command()
def pack(
    data: Annotated[
        list[Path], Argument(metavar="DATA...", help="Folders of images, or files that list them.")
    ],
    out: Annotated[Path, Option(metavar="DIR", help="A new or empty folder for the shards.")],
    size: Annotated[int, Option(min=1, help="Larger images get this short side.")] = 256,
    skip_unreadable: Annotated[
        bool, Option("--skip-unreadable", help="Leave out damaged or oversized images.")
    ] = False,
    encoding: Encoding = None,
) -> None:
    """Reduce and shuffle images once, into tar shards that are quicker to train on."""
    images = read_images(data, encoding=encoding or "utf-8")
    images = images.readable() if skip_unreadable else images
    shards = pack_images(images, out, size=size)
    classes = len(images.classes)
    print(f"images {len(images)}", f"classes {classes}", f"shards {len(shards)}", sep="\n")


@app.command()
def pserver() -> None:
    """Be a parameter server, as in: mpiexec -n 4 COMMAND : -n 2 sampan pserver"""
    run_server()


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
