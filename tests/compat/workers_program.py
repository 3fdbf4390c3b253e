"""A PyTorch program for several workers. Each writes what it saw to FOLDER/RANK.json."""

import contextlib
import json
import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

folder = Path(sys.argv[1])
rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=size)
seen = {"place": [dist.get_rank(), dist.get_world_size(), int(os.environ["LOCAL_RANK"])]}
last = size - 1


def own():
    return torch.tensor([[3, 6], [5, 12]]) * (rank + 1) - 7 * rank


def blanks():
    return [torch.zeros(2, 2, dtype=torch.int64) for _ in range(size)]


def numbers(*shape, seed):
    return (torch.arange(float(torch.ones(shape).numel())) * (seed + 1.7)).sin().view(shape)


def collectives():
    for name in ("SUM", "AVG", "PRODUCT", "MIN", "MAX", "BAND", "BOR", "BXOR"):
        x = own().float() if name == "AVG" else own()
        dist.all_reduce(x, getattr(dist.ReduceOp, name), async_op=True).wait()
        seen[name] = x
    dist.all_reduce(seen.setdefault("scalar", torch.tensor(rank + 0.5)), op=dist.ReduceOp.MAX)
    dist.broadcast(seen.setdefault("broadcast", own()), last)
    dist.all_gather(seen.setdefault("all_gather", blanks()), own())
    dist.all_gather_into_tensor(seen.setdefault("into", torch.cat(blanks())), own())
    dist.reduce(x := own(), dst=last)
    seen["reduce"] = x if rank == last else None
    dist.gather(own(), seen.setdefault("gather", blanks() if rank == last else None), last)
    parts = [own() + n for n in range(size)]
    dist.scatter(seen.setdefault("scatter", own()), parts if rank == last else None, last)
    dist.reduce_scatter_tensor(seen.setdefault("reduce_scatter", own()), torch.cat(parts))
    dist.all_gather_object(seen.setdefault("objects", [None] * size), {"x": own(), "n": rank})
    dist.broadcast_object_list(seen.setdefault("list", [rank, [rank]]), src=last)
    dist.gather_object(rank, seen.setdefault("ranks", None if rank else [None] * size))
    dist.scatter_object_list(seen.setdefault("share", [None]), list(range(5, 5 + size)))
    sending = dist.isend(own(), (rank + 1) % size, tag=3)
    seen["sender"] = dist.recv(seen.setdefault("ring", own()), tag=3)
    sending.wait()
    others = dist.new_group(range(1, size))
    dist.broadcast(seen.setdefault("others", own()), src=1, group=others)
    seen["among others"] = [dist.get_rank(others), dist.get_world_size(others)]
    dist.barrier()


class Net(nn.Module):
    def __init__(self, norm):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(3, 4), norm, nn.Tanh(), nn.Linear(4, 1))
        self.rare, self.never = nn.Linear(3, 1), nn.Linear(1, 1)
        self.register_buffer("mask", torch.tensor([True, rank == 0, False]))
        for n, parameter in enumerate(self.parameters()):
            parameter.data.copy_(numbers(*parameter.shape, seed=n + rank))

    def forward(self, x, is_rare=False):
        hidden = self.body[:2](x * self.mask + x)
        # Its backward pass runs within the outer one.
        output = checkpoint(self.body[2:], hidden, use_reentrant=self.is_reentrant)
        return output + (self.rare(x) if is_rare else 0)


def training(name, net, **options):
    net.is_reentrant = not options  # PyTorch cannot search such a graph for unused parameters
    model = DistributedDataParallel(net, **options)
    optimizer = torch.optim.SGD(model.parameters(), 0.05, momentum=0.5, weight_decay=0.1)
    for step in range(4):
        optimizer.zero_grad()
        for part in range(2):
            with contextlib.nullcontext() if part else model.no_sync():
                x = numbers(4 + rank, 3, seed=step + part + rank)
                loss = model(x, bool(options) and (step + rank) % 3 == 0).pow(2).mean()
                loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        if rank == 0:  # so the workers run their deferred work at different times
            seen[f"{name} loss {step}"] = loss.item()
    seen[name] = dict(model.state_dict())


def synchronized_norm():
    """PyTorch's runs only on GPUs. It stands for a plain one on all workers' rows."""
    batches = [numbers(2 + n, 3, 2, seed=n).requires_grad_() for n in range(size)]
    norm = nn.BatchNorm1d(3)
    if "sampan" in torch.__version__:
        norm = nn.SyncBatchNorm.convert_sync_batchnorm(nn.Sequential(norm))[0]
        output = norm(batches[rank])
        output.exp().sum().backward()
    else:
        outputs = norm(torch.cat(batches))
        outputs.exp().sum().backward()
        output = outputs.split([len(x) for x in batches])[rank]
    seen["norm"] = [output, batches[rank].grad, dict(norm.state_dict())]


collectives()
training("unused", Net(nn.BatchNorm1d(4)), find_unused_parameters=True)
plain = Net(nn.BatchNorm1d(4))
plain.rare.requires_grad_(False)
plain.never.requires_grad_(False)
training("plain", plain)
synchronized_norm()
seen["wrapped"] = nn.DataParallel(plain.eval())(numbers(2, 3, seed=0))
dist.destroy_process_group()
(folder / f"{rank}.json").write_text(json.dumps(seen, default=lambda x: x.tolist()))
