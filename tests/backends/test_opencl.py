"""Finding OpenCL, building and caching its programs, and what Oclgrind makes of the kernels."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import sampan as sp

pytestmark = pytest.mark.skipif(
    not any(device.type == "opencl" for device in sp.devices()), reason="there is no OpenCL device"
)

COMMANDS = """
    from sampan.cli import main
    print(sp.devices(), main(["train", "language-model", {text!r}, "--out", {out!r}, *{flags!r}]))
    main(["version"])
"""

SCRIPT = """
    from sampan.backends.opencl.driver import Programs
    builds, compile = [], Programs._compile
    Programs._compile = lambda *arguments: builds.append(1) or compile(*arguments)
    x = sp.arange(6.0).reshape(2, 3).to("opencl")
    print(sp.compile(lambda x: (x * x).sum(1))(x).tolist())
    print(len(builds))
"""
EXPECTED = "[5.0, 50.0]"


@pytest.fixture
def accelerator():
    return sp.Device("opencl")


@pytest.fixture
def commands(tmp_path):
    text = tmp_path / "text.txt"
    text.write_text("the cat sat on the mat\n" * 100)
    return COMMANDS.format(text=str(text), out=str(tmp_path / "run"), flags=["--device", "opencl"])


@pytest.mark.parametrize("lacks", ["package", "platform"])
def test_a_machine_without_opencl_is_told_what_to_install(lacks, commands, run_python, tmp_path):
    if lacks == "package":
        hide = "    import sys; sys.modules['pyopencl'] = None"
        (output, errors), advice = run_python(hide + commands), "pip install"
    else:
        output, errors = run_python(commands, OCL_ICD_VENDORS=tmp_path)
        advice = "install your GPU's OpenCL driver"
    (line,) = errors.splitlines()
    assert line.startswith("sampan: ")
    assert advice in line
    assert output.splitlines()[0] == "[Device('cpu')] 1"
    assert output.splitlines()[-1] == f"no opencl device: {line.removeprefix('sampan: ')}"
    assert not (tmp_path / "run").exists()


def test_each_device_of_a_platform_is_offered_with_its_own_limits(accelerator, run_python):
    if "Portable Computing Language" not in accelerator.describe()["platform"]:
        pytest.skip("only PoCL can be told what devices to have")
    output, _ = run_python(
        """
        from sampan.core.device import place_for
        x = sp.arange(9000.0).reshape(3, 3000).to("opencl:0").to("opencl:1")
        print(x.device, place_for(x.device).driver.hardware.group_size, x.sum(1).tolist())
        """,
        POCL_DEVICES="pthread pthread",
        POCL_MAX_WORK_GROUP_SIZE=24,
    )
    assert output == "opencl:1 16 [4498500.0, 13498500.0, 22498500.0]"


@pytest.mark.slow
def test_processes_race_safely_into_an_empty_cache(start_python, run_python, tmp_path):
    processes = [start_python(SCRIPT, SAMPAN_CACHE_DIR=tmp_path) for _ in range(3)]
    for process in processes:
        output, errors = process.communicate(timeout=300)
        assert (process.returncode, output.splitlines()[:1]) == (0, [EXPECTED]), errors
    assert {path.suffix for path in tmp_path.iterdir()} == {".bin", ".entry"}
    assert run_python(SCRIPT, SAMPAN_CACHE_DIR=tmp_path)[0].splitlines() == [EXPECTED, "0"]


@pytest.mark.parametrize(
    ("suffix", "damage"),
    [
        (".bin", lambda contents: contents[: len(contents) // 2]),
        (".bin", lambda contents: contents[:200] + bytes(len(contents) - 200)),
        (".entry", lambda contents: b""),
        (".entry", lambda contents: b"\xff\0"),
    ],
    ids=["cut binary", "blanked binary", "empty entry", "garbled entry"],
)
def test_a_damaged_cache_is_rebuilt(suffix, damage, fresh, monkeypatch, tmp_path):
    def negated():
        return (-sp.tensor([1.0, 2.0], device=fresh().device)).tolist()

    monkeypatch.setenv("SAMPAN_CACHE_DIR", str(tmp_path))
    negated()
    (path,) = tmp_path.glob(f"*{suffix}")
    path.write_bytes(damage(path.read_bytes()))
    assert negated() == [-1, -2]
    monkeypatch.setattr("sampan.backends.opencl.driver.Programs._compile", None)
    assert negated() == [-1, -2]


def test_options_from_the_environment_get_binaries_of_their_own(fresh, monkeypatch, tmp_path):
    monkeypatch.setenv("SAMPAN_CACHE_DIR", str(tmp_path))
    for options in ("-DFIRST", "-DSECOND", "-DFIRST"):
        monkeypatch.setenv("PYOPENCL_BUILD_OPTIONS", options)
        sp.ones(2).to(fresh().device).neg()
    assert len(list(tmp_path.glob("*.entry"))) == 2


def test_a_failed_build_keeps_its_source_and_quotes_the_compiler(fresh, monkeypatch, tmp_path):
    monkeypatch.setenv("SAMPAN_CACHE_DIR", str(tmp_path))
    simulated = fresh()
    x = sp.tensor([1.0, 2.0], device=simulated.device)
    with monkeypatch.context() as patch:
        patch.setattr(simulated.driver._programs, "_prelude", "#error planted\n")
        with pytest.raises(RuntimeError, match=r"(?s)could not build .*\.cl;.*planted") as failure:
            x.neg()
    (kept,) = tmp_path.iterdir()
    assert str(kept) in str(failure.value)
    assert x.neg().tolist() == [-1, -2]


def oclgrind(kind, *faults, cache):
    """What Oclgrind reports about `oclgrind_sample.py`."""
    if not shutil.which("oclgrind"):
        pytest.skip("Oclgrind is not installed")
    log, tests = cache / "oclgrind.log", Path(__file__).parents[1]
    checks = ["--data-races", "--check-api", "--log", log]
    if kind == "gpu":  # with this check, Oclgrind crashes on the wide vectors of a CPU's products
        checks.append("--uninitialized")
    checks += ["--build-options", "-cl-opt-disable"]  # it cannot follow all that LLVM optimises
    process = subprocess.run(
        ["oclgrind", *checks, sys.executable, tests / "oclgrind_sample.py", kind, *faults],
        env={**os.environ, "SAMPAN_CACHE_DIR": str(cache)},
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert process.returncode == 0, process.stderr + log.read_text()
    return log.read_text() + re.sub(r"\d+ warnings? generated.\n", "", process.stderr)


@pytest.mark.parametrize("kind", ["cpu", "gpu"])
@pytest.mark.slow
def test_oclgrind_finds_nothing_in_a_sample_of_the_kernels(kind, tmp_path):
    assert oclgrind(kind, cache=tmp_path) == ""


@pytest.mark.parametrize(
    ("fault", "report"), [("no barriers", "data race"), ("short blocks", "Invalid write")]
)
@pytest.mark.slow
def test_oclgrind_finds_a_planted_fault(fault, report, tmp_path):
    assert report in oclgrind("gpu", fault, cache=tmp_path)
