"""Giving all ranks what rank 0 has, so that they start alike and end alike."""

from __future__ import annotations

from typing import Any

from sampan.distributed.group import Group
from sampan.distributed.state import broadcast_state
from sampan.nn import Module
from sampan.optim import Optimizer
from sampan.training.batches import Loss
from sampan.training.feed import random_state, set_random_state
from sampan.training.learners import Learners


def replicate(group: Group, model: Module, loss: Loss, optimizer: Optimizer | None = None) -> None:
    """Copy rank 0's weights, buffers, optimizer state and random state to the others."""
    if group.size == 1:
        return
    modules = {"model": model} | ({"loss": loss} if isinstance(loss, Module) else {})
    parts: dict[str, Any] = dict(modules)
    if optimizer is not None:
        _add_missing_groups(group, modules, optimizer)
        parts |= {"optimizer": optimizer, "learners": Learners(modules, optimizer)}
    own = {name: part.state_dict() for name, part in parts.items()} | {"random": random_state()}
    first = broadcast_state(group, own)
    if group.rank:
        for name, part in parts.items():
            try:
                part.load_state_dict(first[name])
            except (KeyError, ValueError) as error:
                raise ValueError(
                    f"Trainer: the {name} of rank {group.rank} is not built like rank 0's: {error}"
                ) from None
        set_random_state(first["random"])


def _add_missing_groups(group: Group, modules: dict[str, Module], optimizer: Optimizer) -> None:
    """A callback may have added groups, and a server runs no callbacks."""
    named = {f"{key}.{k}": x for key, root in modules.items() for k, x in root.named_parameters()}
    names = {id(x): name for name, x in named.items()}
    own = [[names.get(id(x)) for x in each.params] for each in optimizer.param_groups]
    for added in group.broadcast_value(own)[len(own) :]:
        optimizer.add_param_group({"params": [named[name] for name in added if name in named]})
