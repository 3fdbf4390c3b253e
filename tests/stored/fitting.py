"""The program whose checkpoint is stored. Like a user's, it must go on working unchanged."""

import numpy as np

import sampan as sp
from sampan import nn, optim
from sampan.data import Dataset, Loader
from sampan.nn import functional as F
from sampan.training import EarlyStopping


def fit(out):
    """The final weights."""
    sp.manual_seed(0)
    x = np.sin(np.arange(24 * 16, dtype=np.float32) ** 2 % 11).reshape(24, 1, 4, 4)
    rows = Dataset({"x": x, "y": (x.sum((1, 2, 3)) > 0).astype(np.int64)})
    model = nn.Sequential(
        *(nn.Conv2d(1, 2, 3, bias=False), nn.BatchNorm2d(2), nn.ReLU(), nn.Flatten()),
        *(nn.Dropout(0.25), nn.Linear(8, 2)),
    )
    optimizer = optim.AdamW(model.parameters(), lr=0.05)
    trainer = sp.Trainer(
        model,
        optimizer,
        F.cross_entropy,
        scheduler=optim.lr_scheduler.StepLR(optimizer, 5, 0.5),
        callbacks=[EarlyStopping(5)],
        progress=False,
    )
    batches, valid = (Loader(rows, ["x", "y"], 6, shuffle=each) for each in (True, False))
    trainer.fit(batches, valid, epochs=3, out=out, resume=True, save_every=6, keep=1)
    return model.state_dict()
