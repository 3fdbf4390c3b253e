import pytest
from helpers import real_data

from sampan.tasks import classify_text


@pytest.mark.slow
def test_the_default_is_level_with_a_linear_svm_on_real_data(tmp_path):
    folder = real_data("sst2")
    model, _ = classify_text.train(
        folder / "stsa.binary.train", tmp_path, folder / "stsa.binary.dev", device="cpu"
    )
    assert model.evaluate(folder / "stsa.binary.test")["accuracy"] >= 0.813
