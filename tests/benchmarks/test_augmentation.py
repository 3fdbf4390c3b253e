import numpy as np

import sampan as sp
from benchmarks import augmentation
from sampan.data import read_images


def test_both_sides_take_the_same_number_of_steps(monkeypatch, tmp_path):
    class Counting(sp.nn.Module):
        def __init__(self, network, images):
            self.logits = sp.nn.Parameter(sp.zeros(1, 2))
            self.register_buffer("steps", steps)

        def forward(self, pixels):
            self.steps.add_(1)
            return self.logits.expand(pixels.shape[0], 2)

    steps = sp.zeros(())
    monkeypatch.setattr(augmentation, "Classifier", Counting)
    np.savez(tmp_path / "set.npz", images=np.zeros((12, 8, 8, 3), np.uint8), labels=[0, 1] * 6)
    for turn in augmentation.epochs("", read_images(tmp_path / "set.npz"), batch=2).values():
        steps.zero_()
        turn()
        assert steps.item() == 6
