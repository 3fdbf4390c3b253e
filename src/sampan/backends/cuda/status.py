"""A status that a kernel writes to the host, so that a graph is one straight line of launches."""

from __future__ import annotations

import numpy as np
from cuda.bindings import driver as cu

from sampan.backends.cuda.calls import is_done
from sampan.backends.cuda.driver import CudaDriver
from sampan.backends.cuda.uploads import pinned
from sampan.backends.gpu.kernel import written_kernel
from sampan.backends.gpu.memory import Pool
from sampan.backends.gpu.plan import Launch
from sampan.backends.gpu.status import Status

_PENDING = -1  # no check has this number


class PinnedStatus(Status):
    def __init__(self, driver: CudaDriver, pool: Pool) -> None:
        super().__init__(driver, pool)
        self._stream = driver.stream
        self._words = pinned(self._words.nbytes).view(np.int64)
        self._wait = self._watch
        kernel = written_kernel("cuda/kernels/report.cu", "report", (1, 1))
        driver.build([kernel])
        self._addresses = self.handle, self._words.ctypes.data
        self._report = driver.launcher(kernel, Launch(kernel, (1, 1, 1), self._addresses))

    def clear(self) -> None:
        if not self._is_clear:  # the report of a run that was interrupted may be yet to come
            self._driver.synchronize()
        super().clear()
        self._words[0] = _PENDING

    def fetch(self) -> None:
        self._report(*self._addresses)

    def _watch(self) -> None:
        """It spins, as CUDA's own waits do. The query lets other threads run and sees any fault."""
        while self._words[0] == _PENDING and not is_done(cu.cuStreamQuery(self._stream)):
            pass
