"""The task's settings. docs/config.md says what each one means."""

from __future__ import annotations

from dataclasses import dataclass

from sampan import optim
from sampan.tasks.custom.objective import LOSSES
from sampan.tasks.settings import Names, Table, TaskSettings, setting

OPTIMIZERS = {
    name.lower(): getattr(optim, name)
    for name in ("Adam", "AdamW", "Adamax", "Adagrad", "Adadelta", "RMSprop", "SGD", "LAMB", "LARS")
}


@dataclass(frozen=True)
class Settings(TaskSettings):
    _naming_code = ("network", "provider")

    network: str | Table | None = setting(None, "use")
    network_args: Table | None = setting(None, "use")
    provider: str | None = setting(None, "use")
    provider_args: Table | None = setting(None, "use")
    model: str | None = None
    label: str | None = setting(None, "network")
    loss: str | None = setting(None, "network", choices=tuple(LOSSES))
    loss_args: Table | None = None
    metrics: Names | None = setting(None, "use")
    optimizer: str = setting("adam", choices=tuple(OPTIMIZERS))
    optimizer_args: Table | None = None
    lr: float | None = setting(None, at_least=0)
    max_grad_norm: float = setting(0.0, at_least=0)
    batch_size: int = setting(32, "use", at_least=1)
    bucket_by: Names = ()
