"""The commands, in the order of the help. Each turns its flags into one call of a task."""

from collections.abc import Callable
from typing import Annotated, Any

from typer import Exit, Option, Typer
from typer.core import TyperCommand

import sampan
from sampan.cli import check, models, predict, run, train

_COMMANDS: dict[str, Callable[..., None]] = {
    "run": run.run,
    "train": train.train,
    "evaluate": predict.evaluate,
    "predict": predict.predict,
    "generate": predict.generate,
    "serve": predict.serve,
    "import": models.import_model,
    "export": models.export,
    "inspect": models.inspect,
    "diagram": models.diagram,
    "pack": train.pack,
    "pserver": train.pserver,
    "version": check.version,
    "check": check.check,
}

app = Typer(
    add_completion=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)


class Command(TyperCommand):
    """Its help writes arguments as the manual does.

    Typer's own would have `{FILE...}...` in the usage, and `<list[Path]>` in the list.
    """

    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        names = [f"{x.metavar}" if x.required else f"[{x.metavar}]" for x in self._arguments()]
        return [*names, "[OPTIONS]"] if ctx.allow_interspersed_args else ["[OPTIONS]", *names]

    def format_options(self, ctx: Any, formatter: Any) -> None:
        arguments = self._arguments()
        options = [x for x in self.get_params(ctx) if x not in arguments]
        sections = {
            "Arguments": [(x.metavar, x.help) for x in arguments],
            "Options": [x.get_help_record(ctx) for x in options],
        }
        for title, rows in sections.items():
            if rows:
                with formatter.section(title):
                    formatter.write_dl(rows)

    def _arguments(self) -> list[Any]:
        return [x for x in self.params if x.param_type_name == "argument"]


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
    # Whatever follows a script's name is the script's.
    _settings = {"allow_interspersed_args": _name != "run"}
    app.command(_name, cls=Command, context_settings=_settings)(_function)
