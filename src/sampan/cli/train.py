"""The commands that train a model, on one rank or several, and those that assist a run."""

import dataclasses
import sys
import warnings
from pathlib import Path
from typing import Annotated

from typer import Argument, BadParameter, Context, Exit, Option

from sampan.cli.options import (
    Assignments,
    Device,
    Encoding,
    Label,
    Overwrite,
    Text,
    inputs_of,
    picture_output,
    settings_of,
)
from sampan.cli.predict import score_lines
from sampan.data import pack_images, read_images
from sampan.data.images.shards import require_room
from sampan.distributed import rendezvous
from sampan.distributed.launch import is_launched, launch
from sampan.distributed.strategies.server import run_server
from sampan.launcher import launch_info
from sampan.tasks.job import Job, is_config
from sampan.tasks.registry import TASKS
from sampan.tasks.settings import Distribution, Launching, TaskSettings


def train(
    context: Context,
    task: Annotated[
        str, Argument(metavar="TASK", help=f"One of {', '.join(TASKS)}; or a CONFIG.toml.")
    ],
    data: Annotated[
        list[Path] | None,
        Argument(metavar="FILE...", help="Data files, plain or .gz, or folders of images."),
    ] = None,
    out: Annotated[
        Path | None, Option(metavar="DIR", help="Where the model, metrics and checkpoints go.")
    ] = None,
    valid: Annotated[
        list[Path] | None,
        Option(
            metavar="FILE",
            help="Validation data; repeat it for more. Otherwise a part is held out.",
        ),
    ] = None,
    model: Annotated[
        str | None,
        Option(metavar="NAME", help="A network, published weights, or a run to continue from."),
    ] = None,
    epochs: Annotated[int | None, Option(metavar="N", help="Passes over the data.")] = None,
    steps: Annotated[
        int | None, Option(metavar="N", help="Batches to train on, instead of --epochs.")
    ] = None,
    batch_size: Annotated[int | None, Option(metavar="N", help="Examples in a batch.")] = None,
    lr: Annotated[float | None, Option(metavar="X", help="The peak learning rate.")] = None,
    text: Text = None,
    label: Label = None,
    encoding: Encoding = None,
    assignments: Assignments = None,
    device: Device = None,
    seed: Annotated[int | None, Option(metavar="N", help="Equal seeds give equal runs.")] = None,
    workers: Annotated[
        int | None,
        Option(metavar="N", help="Processes to train with, which divide this machine's cores."),
    ] = None,
    resume: Annotated[
        bool, Option("--resume", help="Go on from the latest checkpoint in --out, if there is one.")
    ] = False,
    overwrite: Annotated[
        bool, Option("--overwrite", help="Replace an earlier run, or other files, in --out.")
    ] = False,
) -> None:
    """Train a model, and print its scores on the validation data."""
    flags = {"model": model, "epochs": epochs, "steps": steps, "batch_size": batch_size, "lr": lr}
    flags |= {"device": device, "seed": seed, "encoding": encoding, "workers": workers}
    flags |= {"overwrite": overwrite or None}
    settings = settings_of(assignments, {**flags, "text": text, "label": label})
    job = Job.read(task) if is_config(task) else Job(task)
    _refuse_files_after_valid(context.obj, data or [], job)
    job = dataclasses.replace(
        job,
        data=data or job.data,
        valid=valid or job.valid,
        out=out or job.out,
        resume=resume or job.resume,
    ).with_settings(settings)
    if (status := _launch_if_asked(job, context.obj)) is not None:
        raise Exit(status)
    overwrite = TaskSettings(overwrite=job.settings.get("overwrite", False)).overwrite
    with picture_output(job.settings, inputs_of([*job.data, *job.valid], job.settings), overwrite):
        _, scores = job.run()
    print(*score_lines(scores), sep="\n")


def pack(
    data: Annotated[
        list[Path], Argument(metavar="FILE...", help="Folders of images, or files that list them.")
    ],
    out: Annotated[Path, Option(metavar="DIR", help="A new or empty folder for the shards.")],
    size: Annotated[
        int, Option(metavar="N", min=1, help="Larger images are reduced to this short side.")
    ] = 256,
    skip_unreadable: Annotated[
        bool, Option("--skip-unreadable", help="Leave out damaged or oversized images.")
    ] = False,
    overwrite: Overwrite = False,
    encoding: Encoding = None,
) -> None:
    """Pack images into tar shards that are quicker to train on."""
    require_room(out, overwrite, data)
    images = read_images(data, encoding=encoding or "utf-8")
    images = images.readable() if skip_unreadable else images
    shards = pack_images(images, out, size=size, overwrite=overwrite)
    classes = len(images.classes)
    print(f"images {len(images)}", f"classes {classes}", f"shards {len(shards)}", sep="\n")


def pserver() -> None:
    """Be a parameter server in a job that another launcher starts.

    \b
      mpiexec -n 4 sampan train ... : -n 2 sampan pserver
    """
    run_server()


def _refuse_files_after_valid(words: list[str], data: list[Path], job: Job) -> None:
    """In `a.de a.en --valid b.de b.en`, the parser takes the last for data like the first two."""
    if len(data) == 1 and not job.data:  # then nothing else could be the data
        return
    words = [x for word in words for x in (word.split("=", 1) if word[:2] == "--" else [word])]
    for flag, following in zip(words, words[2:], strict=False):
        if flag == "--valid" and Path(following) in data:
            raise BadParameter(
                f"it takes one file, so {following} would be trained on; repeat --valid before "
                "each file, and name the training files first",
                param_hint="--valid",
            )


def _launch_if_asked(job: Job, words: list[str]) -> int | None:
    """Run the command `words` as ranks and return its status, unless this process should train."""
    asked = job.launching()
    servers = _count_servers(job)
    ranks = (asked.workers or 1) + servers
    place = launch_info()
    if place or ranks > 1 or asked.max_restarts:
        _require_files([*job.data, *job.valid])
    if rendezvous.watchdog and asked.hang_timeout:
        rendezvous.watchdog.timeout = asked.hang_timeout
    if is_launched():
        return None
    if place:
        has_pservers = rendezvous.world().size < place.size
        _check_against_launcher(asked, 0 if has_pservers else servers)
        return None
    if ranks == 1 and not asked.max_restarts:
        return None
    sampan = [sys.executable, "-P", "-m", "sampan"]
    again = [*sampan, words[0], "--resume", *words[1:]]
    return launch([*sampan, *words], ranks, asked.max_restarts, again)


def _count_servers(job: Job) -> int:
    settings = Distribution.parse(Distribution.among(job.settings))
    return (settings.servers or 1) if settings.strategy == "parameter-server" else 0


def _require_files(paths: list[Path]) -> None:
    for path in paths:
        if str(path) == "-" or path.is_fifo():
            raise ValueError(
                f"{path} can be read only once, but each rank and each restart reads all of the "
                "data; save it to a file"
            )


def _check_against_launcher(asked: Launching, servers: int) -> None:
    size = rendezvous.world().size
    if asked.workers and asked.workers + servers != size:
        wanted = f"--workers {asked.workers}" + (f" with servers={servers}" if servers else "")
        raise ValueError(
            f"{wanted} makes {asked.workers + servers} ranks, but the launcher started {size}; "
            "leave --workers out"
        )
    if asked.max_restarts:
        warnings.warn(
            "max_restarts cannot restart another launcher's job; run that again with --resume",
            stacklevel=2,
        )
