"""The commands that bring models in and take them out."""

import sys
from pathlib import Path
from typing import Annotated

from typer import Argument, BadParameter, Option

from sampan import tasks
from sampan.cli.options import Assignments, Encoding, Model, check_output, refuse_input, settings_of
from sampan.formats.snapshot import is_snapshot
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
    encoding: Encoding = None,
    assignments: Assignments = None,
) -> None:
    """Make a model file from another framework's files."""
    from sampan.tasks.network.importing import import_files, summary

    target = _model_path(out, files)
    imported = import_files(files, **settings_of(assignments, {"encoding": encoding}))
    target.parent.mkdir(parents=True, exist_ok=True)
    imported.save(target)
    print(*summary(imported), f"saved {target}", sep="\n", file=sys.stderr)


def export(
    model: Model,
    out: Annotated[Path, Argument(metavar="OUT.onnx", help="The file to write.")],
) -> None:
    """Write a model's network as ONNX."""
    if out.suffix.lower() != ".onnx":
        raise BadParameter(f"its name must end in .onnx, unlike {out}", param_hint="OUT.onnx")
    check_output(out, [model], "OUT.onnx")
    tasks.load(model, "cpu").export(out)
    print(f"saved {out}", file=sys.stderr)


def _model_path(out: Path, inputs: list[Path]) -> Path:
    """Where the model may go. Only an earlier import is replaced."""
    is_file = out.suffix.lower() == ".safetensors" and not out.is_dir()
    if not is_file and (out.is_file() or (out.suffix[1:].isalpha() and not out.is_dir())):
        raise BadParameter(
            f"name a .safetensors file or a directory, not {out}", param_hint="--out"
        )
    target = out if is_file else out / MODEL
    refuse_input(out, inputs)
    refuse_input(target, inputs)
    folder = target.absolute().parent
    folders = [folder, folder.parent] if folder.name == CHECKPOINTS else [folder]
    is_in_run = any((each / name).exists() for each in folders for name in (SETTINGS, METRICS))
    if is_in_run and (target.exists() or target.name == MODEL):
        raise BadParameter(f"{target} belongs to a run; choose another", param_hint="--out")
    if target.exists() and not is_snapshot(target):
        raise BadParameter(f"{target} exists, and Sampan did not write it", param_hint="--out")
    return target
