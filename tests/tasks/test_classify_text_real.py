import os
from pathlib import Path

import pytest

from sampan.tasks import classify_text


def test_the_default_is_level_with_a_linear_svm_on_real_data(tmp_path):
    folder = Path(os.environ.get("SAMPAN_TEST_DATA", "absent"), "sst2")
    if not folder.is_dir():
        pytest.skip("SAMPAN_TEST_DATA has no sst2")
    model, _ = classify_text.train(
        folder / "stsa.binary.train", tmp_path, folder / "stsa.binary.dev", device="cpu"
    )
    assert model.evaluate(folder / "stsa.binary.test")["accuracy"] >= 0.813
