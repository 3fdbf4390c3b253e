"""The commands that use a trained model, and scores as text."""

import os
import unicodedata
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any

from rich.cells import cell_len
from typer import BadParameter, Option

from sampan import tasks
from sampan.cli.options import (
    AsJson,
    Assignments,
    Data,
    Device,
    Encoding,
    Label,
    Model,
    Overwrite,
    Text,
    inputs_of,
    output,
    picture_output,
    settings_of,
)
from sampan.serving import require_extra
from sampan.tasks.language_model import LanguageModel
from sampan.tasks.predict import to_json
from sampan.tasks.task import Scores


def evaluate(
    model: Model,
    data: Data,
    as_json: AsJson = False,
    overwrite: Overwrite = False,
    text: Text = None,
    label: Label = None,
    encoding: Encoding = None,
    assignments: Assignments = None,
    device: Device = None,
) -> None:
    """Print a model's scores on labelled data."""
    settings = settings_of(assignments, {"text": text, "label": label, "encoding": encoding})
    with picture_output(settings, inputs_of([model, *data], settings), overwrite):
        scores = tasks.load(model, device or "auto").evaluate(data, **settings)
    print(*[to_json(scores)] if as_json else score_lines(scores), sep="\n")


def predict(
    model: Model,
    data: Data,
    as_json: Annotated[bool, Option("--json", help="Print a JSON object for each.")] = False,
    out: Annotated[
        Path | None,
        Option(metavar="FILE", help="Write the inputs and answers as .csv, or features as .npy."),
    ] = None,
    overwrite: Overwrite = False,
    text: Text = None,
    label: Label = None,
    encoding: Encoding = None,
    assignments: Assignments = None,
    device: Device = None,
) -> None:
    """Print a model's answers, one line for each example."""
    if out and (as_json or out.suffix.lower() not in (".csv", ".npy")):
        raise BadParameter(
            "it writes a .csv file, or features as .npy; for JSON, redirect --json",
            param_hint="--out",
        )
    settings = settings_of(assignments, {"text": text, "label": label, "encoding": encoding})
    writing = out and output(out, inputs_of([model, *data], settings), overwrite)
    predictions = tasks.load(model, device or "auto").predict_files(data, **settings)
    if out and writing:
        with writing:
            (predictions.write_npy if out.suffix.lower() == ".npy" else predictions.write_csv)(out)
        return
    for line in predictions.json_lines() if as_json else predictions.lines:
        print(line if as_json else " ".join(line.splitlines()))


def generate(
    model: Model,
    prompt: Annotated[
        str, Option(metavar="TEXT", help="The text to continue.", show_default=False)
    ] = "",
    length: Annotated[int, Option(metavar="N", help="How many characters or words to add.")] = 500,
    temperature: Annotated[
        float, Option(metavar="X", help="Lower is safer; 0 takes the likeliest.")
    ] = 1.0,
    top_k: Annotated[
        int | None, Option(metavar="N", help="Draw from only this many candidates.")
    ] = None,
    seed: Annotated[int | None, Option(metavar="N", help="Equal seeds give equal texts.")] = None,
    device: Device = None,
) -> None:
    """Print new text from a language model."""
    loaded = LanguageModel.load(model, device or "auto")
    print(loaded.generate(prompt, length, temperature=temperature, top_k=top_k, seed=seed))


def serve(
    model: Model,
    host: Annotated[str, Option(metavar="ADDRESS", help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[
        int, Option(metavar="N", min=0, max=65535, help="0 takes any free port.")
    ] = 9999,
    token: Annotated[
        str | None,
        Option(metavar="TEXT", help="Require this bearer token; SAMPAN_TOKEN sets it too."),
    ] = None,
    device: Device = None,
) -> None:
    """Answer requests over HTTP, with a page to try the model on."""
    require_extra()
    from sampan.serving import server

    token = os.environ.get("SAMPAN_TOKEN") if token is None else token
    server.serve(model, host, port, token, device or "auto")


def score_lines(scores: Scores) -> Iterator[str]:
    """The numbers, a line each, and then the tables."""
    numbers = {name: x for name, x in scores.items() if not isinstance(x, Mapping)}
    width = max([10, *map(len, numbers)]) + 2
    yield from (f"{name:<{width}}{_number(value)}" for name, value in numbers.items())
    for name, table in scores.items():
        if name not in numbers and table:
            yield ""
            yield from _table_lines(name, table)


def _table_lines(name: str, table: Mapping[str, Mapping[str, Any]]) -> Iterator[str]:
    rows = [[name, *next(iter(table.values()))]]
    rows += [[_label(key), *map(_number, row.values())] for key, row in table.items()]
    widths = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]
    for first, *others in rows:
        cells = (cell.rjust(width) for cell, width in zip(others, widths[1:], strict=True))
        yield "  ".join([first + " " * (widths[0] - cell_len(first)), *cells])


def _label(text: str) -> str:
    """On one line, with a terminal's control characters as their escapes."""
    words = " ".join(text.split())
    return "".join(ascii(x)[1:-1] if unicodedata.category(x) == "Cc" else x for x in words)


def _number(value: Any) -> str:
    return f"{value:.4f}" if isinstance(value, float) else str(value)
