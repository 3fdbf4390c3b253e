"""The commands that show a network, or this installation."""

import json
import platform
import sys
from pathlib import Path
from typing import Annotated

import numpy as np
from typer import Argument, BadParameter, Option

import sampan
from sampan.cli.options import (
    AsJson,
    Assignments,
    Overwrite,
    inputs_of,
    not_a_pipe,
    output,
    settings_of,
)
from sampan.core.device import ACCELERATOR_TYPES, why_unavailable
from sampan.formats.outputs import write_atomically
from sampan.tasks.predictions import to_json

Subject = Annotated[
    Path,
    Argument(
        metavar="MODEL|CONFIG",
        callback=not_a_pipe,
        help="A run or its model file, a training config or a network's TOML, or an .onnx or "
        ".prototxt file.",
    ),
]


def inspect(path: Subject, as_json: AsJson = False, assignments: Assignments = None) -> None:
    """Print a network's layers and settings, or a file's tensors."""
    from sampan.tasks.outline.listing import as_lines, as_values
    from sampan.tasks.outline.subject import open_subject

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
    from sampan.tasks.outline.drawing import FORMATS, draw
    from sampan.tasks.outline.subject import open_subject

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
