"""docs/limits.md against the source, and the refusals that no test of their own area meets.

A constant whose name starts with MAX_ is a limit that users can meet, and the page has a row for
it. One that only tunes, or shortens a message, has another prefix, such as _MOST_.
"""

import ast
import re
from pathlib import Path

import pytest
from onnx_suite import model_of

import sampan as sp
from sampan.core.deferred.programs import backend_at
from sampan.formats import caffe, onnx
from sampan.formats.onnx.exporter import export
from sampan.formats.weights import binary
from sampan.tasks import classify_images, series, translate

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


@pytest.mark.parametrize("read", [onnx.load, caffe.read_mean], ids=["ONNX", "Caffe"])
def test_a_file_too_large_for_protobuf_is_not_read(tmp_path, read):
    with (tmp_path / "huge").open("wb") as file:
        file.truncate(2**31)  # a hole, which takes no room
    with pytest.raises(ValueError, match=r"has 2,147,483,648 bytes, .* may have 2,147,483,647"):
        read(tmp_path / "huge")


def test_too_many_weights_are_not_exported(tmp_path, monkeypatch):
    pytest.importorskip("onnx", reason="install the onnx extra")
    monkeypatch.setattr(export, "MAX_BYTES", 400)
    with pytest.raises(ValueError, match="weights"):
        onnx.export(sp.nn.Linear(10, 10), (sp.ones(2, 10),), tmp_path / "a.onnx")
    assert not (tmp_path / "a.onnx").exists()


def test_a_stored_tensor_has_at_most_32_axes():
    assert binary.sizes([1] * 32, "w") == (1,) * 32
    with pytest.raises(ValueError, match="sizes of w"):
        binary.sizes([1] * 33, "w")


def test_an_onnx_value_has_at_most_32_axes(tmp_path):
    pytest.importorskip("onnx", reason="install the onnx extra")
    axes = ", ".join("1" * 33)
    model = model_of(f"(float[{axes}] x) => (float[{axes}] y) {{ y = Relu(x) }}")
    (tmp_path / "a.onnx").write_bytes(model.SerializeToString())
    with pytest.raises(ValueError, match="33 axes is beyond the limit of 32"):
        onnx.load(tmp_path / "a.onnx")


def test_scans_that_are_nested_too_deeply_are_refused(monkeypatch):
    if backend_at(None).toolchain is None:
        pytest.skip("there is no C compiler")
    monkeypatch.setattr("sampan.backends.cpu.commands.MAX_SCAN_DEPTH", 1)

    def folded(state, xs):
        return (sp.scan(folded, state, xs)[0] if xs.ndim else state * xs), None

    with pytest.raises(ValueError, match="scans can be nested at most 1 deep"):
        sp.compile(folded)(sp.ones(()), sp.ones(2, 2))


def test_a_huge_random_draw_is_refused():
    with pytest.raises(ValueError, match="one random draw holds at most"):
        sp.rand(2**31)


@pytest.mark.parametrize(
    ("task", "name", "most"),
    [
        (classify_images, "size", 4096),
        (classify_images, "shift", 1023),
        (series, "window", 99_999),
        (translate, "beam", 999),
    ],
)
def test_a_setting_past_its_limit_is_refused_before_any_file_is_read(tmp_path, task, name, most):
    with pytest.raises(ValueError, match=f"{name} must be .*below {most + 1}"):
        task.train("absent", tmp_path, **{name: most + 1})
