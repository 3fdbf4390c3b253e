"""A variational autoencoder learns to draw rings.

This is a PyTorch program, but for its imports.
"""

import argparse
import itertools
from pathlib import Path

import sampan as sp
from sampan import nn, optim
from sampan.nn import functional as F
from sampan.utils.data import DataLoader, TensorDataset, random_split

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--steps", type=int, default=3000)
parser.add_argument("--out", type=Path, default="runs/vae.pt")
args = parser.parse_args()

SIDE, HIDDEN, LATENT = 16, 128, 4
device = sp.device("cuda" if sp.cuda.is_available() else "cpu")
sp.manual_seed(0)


def rings(count):
    """Images (count, 1, SIDE, SIDE), of rings with random centres and radii."""
    axis = sp.linspace(-1, 1, SIDE)
    ys, xs = sp.meshgrid(axis, axis, indexing="ij")
    y, x, size = sp.rand(3, count, 1, 1, 1) - 0.5
    distance = sp.sqrt((ys - 0.5 * y) ** 2 + (xs - 0.5 * x) ** 2)
    return sp.exp(-50 * (distance - 0.5 - 0.3 * size) ** 2)


def show(images):
    for row in sp.cat(images.squeeze(1).unbind(), dim=1).tolist():
        print("".join(" .:*#"[round(4 * value)] for value in row))


class VAE(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Sequential(nn.Flatten(), nn.Linear(SIDE * SIDE, HIDDEN), nn.ReLU())
        self.mean = nn.Linear(HIDDEN, LATENT)
        self.log_var = nn.Linear(HIDDEN, LATENT)
        self.decoder = nn.Sequential(
            nn.Linear(LATENT, HIDDEN),
            nn.ReLU(),
            nn.Linear(HIDDEN, SIDE * SIDE),
            nn.Sigmoid(),
            nn.Unflatten(1, (1, SIDE, SIDE)),
        )

    def forward(self, images):
        hidden = self.encoder(images)
        mean, log_var = self.mean(hidden), self.log_var(hidden)
        std = sp.exp(0.5 * log_var)
        return self.decoder(mean + std * sp.randn_like(std)), mean, log_var


def loss_of(images):
    rebuilt, mean, log_var = model(images)
    error = F.binary_cross_entropy(rebuilt, images, reduction="sum")
    divergence = -0.5 * sp.sum(1 + log_var - mean.pow(2) - log_var.exp())
    return (error + divergence) / images.size(0)


model = VAE().to(device)
optimizer = optim.Adam(model.parameters(), lr=2e-3)


def step(images):
    optimizer.zero_grad()
    loss = loss_of(images)
    loss.backward()
    optimizer.step()
    return loss


@sp.no_grad()
def evaluate(loader):
    model.eval()
    total = sum(loss_of(images.to(device)).item() * len(images) for (images,) in loader)
    model.train()
    return total / len(loader.dataset)


train_set, test_set = random_split(TensorDataset(rings(2560)), [0.9, 0.1])
train_loader = DataLoader(train_set, batch_size=64, shuffle=True)
test_loader = DataLoader(test_set, batch_size=256)

batches = itertools.chain.from_iterable(itertools.repeat(train_loader))
for number, (images,) in enumerate(itertools.islice(batches, args.steps), 1):
    loss = step(images.to(device))
    if number % 500 == 0 or number in (1, args.steps):
        print(f"step {number}: loss {loss.item():.1f}, test loss {evaluate(test_loader):.1f}")

args.out.parent.mkdir(parents=True, exist_ok=True)
sp.save(model.state_dict(), args.out)

restored = VAE().to(device).eval()
restored.load_state_dict(sp.load(args.out, map_location=device))
with sp.no_grad():
    show(restored.decoder(sp.randn(5, LATENT, device=device)))
