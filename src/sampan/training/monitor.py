"""The quantity that the best weights, early stopping and a plateau schedule follow."""

from __future__ import annotations

from collections.abc import Sequence

from sampan.metrics import Metric
from sampan.metrics.metric import Tally
from sampan.training.plan import Plan


def monitored(chosen: str | None, plan: Plan, metrics: Sequence[Metric]) -> str:
    """Its name. One that no record will have is refused now, rather than after an epoch."""
    monitor = chosen or ("loss" if plan.valid is None else "valid_loss")
    names = [] if plan.valid_every else ["loss"]
    if plan.valid is not None:
        tallies = [x for x in metrics if isinstance(x, Tally)]
        if monitor.startswith("valid_") and len(tallies) < len(metrics):
            return monitor  # a metric of the user's may yet supply any name
        names += ["valid_loss", *(f"valid_{name}" for x in tallies for name in x.compute())]
    require_among(monitor, names)
    return monitor


def require_among(monitor: str, names: Sequence[str]) -> None:
    if monitor not in names:
        raise ValueError(f"Trainer: cannot monitor {monitor!r}; there are: {', '.join(names)}")
