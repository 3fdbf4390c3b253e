import os
import subprocess
import sys
import textwrap

import pytest

from sampan.core.deferred.programs import backend_at


@pytest.fixture
def backend(monkeypatch):
    """The CPU backend, with its toolchain and thread count put back afterwards."""
    backend = backend_at(None)
    if backend.toolchain is None:
        pytest.skip("there is no C compiler")
    monkeypatch.setattr(backend, "toolchain", backend.toolchain)
    monkeypatch.setattr(backend, "threads", backend.threads)
    return backend


@pytest.fixture
def start_python():
    """Start a script in a new process, with some environment variables set."""

    def start(script, **variables):
        return subprocess.Popen(
            [sys.executable, "-c", "import sampan as sp\n" + textwrap.dedent(script)],
            env={**os.environ, **{name: str(value) for name, value in variables.items()}},
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )

    return start


@pytest.fixture
def run_python(start_python):
    """Run a script that must succeed, and return its output and its errors."""

    def run(script, **variables):
        process = start_python(script, **variables)
        try:
            output, errors = process.communicate(timeout=180)
        finally:
            process.kill()
        assert process.returncode == 0, errors
        return output.strip(), errors

    return run
