import numpy as np
import pytest
from helpers import assert_close
from PIL import Image

import sampan as sp
from sampan import tasks
from sampan.tasks.rbm import Reconstruction, train
from sampan.training import Trainer
from sampan.zoo.images.network import ImageShape

SMALL = {"hidden": 9, "batch_size": 18, "lr": 0.5, "device": "cpu"}
BARS = np.random.default_rng(0).integers(2, size=(40, 4, 1), dtype="u1").repeat(6, 2) * 255


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


@pytest.mark.parametrize(("steps", "compile"), [(1, False), (3, False), (2, True)])
def test_an_update_is_that_of_contrastive_divergence(steps, compile):
    network = Reconstruction(ImageShape(1, 4, 6), 9, steps)
    weight, b, c = (x.detach().normal_().numpy() for x in network.parameters())
    sp.manual_seed(1)
    start = end = BARS[:18].reshape(18, 24) / np.float32(255)
    for _ in range(steps):
        sampled = sp.rand(18, 9).numpy() < sigmoid(end @ weight.T + c)
        end = sigmoid(sampled @ weight + b)
    first, last = (sigmoid(x @ weight.T + c) for x in (start, end))
    changes = (first.T @ start - last.T @ end) / 18, (start - end).mean(0), (first - last).mean(0)

    sp.manual_seed(1)
    optimizer = sp.optim.SGD(network.parameters(), 1.0)
    trainer = Trainer(network, optimizer, network.loss, count=len, compile=compile, progress=False)
    (record,) = trainer.fit([(BARS[:18, None],) * 2])
    expected = [x + change for x, change in zip((weight, b, c), changes, strict=True)]
    assert_close(list(network.parameters()), expected)
    error = np.square(sigmoid(first @ weight + b) - start).sum(1).mean()
    assert record["loss"] == pytest.approx(error, rel=1e-5)


@pytest.mark.on_numpy
def test_from_images_to_features(tmp_path):
    data, run = tmp_path / "bars.npz", tmp_path / "run"
    np.savez(data, images=BARS)
    _, scores = train(data, run, epochs=25, **SMALL)
    assert scores["reconstruction_error"] < scores["initial_reconstruction_error"] / 2
    assert train(data, run, resume=True, epochs=25, **SMALL)[1] == scores

    model = tasks.load(run, "cpu")
    weight, b, c = (x.detach().numpy() for x in model.network.parameters())
    visible = BARS.reshape(40, 24) / np.float32(255)
    hidden = sigmoid(visible @ weight.T + c)
    assert_close(model.predict_files(data).array, hidden)
    assert model.predict(BARS[:2]) == [{"features": pytest.approx(x, 1e-5)} for x in hidden[:2]]
    np.savez(tmp_path / "parts.npz", x_train=BARS[2:], x_test=BARS[:2])
    assert_close(model.predict_files(tmp_path / "parts.npz", split="test").array, hidden[:2])
    error = np.square(sigmoid(hidden @ weight + b) - visible).sum(1).mean()
    assert model.evaluate(data) == pytest.approx(
        {"reconstruction_error": error, "examples": 40, "skipped": 0}, 1e-4
    )

    with Image.open(run / "filters.png") as picture:
        tile = np.asarray(picture)[1:5, 8:14].ravel()
    np.testing.assert_allclose(tile / 127.5 - 1, weight[1] / abs(weight[1]).max(), atol=0.005)


@pytest.mark.on_numpy
def test_photographs_are_brought_to_one_size(tmp_path):
    photos = tmp_path / "photos"
    photos.mkdir()
    for n in range(4):
        Image.new("RGB", (100, 70 + 20 * n), (60 * n, 0, 9)).save(photos / f"{n}.jpg")
    model, _ = train(photos, tmp_path / "run", steps=1, **SMALL)
    assert model.shape == (3, 32, 32)
    assert model.predict_files(photos).array.shape == (4, 9)
    np.savez(bars := tmp_path / "bars.npz", images=BARS)
    assert train(bars, tmp_path / "more", steps=1, model=tmp_path / "run")[0].shape == (3, 32, 32)

    whole = model.predict_files(photos).array
    (photos / "1.jpg").write_bytes(b"")
    with pytest.raises(ValueError, match=r"1\.jpg is empty.*skip_unreadable"):
        model.predict_files(photos)
    whole[1] = np.nan
    with pytest.warns(UserWarning, match="skipped 1 of 4"):
        rows = model.predict_files(photos, skip_unreadable=True).array
    np.testing.assert_allclose(rows, whole, atol=1e-5)


@pytest.mark.on_numpy
def test_images_that_were_learnt_are_never_held_out(tmp_path):
    noise = np.random.default_rng(0).integers(256, size=(20, 4, 6), dtype="u1")
    np.savez(data := tmp_path / "copies.npz", images=np.tile(noise, (3, 1, 1)))
    _, scores = train(data, tmp_path / "run", steps=1, **SMALL)
    assert scores["examples"] == 6  # the three copies of each of two images

    np.savez(valid := tmp_path / "valid.npz", images=np.concatenate([noise[:5], BARS[:2]]))
    assert train(data, tmp_path / "valid", valid, steps=1, **SMALL)[1]["examples"] == 2
    with pytest.warns(UserWarning, match="no validation scores"):
        assert train(data, tmp_path / "more", model=tmp_path / "valid", steps=1)[1] == {}
    assert (tmp_path / "more" / "filters.png").exists()
