"""A small GPT learns the characters of a text: by default, Python's own `argparse` module.

This is a PyTorch program, but for its imports.
"""

import argparse
import math
from pathlib import Path

import sampan as sp
from sampan import nn, optim
from sampan.nn import functional as F

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("text", type=Path, nargs="?", default=argparse.__file__)
parser.add_argument("--steps", type=int, default=1000)
parser.add_argument("--length", type=int, default=400, help="characters to generate")
args = parser.parse_args()

BATCH, BLOCK, WIDTH, HEADS, LAYERS, DROPOUT = 16, 48, 64, 4, 2, 0.05
device = "cuda" if sp.cuda.is_available() else "cpu"
sp.manual_seed(0)

text = args.text.read_text("utf-8")
characters = sorted(set(text))
numbers = {character: number for number, character in enumerate(characters)}
data = sp.tensor([numbers[character] for character in text], dtype=sp.long)
cut = int(0.9 * len(data))
splits = {"train": data[:cut], "valid": data[cut:]}


def get_batch(split):
    tokens = splits[split]
    starts = sp.randint(len(tokens) - BLOCK, (BATCH,))
    x = sp.stack([tokens[start : start + BLOCK] for start in starts])
    y = sp.stack([tokens[start + 1 : start + BLOCK + 1] for start in starts])
    return x.to(device), y.to(device)


class CausalSelfAttention(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv = nn.Linear(WIDTH, 3 * WIDTH, bias=False)
        self.out = nn.Linear(WIDTH, WIDTH)
        self.register_buffer("mask", sp.tril(sp.ones(BLOCK, BLOCK)), persistent=False)

    def forward(self, x):
        batch, time, _ = x.size()
        q, k, v = (
            part.view(batch, time, HEADS, WIDTH // HEADS).transpose(1, 2)
            for part in self.qkv(x).split(WIDTH, dim=2)
        )
        scores = q @ k.transpose(-2, -1) / math.sqrt(k.size(-1))
        scores = scores.masked_fill(self.mask[:time, :time] == 0, float("-inf"))
        mixed = F.softmax(scores, dim=-1) @ v
        return self.out(mixed.transpose(1, 2).contiguous().view(batch, time, WIDTH))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention = nn.Sequential(nn.LayerNorm(WIDTH), CausalSelfAttention())
        self.perceptron = nn.Sequential(
            nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH)
        )
        self.dropout = nn.Dropout(DROPOUT)

    def forward(self, x):
        x = x + self.dropout(self.attention(x))
        return x + self.dropout(self.perceptron(x))


class GPT(nn.Module):
    def __init__(self, vocabulary):
        super().__init__()
        self.tokens = nn.Embedding(vocabulary, WIDTH)
        self.positions = nn.Embedding(BLOCK, WIDTH)
        self.blocks = nn.Sequential(*(Block() for _ in range(LAYERS)))
        self.norm = nn.LayerNorm(WIDTH)
        self.head = nn.Linear(WIDTH, vocabulary, bias=False)
        self.head.weight = self.tokens.weight
        for parameter in self.parameters():
            if parameter.dim() > 1:
                nn.init.normal_(parameter, std=0.02)

    def forward(self, tokens):
        x = self.tokens(tokens) + self.positions(sp.arange(tokens.size(1), device=tokens.device))
        return self.head(self.norm(self.blocks(x)))

    @sp.no_grad()
    def generate(self, tokens, count, temperature=0.8, top_k=10):
        for _ in range(count):
            logits = self(tokens[:, -BLOCK:])[:, -1, :] / temperature
            best, _ = sp.topk(logits, min(top_k, logits.size(-1)))
            logits[logits < best[:, [-1]]] = -float("inf")
            tokens = sp.cat((tokens, sp.multinomial(F.softmax(logits, dim=-1), 1)), dim=1)
        return tokens


def loss_of(x, y):
    return F.cross_entropy(model(x).view(-1, len(characters)), y.view(-1))


@sp.no_grad()
def estimate_loss(split, batches=4):
    model.eval()
    losses = sp.zeros(batches)
    for number in range(batches):
        losses[number] = loss_of(*get_batch(split)).item()
    model.train()
    return losses.mean()


def warm_up_then_cosine(number):
    return min((number + 1) / 50, 0.55 + 0.45 * math.cos(math.pi * number / max(args.steps, 1)))


model = GPT(len(characters)).to(device)
groups = [
    {"params": [p for p in model.parameters() if p.dim() > 1], "weight_decay": 0.1},
    {"params": [p for p in model.parameters() if p.dim() < 2], "weight_decay": 0.0},
]
optimizer = optim.AdamW(groups, lr=5e-3, betas=(0.9, 0.95))
scheduler = optim.lr_scheduler.LambdaLR(optimizer, warm_up_then_cosine)


def step(x, y):
    optimizer.zero_grad(set_to_none=True)
    loss = loss_of(x, y)
    loss.backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    return loss


for number in range(1, args.steps + 1):
    loss = step(*get_batch("train"))
    scheduler.step()
    if number % 250 == 0 or number == args.steps:
        print(f"step {number}: loss {loss:.3f}, validation loss {estimate_loss('valid'):.3f}")

model.eval()
sample = model.generate(data[None, :1].to(device), args.length)
print("".join(characters[number] for number in sample[0].tolist()))
