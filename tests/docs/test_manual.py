"""The manual's code runs, its commands are the real ones, and its links lead somewhere."""

import contextlib
import io
import json
import os
import re
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
import typer
from helpers import ON_NUMPY
from manual_files import supply_files
from manual_pages import (
    PAGES,
    ROOT,
    anchors_of,
    blocks_of,
    commands_in,
    links_of,
    name_of,
    sampan_arguments,
)

import sampan as sp
from sampan import cli
from sampan.cli.commands import app
from sampan.tasks.job import Job
from sampan.training import Callback

README, TUTORIAL = ROOT / "README.md", ROOT / "docs/tutorial.md"
LACKS_EXTRA = re.compile(r"install the \w+ extra")
USUAL_ADDRESS = "localhost:9999"

pytestmark = pytest.mark.on_numpy


def is_run(page, block):
    if block.language == "sh" and not block.mark:
        return page in (README, TUTORIAL)
    return not block.mark.startswith("not run")


class Reader:
    """Follows a page from top to bottom, with one folder and one namespace.

    Of the shell's commands it runs `sampan`, an `echo` into it, and `curl` to its own server.
    """

    def __init__(self, capsys, monkeypatch, cleanup):
        self.names = {"__name__": "__main__"}
        self.printed = {}  # by command
        self.lacking = []
        self._capsys, self._monkeypatch, self._cleanup = capsys, monkeypatch, cleanup
        self._address = None

    def follow(self, page):
        for block in blocks_of(page):
            if not is_run(page, block):
                continue
            if block.language in ("python", "sh", "toml") and page != TUTORIAL:
                supply_files(block.code)
            if block.file_name:
                Path(block.file_name).write_text(block.code, encoding="utf-8")
            if block.language == "python":
                self._python(page, block)
            elif block.language == "sh":
                for words in commands_in(block.code):
                    self._shell(words)

    def _python(self, page, block):
        try:
            exec(compiled(page, block), self.names)
        except ImportError as error:
            if LACKS_EXTRA.search(str(error)):
                pytest.skip(str(error))
            raise

    def _shell(self, words):
        if words[0] == "echo":
            piped = io.BytesIO(" ".join(words[1:]).encode() + b"\n")
            self._monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(piped, encoding="utf-8"))
        elif words[:2] == ["sampan", "serve"]:
            self._serve(words)
        elif words[0] == "sampan":
            self._capsys.readouterr()
            status = cli.main(words[1:])
            self.printed[" ".join(words)], errors = self._capsys.readouterr()
            self._require(status == 0, words, errors)
        elif words[0] == "curl" and self._address:
            self._curl(words)

    def _serve(self, words):
        """On a free port of loopback, since the usual one may be someone else's."""
        command = [sys.executable, "-m", *words, "--host", "127.0.0.1", "--port", "0"]
        environment = os.environ | ON_NUMPY
        server = subprocess.Popen(command, env=environment, stderr=subprocess.PIPE, text=True)
        self._cleanup.enter_context(server)
        self._cleanup.callback(server.kill)
        errors, self._address = "", None
        for line in server.stderr:
            errors += line
            if listening := re.search(r"at http://(127\.0\.0\.1:\d+)", line):
                self._address = listening[1]
                break
        self._require(self._address, words, errors)

    def _curl(self, words):
        if not shutil.which("curl"):
            self.lacking.append("curl is not installed")
            return
        assert words[1].startswith(USUAL_ADDRESS), "give the server's address first"
        url = words[1].replace(USUAL_ADDRESS, self._address)
        command = ["curl", "--silent", "--fail", "--noproxy", "*", url, *words[2:]]
        self.printed[" ".join(words)] = subprocess.check_output(command, text=True, timeout=60)

    def _require(self, has_worked, words, errors):
        if not has_worked:
            assert LACKS_EXTRA.search(errors), f"{' '.join(words)}\n{errors}"
            self.lacking.append(errors.splitlines()[-1])

    def output_of(self, start):
        return next(text for command, text in self.printed.items() if command.startswith(start))

    def skip_if_anything_lacked(self):
        if self.lacking:
            pytest.skip(f"the rest of the page ran, but {self.lacking[0]}")


def compiled(page, block):
    """With the page's own name and line numbers, for tracebacks."""
    return compile("\n" * block.line + block.code, page, "exec")


@pytest.fixture
def reader(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    with contextlib.ExitStack() as cleanup:
        yield Reader(capsys, monkeypatch, cleanup)


@pytest.fixture
def brief_training(monkeypatch):
    """Every Trainer stops after two steps."""

    class Stop(Callback):
        def on_step(self, run, loss):
            if run.step >= 2:
                run.stop()

    def stopping(*args, callbacks=(), **kwargs):
        usual(*args, callbacks=[*callbacks, Stop()], **kwargs)

    usual = sp.Trainer.__init__
    monkeypatch.setattr(sp.Trainer, "__init__", stopping)


def has_examples(page):
    return any(x.language in ("python", "sh") and is_run(page, x) for x in blocks_of(page))


@pytest.mark.usefixtures("brief_training")
@pytest.mark.parametrize(
    "page", [x for x in PAGES if has_examples(x) and x != TUTORIAL], ids=name_of
)
def test_the_examples_run(page, reader):
    reader.follow(page)
    reader.skip_if_anything_lacked()


@pytest.mark.slow
def test_the_tutorial_gives_what_it_promises(reader):
    reader.follow(TUTORIAL)
    accuracy = re.search(r"^accuracy +(\S+)", reader.output_of("sampan evaluate"), re.MULTILINE)[1]
    assert float(accuracy) > 0.8
    assert reader.output_of("sampan predict") == "asyncio\n"
    assert reader.names["scores"]["accuracy"] > 0.8
    reader.skip_if_anything_lacked()
    assert json.loads(reader.output_of("curl"))["outputs"][0]["label"] == "email"


def parse_command(arguments, folder):
    """Raises what `sampan` would, if it lacks the command, a flag, the task or a setting."""
    group = typer.main.get_command(app)
    if {"-h", "--help"}.isdisjoint(arguments):
        name, *rest = arguments
        given = group.commands[name].make_context(name, rest).params
        if name == "train" and not given["task"].endswith(".toml"):
            keys = [assignment.partition("=")[0] for assignment in given["assignments"] or ()]
            lines = [f'task = "{given["task"]}"', *(f"{key} = 0" for key in keys)]
            (folder / "job.toml").write_text("\n".join(lines))
            Job.read(folder / "job.toml")  # which checks the settings' names, and runs nothing


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_the_blocks_parse(page, tmp_path):
    for block in blocks_of(page):
        if block.language == "python":
            code = compiled(page, block)
            if "@tasks.register" in block.code:  # the page's commands name this task
                exec(code, {"__name__": "__main__"})
        elif block.language == "toml":
            tomllib.loads(block.code)
        elif block.language == "json":
            json.loads(block.code)
        elif block.language == "sh":
            for arguments in filter(None, map(sampan_arguments, commands_in(block.code))):
                parse_command(arguments, tmp_path)
        else:
            assert block.language in ("", "text", "console", "mermaid", "c", "dockerfile")


@pytest.mark.parametrize(
    "wrong", ["trian tag x", "train tags x", "train tag x --epoch 1", "train tag x --set hiden=1"]
)
def test_a_wrong_command_does_not_parse(wrong, tmp_path):
    (words,) = commands_in(f'job="sampan {wrong}"\nmpiexec -n 2 \\\n  $job  # a remark')
    with pytest.raises((KeyError, ValueError, typer.TyperException)):
        parse_command(sampan_arguments(words), tmp_path)


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_the_links_lead_somewhere(page):
    broken = []
    for link in links_of(page):
        file, _, anchor = link.partition("#")
        target = page.parent / file if file else page
        if not target.exists() or (anchor and anchor not in anchors_of(target)):
            broken.append(link)
    assert broken == []


def test_every_page_can_be_reached_from_the_readme():
    reached = [README]
    for page in reached:
        targets = {(page.parent / link.partition("#")[0]).resolve() for link in links_of(page)}
        reached += targets.intersection(PAGES).difference(reached)
    assert sorted(reached) == sorted(PAGES)
