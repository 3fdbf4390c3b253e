"""docs/cli.md and the help, against the commands themselves."""

import re
from pathlib import Path

import pytest
import typer

import sampan as sp
from sampan.cli import main
from sampan.cli.commands import app

COMMANDS = typer.main.get_command(app).commands
PAGE = (Path(__file__).parents[2] / "docs" / "cli.md").read_text("utf-8")
SECTIONS = dict(part.split("\n", 1) for part in PAGE.split("\n## ")[1:])


def rows_in(section):
    return dict(re.findall(r"^\| `(-.+?)` \| (.*) \|$", SECTIONS[section], re.MULTILINE))


def test_the_page_has_the_commands_in_the_order_of_the_help():
    assert [title for title in SECTIONS if title.islower()] == list(COMMANDS)


@pytest.mark.parametrize("name", COMMANDS)
def test_a_commands_arguments_flags_and_defaults_are_as_described(name, capsys):
    options = [x for x in COMMANDS[name].params if x.param_type_name == "option"]
    flags = {" ".join(filter(None, [x.opts[0], x.metavar])): x for x in options}
    synopsis = SECTIONS[name].split("```")[1].removeprefix("text")
    assert set(re.findall(r"(?<!\w)--?[a-z-]+(?: [A-Z=]+)?", synopsis)) == set(flags)
    rows = rows_in("Shared flags") | rows_in(name)
    assert set(rows_in(name)) <= set(flags) <= set(rows)
    for flag, option in flags.items():
        if option.default:
            assert f"The default is {option.default}".removesuffix(".0") in rows[flag]

    assert main([name, "--help"]) == 0
    usage = capsys.readouterr().out.splitlines()[0]
    before_flags = re.split(r" .?--", " ".join(synopsis.split()))[0]
    after_flags = " SCRIPT [ARGS...]" if name == "run" else ""
    assert usage == f"Usage: {before_flags} [OPTIONS]{after_flags}"


def test_no_command_is_the_help_with_no_summary_cut_short(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    assert main([]) == 0
    listing = capsys.readouterr().out.partition("Commands:")[2]
    assert ("train" in listing, "..." in listing) == (True, False)


def test_the_version_flag(capsys):
    assert (main(["--version"]), *capsys.readouterr()) == (0, f"sampan {sp.__version__}\n", "")
