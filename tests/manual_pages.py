"""The README and the pages under docs/: their blocks of code, commands, links and anchors.

A comment on the line before a block, which readers do not see, changes what the tests do with it:

    <!-- test: not run, since it needs a GPU -->    it is only compiled or parsed
    <!-- test: run -->                              a shell block is run, as the README's all are

A block whose first line is a comment with a file's name, such as `# net.toml`, is saved as that.
"""

import re
import shlex
from collections import Counter
from itertools import groupby
from pathlib import Path
from string import Template
from typing import NamedTuple

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]

_FENCED = re.compile(
    r"(?:^<!-- test: (?P<mark>run|not run, .+) -->\n+)?"
    r"^```(?P<language>\w*)\n(?P<code>(?s:.*?))^```$",
    re.MULTILINE,
)
_SEPARATORS = {"|", "||", "&&", ";", ":", "&", ">", ">>", "<"}  # mpiexec's is the colon
_LAUNCHERS = {"mpiexec", "srun", "-n"}


class Block(NamedTuple):
    language: str
    code: str
    line: int  # of the opening fence, from 1
    mark: str

    @property
    def file_name(self):
        found = re.match(r"# ([\w-]+\.\w+)\n", self.code)
        return found and found[1]


def name_of(page):
    return page.relative_to(ROOT).as_posix()


def blocks_of(page):
    text = page.read_text(encoding="utf-8")
    blocks = [
        Block(x["language"], x["code"], text.count("\n", 0, x.start("code")), x["mark"] or "")
        for x in _FENCED.finditer(text)
    ]
    assert text.count("```") == 2 * len(blocks), "a fence is indented, or not closed"
    assert text.count("<!-- test") == sum(bool(x.mark) for x in blocks), "a mark is misspelt"
    return blocks


def prose_of(page):
    return _FENCED.sub("", page.read_text(encoding="utf-8"))


def commands_in(script):
    """The words of each simple command, with the script's own variables filled in."""
    variables = {}
    for line in script.replace("\\\n", " ").splitlines():
        lexer = shlex.shlex(Template(line).safe_substitute(variables), None, True, "|&;<>")
        lexer.whitespace_split = True
        for is_separator, group in groupby(lexer, _SEPARATORS.__contains__):
            words = [] if is_separator else list(group)
            while words and (assigned := re.fullmatch(r"(\w+)=(.*)", words[0])):
                variables[assigned[1]] = assigned[2]
                del words[0]
            if words:
                yield words


def sampan_arguments(words):
    """What a command hands to `sampan`, itself or through a launcher; or else None."""
    if "sampan" in words and words[0] in {"sampan", *_LAUNCHERS}:
        return words[words.index("sampan") + 1 :]
    return None


def links_of(page):
    """The targets that are not on the web."""
    without_code = re.sub(r"`[^`\n]*`", "code", prose_of(page))
    targets = re.findall(r"\]\(([^)\s]+)\)", without_code)
    return [target for target in targets if not re.match(r"https?://", target)]


def anchors_of(page):
    """As GitHub makes them from the headings."""
    seen = Counter()
    for heading in re.findall(r"^#+ (.+)$", prose_of(page), re.MULTILINE):
        slug = re.sub(r"\]\(.*?\)|[^\w\- ]", "", heading.lower()).replace(" ", "-")
        yield f"{slug}-{seen[slug]}" if seen[slug] else slug
        seen[slug] += 1
