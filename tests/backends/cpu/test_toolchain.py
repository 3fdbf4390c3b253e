"""Finding a compiler, doing without one, and the kernel cache."""

import os

import pytest

import sampan as sp
from sampan import nn
from sampan.backends.cpu import toolchain as tools
from sampan.backends.interface import DeviceError

SCRIPT = """
    from sampan.core.deferred.programs import backend_at
    w = sp.ones(40, 40, requires_grad=True)

    @sp.compile
    def step(xs):
        sp.scan(lambda h, x: (h @ w / 40 + x, None), sp.zeros(3, 40), xs)[0].sum().backward()
        return w.grad.sum()

    print([round(step(sp.ones(n, 3, 40)).item()) for n in (2, 3, 4)])
    toolchain = backend_at(None).toolchain
    print(toolchain and toolchain.builds)
"""
# Each of 3 * 40 * 40 terms is the sum of the earlier states, 1, 1 + 2 and 1 + 2 + 3, over 40.
EXPECTED = "[120, 480, 1200]"


@pytest.mark.slow
def test_processes_race_safely_into_an_empty_cache(backend, start_python, run_python, tmp_path):
    processes = [start_python(SCRIPT, SAMPAN_CACHE_DIR=tmp_path) for _ in range(3)]
    for process in processes:
        output, errors = process.communicate(timeout=300)
        assert (process.returncode, output.splitlines()[:1]) == (0, [EXPECTED]), errors
    assert all(path.is_file() and path.stat().st_size for path in tmp_path.iterdir())
    assert run_python(SCRIPT, SAMPAN_CACHE_DIR=tmp_path)[0].splitlines() == [EXPECTED, "0"]


def test_a_race_between_two_batches_that_begin_alike_loses_no_kernel(
    backend, monkeypatch, tmp_path
):
    monkeypatch.setenv("SAMPAN_CACHE_DIR", str(tmp_path))
    function = '__attribute__((visibility("default"))) int {}(void) {{ return 7; }}\n'
    shared, own, theirs = (tools.Unit("", (), function.format(name)) for name in "abc")
    toolchain, publish = tools.Toolchain(backend.toolchain.command), tools.cache.publish

    def publish_and_be_overtaken(path, build):
        monkeypatch.setattr(tools.cache, "publish", publish)
        publish(path, build)
        toolchain._build_together([shared, theirs])

    monkeypatch.setattr(tools.cache, "publish", publish_and_be_overtaken)
    assert toolchain.load([shared, own], jobs=1)[own].b() == 7


@pytest.mark.parametrize(
    ("files", "damage"),
    [
        ("*.so", lambda data: data[: len(data) // 3]),
        ("*.so", lambda data: data[:4096] + bytes(len(data) - 4096)),
        ("*.entry", lambda data: b""),
        ("*.entry", lambda data: b"\xff" + data),
    ],
    ids=["cut", "zeroed", "empty entry", "garbled entry"],
)
def test_a_damaged_cache_is_rebuilt(backend, monkeypatch, tmp_path, files, damage):
    monkeypatch.setenv("SAMPAN_CACHE_DIR", str(tmp_path))
    unit = tools.Unit("", (), '__attribute__((visibility("default"))) int a(void) { return 7; }')
    toolchain = tools.Toolchain(backend.toolchain.command)
    toolchain._build_together([unit])
    (path,) = tmp_path.glob(files)
    path.write_bytes(damage(path.read_bytes()))
    assert (toolchain.load([unit], jobs=1)[unit].a(), toolchain.builds) == (7, 1)
    assert tools.cache.find([toolchain._entry(unit)])


def test_without_a_compiler_programs_run_on_numpy_after_one_warning(run_python):
    output, errors = run_python(SCRIPT, SAMPAN_CC="none", PYTHONWARNINGS="always")
    assert output.splitlines() == [EXPECTED, "None"]
    assert errors.count("no C compiler was found") == 1


def test_zig_serves_a_machine_without_a_compiler(monkeypatch, tmp_path):
    pytest.importorskip("ziglang", reason="install the cc extra to test with Zig's compiler")
    monkeypatch.delenv("SAMPAN_CC", raising=False)
    monkeypatch.setenv("PATH", str(tmp_path))
    assert "ziglang" in tools.find_toolchain().command


def test_an_unwritable_cache_warns_and_still_works(backend, run_python, tmp_path):
    (tmp_path / "file").touch()
    script = "print(sp.compile(lambda x: x + 1)(sp.ones(())).item())"
    output, errors = run_python(script, SAMPAN_CACHE_DIR=tmp_path / "file" / "cache")
    assert output == "2.0"
    assert "cannot write to the kernel cache" in errors


def test_a_compiler_that_is_not_there_is_named(monkeypatch):
    monkeypatch.setenv("SAMPAN_CC", "no-such-compiler -O1")
    with pytest.raises(DeviceError, match="cannot run no-such-compiler"):
        tools.find_toolchain()


def test_a_failed_build_leaves_nothing_in_the_cache(backend, monkeypatch, tmp_path):
    monkeypatch.setenv("SAMPAN_CACHE_DIR", str(tmp_path))
    with pytest.raises(tools.CompilerError, match="broken"):
        backend.toolchain.load([tools.Unit("#error broken", ())], jobs=1)
    assert not list(tmp_path.iterdir())


def test_new_lengths_need_no_trace_and_no_build(backend):
    model = nn.LSTM(5, 9, num_layers=2)
    optimizer = sp.optim.Adam(model.parameters())

    @sp.compile
    def step(x):
        optimizer.zero_grad()
        model(x)[0].mean().backward()
        optimizer.step()

    for length in (30, 31):
        step(sp.randn(length, 4, 5))
    builds = backend.toolchain.builds
    for length in range(1, 21):
        step(sp.randn(length, 4, 5))
    assert (step.traces, backend.toolchain.builds) == (2, builds)


def test_importing_sampan_loads_neither_the_compiler_nor_the_shell(run_python):
    script = "import sys; print(*sys.modules)"
    loaded = set(run_python(script)[0].split())
    assert "sampan.nn" in loaded
    assert not loaded & {
        "sampan.compiler",
        "sampan.backends",
        "rich",
        "typer",
        "safetensors",
        "torch",
    }


@pytest.mark.skipif(not hasattr(os, "fork"), reason="this system has no fork")
def test_a_child_forked_during_another_threads_trace_can_compile(run_python):
    script = """
        import os, threading
        tracing, forked = threading.Event(), threading.Event()

        def slow(x):
            tracing.set()
            forked.wait()
            return x

        threading.Thread(target=sp.compile(slow), args=[sp.ones(())]).start()
        tracing.wait()
        if os.fork() == 0:
            print(sp.compile(lambda x: x + 1)(sp.ones(())).item(), flush=True)
            os._exit(0)
        os.wait()
        forked.set()
    """
    assert run_python(script)[0] == "2.0"
