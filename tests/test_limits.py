"""docs/limits.md against the source.

A constant whose name starts with MAX_ is a limit that users can meet, and the page has a row for
it. One that only tunes, or shortens a message, has another prefix, such as _MOST_.
"""

import ast
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
SOURCE = ROOT / "src" / "sampan"
ROW = re.compile(r"^\|[^|]+\| ([^|]+) \|[^|]*\| `([\w.]+)\.(_?MAX_\w+)` \|$", re.MULTILINE)
VALUE = re.compile(r"([\d,]+)(?:\^(\d+))?(?: - (\d+))?(?: ([KMG])iB)?")
UNITS = {None: 1, "K": 2**10, "M": 2**20, "G": 2**30}


def number(text):
    """What "1,000", "2^31 - 1" or "4 MiB" stands for."""
    base, power, less, unit = VALUE.fullmatch(text).groups()
    return (int(base.replace(",", "")) ** int(power or 1) - int(less or 0)) * UNITS[unit]


def limits_in(text):
    """Read without importing, since some modules need an extra."""
    for node in ast.walk(ast.parse(text)):
        match node:
            case ast.Assign([ast.Tuple(targets)], ast.Tuple(values)):
                pairs = zip(targets, values, strict=False)
            case ast.Assign([target], value) | ast.AnnAssign(target, _, value):
                pairs = [(target, value)]
            case _:
                pairs = []
        for target, value in pairs:
            if isinstance(target, ast.Name) and re.match(r"_?MAX_", target.id):
                yield target.id, eval(ast.unparse(value), {})


@pytest.fixture(scope="module")
def defined():
    """The value of each limit, by its module and its name."""
    return {
        (".".join(path.relative_to(SOURCE).with_suffix("").parts), name): value
        for path in SOURCE.rglob("*.py")
        if "MAX_" in (text := path.read_text("utf-8"))
        for name, value in limits_in(text)
    }


@pytest.fixture(scope="module")
def stated():
    """The value in each row, by the package that holds its constant and the constant's name."""
    rows = ROW.findall((ROOT / "docs" / "limits.md").read_text("utf-8"))
    return {(package, name): number(value) for value, package, name in rows}


def is_meant(row, constant):
    (package, name), (module, own_name) = row, constant
    return name == own_name and f"{module}.".startswith(f"{package}.")


def test_each_stated_value_is_that_of_one_constant(stated, defined):
    found = {row: [x for key, x in defined.items() if is_meant(row, key)] for row in stated}
    assert found == {row: [value] for row, value in stated.items()}


def test_each_limit_in_the_source_is_stated(stated, defined):
    lacking = [key for key in defined if not any(is_meant(row, key) for row in stated)]
    assert not lacking, "add a row to docs/limits.md, or name a tuning constant _MOST_..."
