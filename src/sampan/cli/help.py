"""A command's help, with arguments written as the manual writes them."""

from typing import Any

from typer.core import TyperCommand


class Command(TyperCommand):
    """Typer's own would have `{FILE...}...` in the usage, and `<list[Path]>` in the list."""

    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        names = [f"{x.metavar}" if x.required else f"[{x.metavar}]" for x in self._arguments()]
        return [*names, "[OPTIONS]"]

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
