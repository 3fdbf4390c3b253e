"""The commands that bring models in and take them out."""

import sys
from pathlib import Path
from typing import Annotated

from typer import Argument, BadParameter, Option

from sampan import tasks
from sampan.cli.options import (
    Assignments,
    Encoding,
    Model,
    Overwrite,
    inputs_of,
    output,
    settings_of,
)
from sampan.training.directory import CHECKPOINTS, METRICS, MODEL, SETTINGS


def import_model(
    files: Annotated[
        list[Path],
        Argument(
            metavar="FILE...",
            help="An .onnx file; Caffe's definition, weights, solver and mean; or weights of "
            "SINGA, Paddle or PyTorch, perhaps with a network's TOML.",
        ),
    ],
    out: Annotated[Path, Option(metavar="MODEL", help="A .safetensors file, or a directory.")],
    overwrite: Overwrite = False,
    encoding: Encoding = None,
    assignments: Assignments = None,
) -> None:
    """Make a model file from another framework's files."""
    from sampan.tasks.network.importing import import_files, summary

    settings = settings_of(assignments, {"encoding": encoding})
    target = _model_path(out)
    writing = output(target, inputs_of(files, settings), overwrite, makes_folder=True)
    imported = import_files(files, **settings)
    target.parent.mkdir(parents=True, exist_ok=True)
    with writing:
        imported.save(target)
    print(*summary(imported), f"saved {target}", sep="\n", file=sys.stderr)


def export(
    model: Model,
    out: Annotated[Path, Argument(metavar="OUT.onnx", help="The file to write.")],
    overwrite: Overwrite = False,
) -> None:
    """Write a model's network as ONNX."""
    if out.suffix.lower() != ".onnx":
        raise BadParameter(f"its name must end in .onnx, unlike {out}", param_hint="OUT.onnx")
    writing = output(out, inputs_of([model], {}), overwrite)
    loaded = tasks.load(model, "cpu")
    with writing:
        loaded.export(out)
    print(f"saved {out}", file=sys.stderr)


def _model_path(out: Path) -> Path:
    """Where the model goes, which is never in the place of a run's."""
    is_file = out.suffix.lower() == ".safetensors" and not out.is_dir()
    if not is_file and (out.is_file() or (out.suffix[1:].isalpha() and not out.is_dir())):
        raise BadParameter(
            f"name a .safetensors file or a directory, not {out}", param_hint="--out"
        )
    target = out if is_file else out / MODEL
    folder = target.absolute().parent
    folders = [folder, folder.parent] if folder.name == CHECKPOINTS else [folder]
    is_in_run = any((each / name).exists() for each in folders for name in (SETTINGS, METRICS))
    if is_in_run and (target.exists() or target.name == MODEL):
        raise BadParameter(f"{target} belongs to a run; choose another", param_hint="--out")
    return target
