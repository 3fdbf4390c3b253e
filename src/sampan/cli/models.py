"""The commands that bring models in, take them out and show them."""

import json
import sys
from pathlib import Path
from typing import Annotated

from typer import Argument, BadParameter, Option

from sampan import tasks
from sampan.cli.options import (
    AsJson,
    Assignments,
    Encoding,
    Model,
    Overwrite,
    inputs_of,
    not_a_pipe,
    output,
    settings_of,
)
from sampan.formats.outputs import write_atomically
from sampan.tasks.predict import to_json
from sampan.training.directory import CHECKPOINTS, METRICS, MODEL, SETTINGS

Subject = Annotated[
    Path,
    Argument(
        metavar="MODEL|CONFIG",
        callback=not_a_pipe,
        help="A run or its model file, a training config or a network's TOML, or an .onnx or "
        ".prototxt file.",
    ),
]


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


def inspect(path: Subject, as_json: AsJson = False, assignments: Assignments = None) -> None:
    """Print a network's layers and settings, or a file's tensors."""
    from sampan.inspection.subject import open_subject
    from sampan.inspection.views import as_lines, as_values

    subject = open_subject(path, settings_of(assignments, {}))
    if as_json:  # in ASCII, since terminals obey some characters that JSON leaves as they are
        print(json.dumps(json.loads(to_json(as_values(subject)))))
    else:
        print(*as_lines(subject), sep="\n")


def diagram(
    path: Subject,
    out: Annotated[Path, Option(metavar="FILE", help="An .svg, .png, .pdf or .dot file.")],
    overwrite: Overwrite = False,
    assignments: Assignments = None,
) -> None:
    """Draw a network's layers, with their shapes."""
    from sampan.inspection.subject import open_subject
    from sampan.inspection.views import FORMATS, draw

    kind = out.suffix.lower().removeprefix(".")
    if kind not in FORMATS:
        endings = ", ".join(f".{x}" for x in FORMATS)
        raise BadParameter(f"its name must end in one of {endings}", param_hint="--out")
    settings = settings_of(assignments, {})
    writing = output(out, inputs_of([path], settings), overwrite)
    subject = open_subject(path, settings)
    if subject.outline is None:
        raise ValueError(
            f"{path} holds tensors, but does not describe their network; draw its model file or "
            "its config, or list the tensors with `sampan inspect`"
        )
    picture = draw(subject.outline.layers, kind)
    with writing:
        write_atomically(out, picture)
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
