import pytest

from sampan.core.device import backend_at


@pytest.fixture(scope="module")
def without_c():
    """Functions are traced as ever, but run on NumPy, which spares building hundreds of kernels."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(backend_at(None), "toolchain", None)
        patch.setattr(backend_at(None), "_has_warned", True)
        yield
