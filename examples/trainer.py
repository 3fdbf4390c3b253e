"""`Trainer` learns to tell three spirals apart, and can be stopped and resumed.

Press Ctrl-C and start it again, or start it again with more epochs: it goes on where it was.
"""

import argparse
import math

import sampan as sp
from sampan import metrics, nn, optim
from sampan.utils.data import DataLoader, TensorDataset, random_split

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--epochs", type=int, default=50)
parser.add_argument("--out", default="runs/spirals")
args = parser.parse_args()

sp.manual_seed(0)
arms, radii = sp.randint(3, (1600,)), sp.rand(1600)
angles = math.tau * (radii + arms / 3) + 0.3 * sp.randn(1600)
points = sp.stack([radii * angles.cos(), radii * angles.sin()], dim=1)
train_set, valid_set = random_split(TensorDataset(points, arms), [0.8, 0.2])
train, valid = DataLoader(train_set, 64, shuffle=True), DataLoader(valid_set, 320)

model = nn.Sequential(nn.Linear(2, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 3))
optimizer = optim.Adam(model.parameters(), lr=3e-3)
trainer = sp.Trainer(model, optimizer, nn.CrossEntropyLoss(), metrics=[metrics.Accuracy()])

trainer.fit(train, valid, epochs=args.epochs, out=args.out, resume=True)
print(trainer.evaluate(valid))
