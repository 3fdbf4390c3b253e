"""The words in which a device's kernels report a failed check."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from sampan.backends.gpu.driver import Driver
from sampan.backends.gpu.memory import Pool
from sampan.backends.gpu.plan import Check


class Status:
    """The host reads it while the rest of the program runs. Until then, kernels that write state
    read it themselves.
    """

    def __init__(self, driver: Driver, pool: Pool) -> None:
        self._driver = driver
        self._words = np.zeros(2, np.int64)
        self._block = pool.take(self._words.nbytes)
        self.handle = self._block.handle
        self._is_clear = False
        self._wait: Callable[[], object]

    def clear(self) -> None:
        """For a run to start with. Only a run that failed or was interrupted leaves work here."""
        if not self._is_clear:
            self._driver.upload(self.handle, np.zeros_like(self._words))
        self._is_clear = False

    def fetch(self) -> None:
        self._wait = self._driver.download(self._words, self.handle, 0)

    def raise_if_failed(self, checks: Sequence[Check]) -> None:
        self._wait()
        if self._words[0]:
            number = int(self._words.view(np.int32)[0])
            failure, bound = checks[number - 1]
            raise failure.error(int(self._words[1]), bound)
        self._is_clear = True
