"""What a user gets from `pip install`, and what the manual tells them about it."""

import email
import re
import tomllib
import zipfile
from importlib import metadata
from pathlib import Path

import pytest

import sampan as sp
from sampan.extras import install_advice

ROOT = Path(__file__).parents[1]
SOURCE = ROOT / "src"
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
PAGE = (ROOT / "docs" / "installing.md").read_text("utf-8")


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    build = pytest.importorskip("hatchling.build", reason="install the dev extra")
    folder = tmp_path_factory.mktemp("wheel")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(ROOT)
        name = build.build_wheel(folder)
    assert name == f"sampan-{sp.__version__}-py3-none-any.whl"
    with zipfile.ZipFile(folder / name) as archive:
        yield archive


def test_the_wheel_holds_every_source_and_data_file_and_the_licence(wheel):
    files = [x for x in SOURCE.rglob("*") if x.is_file() and "__pycache__" not in x.parts]
    about = ["METADATA", "RECORD", "WHEEL", "entry_points.txt", "licenses/LICENSE"]
    expected = {x.relative_to(SOURCE).as_posix() for x in files}
    expected |= {f"sampan-{sp.__version__}.dist-info/{name}" for name in about}
    assert set(wheel.namelist()) == expected


def test_the_advice_for_an_extra_names_its_packages(wheel, monkeypatch):
    about = email.message_from_bytes(wheel.read(f"sampan-{sp.__version__}.dist-info/METADATA"))
    monkeypatch.setattr(metadata, "requires", lambda _: about.get_all("Requires-Dist"))
    assert install_advice("mpi") == (
        'install the mpi extra: pip install "mpi4py>=4.1" "mpich>=4.3; (sys_platform != \'win32\')"'
    )


def test_the_manual_has_every_extra():
    extras = re.findall(r"^\| `([a-z]+)` \|", PAGE, re.MULTILINE)
    assert sorted(extras) == sorted(PROJECT["optional-dependencies"])


def test_the_manual_has_every_environment_variable():
    source = "".join(path.read_text("utf-8") for path in SOURCE.rglob("*.py"))
    private = {"SAMPAN_LAUNCHER_STREAMS"}  # from the launcher to its ranks
    read = set(re.findall(r'"(SAMPAN_[A-Z_]+)"', source)) - private
    assert set(re.findall(r"^\| `(SAMPAN_(?!TEST_)\w+)` \|", PAGE, re.MULTILINE)) == read
