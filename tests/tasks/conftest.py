import os

import pytest


@pytest.fixture(scope="module", autouse=True)
def _without_waiting_for_the_disk():
    """These runs have hundreds of tiny epochs, each with a checkpoint. No power is cut here."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "fsync", lambda descriptor: None)
        yield
