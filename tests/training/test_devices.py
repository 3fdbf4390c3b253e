"""Training on an accelerator reaches the CPU's loss, and a run can move between the two."""

import numpy as np
import pytest
from division_cases import CASES, built, parts_of, weights_of, written_out
from helpers import assert_close, assert_same
from training_cases import At, Crash, crash

import sampan as sp
from sampan import nn, optim
from sampan.formats import Snapshot
from sampan.metrics import Accuracy


def stripes(count):
    """Noisy images with a bright row, a bright column or neither."""
    images, labels = sp.randn(count, 1, 8, 8) * 0.3, sp.arange(count) % 3
    images[0::3, :, 3] += 1
    images[1::3, :, :, 4] += 1
    return images, labels


def fit(device, **options):
    sp.manual_seed(0)
    layers = [nn.Conv2d(1, 4, 3, bias=False), nn.BatchNorm2d(4), nn.ReLU(), nn.MaxPool2d(2)]
    model = nn.Sequential(*layers, nn.Flatten(), nn.Dropout(0.1), nn.Linear(36, 3)).to(device)
    *batches, valid = (stripes(12) for _ in range(5))
    optimizer = optim.SGD(model.parameters(), lr=0.05, momentum=0.8)
    callbacks = options.pop("callbacks", ())
    trainer = sp.Trainer(model, optimizer, metrics=[Accuracy()], callbacks=callbacks)
    return model, trainer.fit(batches, [valid], epochs=5, **options)[-1]


def assert_alike(run, expected):
    (model, record), (expected_model, expected_record) = run, expected
    assert_close(model.state_dict(), expected_model.state_dict(), scale=1)
    for name in ("loss", "valid_loss", "valid_accuracy"):
        assert record[name] == pytest.approx(expected_record[name], rel=1e-4)


def test_a_convolutional_network_reaches_the_cpus_loss(accelerator, tmp_path):
    model, record = run = fit(accelerator)
    assert_alike(run, fit("cpu"))
    assert record["valid_loss"] < 0.1
    assert {x.device for x in model.state_dict().values()} == {accelerator}

    Snapshot(model.state_dict()).save(tmp_path / "model.safetensors")
    assert_same(Snapshot.load(tmp_path / "model.safetensors").tensors, model.state_dict())


@pytest.mark.parametrize("starts_on_the_cpu", [True, False])
def test_a_run_resumes_on_another_device(accelerator, starts_on_the_cpu, tmp_path):
    first, second = ("cpu", accelerator) if starts_on_the_cpu else (accelerator, "cpu")
    with pytest.raises(Crash):
        fit(first, out=tmp_path, save_every=3, callbacks=[At(7, crash)])
    resumed = fit(second, out=tmp_path, resume=True, callbacks=[At(6, crash)])  # which is past
    assert_alike(resumed, fit("cpu"))


@pytest.mark.slow
def test_a_loss_is_divided_and_its_gradient_checked_on_an_accelerator(accelerator):
    case = CASES["two counts"]
    model, optimizer, loss, batches = built(case)
    model.to(accelerator)
    trainer = sp.Trainer(model, optimizer, loss, accumulation=2, progress=False)
    trainer.fit([part for batch in batches for part in parts_of(batch, case.dims, (4, 4))])
    np.testing.assert_allclose(weights_of(model), written_out(case)[0], atol=1e-5)

    before, (x, y) = weights_of(model), batches[0]
    with pytest.raises(FloatingPointError, match="a gradient"):
        sp.Trainer(model, optimizer, lambda o, t: (o * 0).sqrt().mean()).fit([(x, y)])
    np.testing.assert_array_equal(weights_of(model), before)

    noisy = nn.Sequential(model, nn.BatchNorm1d(4), nn.Dropout()).to(accelerator)
    root = lambda o, t: o.square().mean().sqrt()  # noqa: E731
    sp.Trainer(noisy, optimizer, root, accumulation=2).fit(batches[:2])
    assert noisy[1].num_batches_tracked.item() == 2
