"""What the tables for users of other systems say that Sampan has, it has; and lacks, it lacks."""

import ast
import inspect
import re

import pytest
import typer
from manual_pages import ROOT, blocks_of, prose_of

from sampan.cli.commands import app
from sampan.tasks.registry import TASKS

PAGE = ROOT / "docs/migrating.md"
# A table's first column is the other system's.
OURS = re.findall(r"`([^`]+)`", re.sub(r"(?m)^\|[^|]*", "", prose_of(PAGE)))


@pytest.fixture(scope="module")
def names():
    names = {}
    exec(blocks_of(PAGE)[0].code, names)
    return names


def test_every_dotted_name_exists_and_takes_its_keywords(names):
    spans = [x for x in OURS if re.fullmatch(r"(Trainer|\w+(\.\w+)+)(\(.*\))?", x)]
    spans.remove("model.safetensors")
    assert len(spans) > 150
    for span in spans:
        found = eval(span.partition("(")[0], names)
        if isinstance(call := ast.parse(span, mode="eval").body, ast.Call):
            assert {x.arg for x in call.keywords} <= inspect.signature(found).parameters.keys(), (
                span
            )


def test_every_command_task_and_flag_exists():
    commands = typer.main.get_command(app).commands
    flags = {flag for each in commands.values() for option in each.params for flag in option.opts}
    assert {x.split()[0] for x in OURS if x.startswith("--")} <= flags
    assert {x.split()[1] for x in OURS if x.startswith("sampan ")} <= commands.keys()
    assert {x.split()[2] for x in OURS if x.startswith("sampan train ")} <= {*TASKS, "CONFIG.toml"}


def test_what_pytorch_users_are_told_is_missing_is_missing(names):
    section = prose_of(PAGE).partition("### What is missing")[2].partition("\n## ")[0]
    missing = re.findall(r"`torch\.([\w.]+)`", section)
    assert missing
    for name in missing:
        with pytest.raises(AttributeError):
            eval(f"sp.{name}", names)
