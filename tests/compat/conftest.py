import os
import subprocess
import sys
import textwrap

import pytest
from helpers import ON_NUMPY


@pytest.fixture
def sampan_run(tmp_path):
    """Runs `sampan run` on a script with this code, in `tmp_path`."""

    def run(code, *arguments, options=()):
        (tmp_path / "train.py").write_text(textwrap.dedent(code).lstrip())
        command = [sys.executable, "-m", "sampan", "run", *options, "train.py", *arguments]
        environment = os.environ | ON_NUMPY
        return subprocess.run(
            command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=120
        )

    return run
