"""The arguments and flags that several commands take, and the settings that they stand for."""

from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, BadParameter, Option

from sampan.distributed import world
from sampan.formats.outputs import replacing, require_replaceable
from sampan.tasks import local_paths
from sampan.training.directory import MODEL


def not_a_pipe(path: Path) -> Path:
    """A model's file is opened more than once, and is mapped into memory."""
    if path.is_fifo():
        raise BadParameter(f"{path} is a pipe; save the model to a file")
    return path


Model = Annotated[
    Path,
    Argument(
        metavar="MODEL",
        callback=not_a_pipe,
        help="A run's directory or its model.safetensors, an .onnx file, or a hub id.",
    ),
]
Data = Annotated[
    list[Path],
    Argument(
        metavar="FILE...",
        help="Data files, plain or .gz, or folders of images; - is standard input.",
    ),
]
Device = Annotated[
    str | None,
    Option(
        metavar="NAME",
        help="Where to compute: cpu, cuda, cuda:N, opencl, opencl:N, or auto (the default).",
    ),
]
Text = Annotated[
    list[str] | None,
    Option(metavar="COLUMN", help="The column to read, by name or number; repeat it for several."),
]
Label = Annotated[
    list[str] | None, Option(metavar="COLUMN", help="The column to learn, by name or number.")
]
Encoding = Annotated[
    str | None, Option(metavar="NAME", help="The encoding of the files; UTF-8 unless given.")
]
Assignments = Annotated[
    list[str] | None, Option("--set", metavar="KEY=VALUE", help="Any setting; repeat it for more.")
]
Overwrite = Annotated[
    bool, Option("--overwrite", help="Replace a file even if Sampan did not write it.")
]
AsJson = Annotated[bool, Option("--json", help="Print one JSON object.")]


def settings_of(assignments: list[str] | None, flags: dict[str, Any]) -> dict[str, Any]:
    """Only the settings that were given, so that a task can tell them from its defaults."""
    settings = {name: value for name, value in flags.items() if value not in (None, [])}
    for assignment in assignments or ():
        key, equals, value = assignment.partition("=")
        name = key.strip().replace("-", "_")
        if not equals:
            raise BadParameter(f"expected KEY=VALUE, not {assignment!r}", param_hint="--set")
        if name in settings:
            raise BadParameter(f"{name} is given twice", param_hint="--set")
        settings[name] = value.strip() or value  # a space or a tab may be the value
    return settings


def inputs_of(files: Iterable[Path], settings: Mapping[str, Any]) -> list[Path]:
    """What a command reads: `files`, those that its settings name, and a directory's model."""
    named = [*files, *map(Path, local_paths.inputs_in(settings))]
    return [*named, *(path / MODEL for path in named)]


def output(
    out: Path, inputs: list[Path], overwrite: bool, *, makes_folder: bool = False
) -> AbstractContextManager[None]:
    """Refuse now a file that cannot or must not be written, before the work that would fill it.

    Write it within the result, which looks again: somebody may have saved it in the meantime.
    """
    if not (makes_folder or out.parent.is_dir()):
        raise BadParameter(f"there is no directory {out.parent}; make it first")
    try:
        require_replaceable(out, inputs, overwrite)
    except (FileExistsError, IsADirectoryError) as error:
        raise BadParameter(str(error)) from None
    return replacing(out, inputs, overwrite)


def picture_output(
    settings: Mapping[str, Any], inputs: list[Path], overwrite: bool
) -> AbstractContextManager[None]:
    """For a block in which a task draws the picture that its settings may ask for."""
    (name,) = local_paths.OUTPUTS
    if isinstance(path := settings.get(name), str) and path and not world().rank:
        return output(Path(path), inputs, overwrite, makes_folder=True)
    return nullcontext()
