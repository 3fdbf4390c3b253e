"""A convolutional GAN, with two optimizers, learns to draw rings.

This is a PyTorch program, but for its imports.
"""

import argparse

import sampan as sp
from sampan import nn, optim

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--steps", type=int, default=1500)
args = parser.parse_args()

SIDE, WIDTH, LATENT, BATCH = 16, 16, 16, 32
device = sp.device("cuda" if sp.cuda.is_available() else "cpu")
sp.manual_seed(0)


def rings(count):
    """Images (count, 1, SIDE, SIDE) from -1 to 1, of rings with random centres and radii."""
    axis = sp.linspace(-1, 1, SIDE)
    ys, xs = sp.meshgrid(axis, axis, indexing="ij")
    y, x, size = sp.rand(3, count, 1, 1, 1) - 0.5
    distance = sp.sqrt((ys - 0.5 * y) ** 2 + (xs - 0.5 * x) ** 2)
    return 2 * sp.exp(-50 * (distance - 0.5 - 0.3 * size) ** 2) - 1


def show(images):
    for row in sp.cat(images.squeeze(1).unbind(), dim=1).tolist():
        print("".join(" .:*#"[round(2 * value + 2)] for value in row))


def weights_init(module):
    if isinstance(module, nn.Conv2d | nn.ConvTranspose2d):
        nn.init.normal_(module.weight.data, 0.0, 0.02)
    elif isinstance(module, nn.BatchNorm2d):
        nn.init.normal_(module.weight.data, 1.0, 0.02)
        nn.init.constant_(module.bias.data, 0)


generator = nn.Sequential(
    nn.ConvTranspose2d(LATENT, 2 * WIDTH, 4, 1, 0, bias=False),
    nn.BatchNorm2d(2 * WIDTH),
    nn.ReLU(True),
    nn.ConvTranspose2d(2 * WIDTH, WIDTH, 4, 2, 1, bias=False),
    nn.BatchNorm2d(WIDTH),
    nn.ReLU(True),
    nn.ConvTranspose2d(WIDTH, 1, 4, 2, 1, bias=False),
    nn.Tanh(),
).to(device)
discriminator = nn.Sequential(
    nn.Conv2d(1, WIDTH, 4, 2, 1, bias=False),
    nn.LeakyReLU(0.2, inplace=True),
    nn.Conv2d(WIDTH, 2 * WIDTH, 4, 2, 1, bias=False),
    nn.BatchNorm2d(2 * WIDTH),
    nn.LeakyReLU(0.2, inplace=True),
    nn.Conv2d(2 * WIDTH, 1, 4, 1, 0, bias=False),
    nn.Sigmoid(),
).to(device)
generator.apply(weights_init)
discriminator.apply(weights_init)

criterion = nn.BCELoss()
optimizer_g = optim.Adam(generator.parameters(), lr=1e-3, betas=(0.5, 0.999))
optimizer_d = optim.Adam(discriminator.parameters(), lr=1e-3, betas=(0.5, 0.999))


def step(real):
    count = real.size(0)
    fake = generator(sp.randn(count, LATENT, 1, 1, device=device))

    discriminator.zero_grad()
    label = sp.full((count,), 1.0, dtype=sp.float, device=device)
    loss_real = criterion(discriminator(real).view(-1), label)
    loss_real.backward()
    label.fill_(0.0)
    loss_fake = criterion(discriminator(fake.detach()).view(-1), label)
    loss_fake.backward()
    optimizer_d.step()

    generator.zero_grad()
    label.fill_(1.0)
    loss_g = criterion(discriminator(fake).view(-1), label)
    loss_g.backward()
    optimizer_g.step()
    return loss_real + loss_fake, loss_g


for number in range(1, args.steps + 1):
    loss_d, loss_g = step(rings(BATCH).to(device))
    if number % 250 == 0 or number in (1, args.steps):
        print(f"step {number}: discriminator {loss_d.item():.3f}, generator {loss_g.item():.3f}")

generator.eval()
with sp.no_grad():
    show(generator(sp.randn(5, LATENT, 1, 1, device=device)))
