"""The commands that show a network."""

import json
import sys
from pathlib import Path
from typing import Annotated

from typer import Argument, BadParameter, Option

from sampan.cli.options import Assignments, settings_of
from sampan.formats.atomic import write_atomically
from sampan.tasks.predictions import to_json

Subject = Annotated[
    Path,
    Argument(
        metavar="MODEL|CONFIG",
        help="A run or its model file, a training config or a network's TOML, or an .onnx or "
        ".prototxt file.",
    ),
]


def inspect(
    path: Subject,
    as_json: Annotated[bool, Option("--json", help="Print one JSON object.")] = False,
    assignments: Assignments = None,
) -> None:
    """Print a network's layers, shapes, sizes and settings, or the tensors in a file of weights."""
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
    assignments: Assignments = None,
) -> None:
    """Draw a network's layers, with their shapes."""
    from sampan.tasks.outline.drawing import FORMATS, draw
    from sampan.tasks.outline.subject import open_subject

    kind = out.suffix.lower().removeprefix(".")
    if kind not in FORMATS:
        endings = ", ".join(f".{x}" for x in FORMATS)
        raise BadParameter(f"its name must end in one of {endings}", param_hint="--out")
    subject = open_subject(path, settings_of(assignments, {}))
    if subject.outline is None:
        raise ValueError(
            f"{path} holds tensors, but does not describe their network; draw its model file or "
            "its config, or list the tensors with `sampan inspect`"
        )
    write_atomically(out, draw(subject.outline.layers, kind))
    print(f"saved {out}", file=sys.stderr)
