"""The commands, in the order of the help. Each turns its flags into one call of a task."""

from collections.abc import Callable
from typing import Annotated

from typer import Exit, Option, Typer

import sampan
from sampan.cli import checking, exchange, training, using, viewing
from sampan.cli.help import Command

_COMMANDS: dict[str, Callable[..., None]] = {
    "train": training.train,
    "evaluate": using.evaluate,
    "predict": using.predict,
    "generate": using.generate,
    "serve": using.serve,
    "import": exchange.import_model,
    "export": exchange.export,
    "inspect": viewing.inspect,
    "diagram": viewing.diagram,
    "pack": training.pack,
    "pserver": training.pserver,
    "version": viewing.version,
    "check": checking.check,
}

app = Typer(
    add_completion=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)


def _print_version(is_asked: bool) -> None:
    if is_asked:
        print(f"sampan {sampan.__version__}")
        raise Exit


@app.callback()
def _options(
    version: Annotated[
        bool, Option("--version", callback=_print_version, help="Print the version and exit.")
    ] = False,
) -> None:
    """Train neural networks on your files, and use them.

    \b
      sampan train classify-text reviews.csv --out runs/reviews
      sampan predict runs/reviews new.csv
    """


for _name, _function in _COMMANDS.items():
    app.command(_name, cls=Command)(_function)
