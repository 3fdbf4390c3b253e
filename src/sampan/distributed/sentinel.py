"""A way for a process to act after it has been killed."""

from __future__ import annotations

import contextlib
import os
import subprocess
from collections.abc import Sequence


class Sentinel:
    """A shell that runs `script` on `arguments` if this process ends without dismissing it.

    It sleeps on a pipe that the system closes however the process ends, SIGKILL included.
    """

    def __init__(
        self, script: str, *arguments: str, holding: Sequence[int] = (), detached: bool = False
    ) -> None:
        """It keeps the descriptors `holding` open. If `detached`, it outlives the process group."""
        self._shell = None
        if os.name == "posix":
            self._shell = subprocess.Popen(
                [
                    "/bin/sh",
                    "-c",
                    f"read -r line || {{ {script}; }}",
                    "sampan-sentinel",
                    *arguments,
                ],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                pass_fds=holding,
                start_new_session=detached,
            )
            os.register_at_fork(after_in_child=self._let_go)

    def dismiss(self) -> None:
        if self._shell:
            shell, self._shell = self._shell, None
            shell.communicate(b"\n")

    def _let_go(self) -> None:
        """A forked child's copy of the pipe would hide its parent's end."""
        if self._shell and self._shell.stdin:
            with contextlib.suppress(OSError):
                self._shell.stdin.close()
