"""Starting from an earlier model, which `--model RUN` asks for."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

from sampan.core.autograd import no_grad
from sampan.nn import Module
from sampan.tasks.model import TaskModel
from sampan.training.directory import SETTINGS

M = TypeVar("M", bound=TaskModel[Any])


def settings_and_earlier(kind: type[M], overrides: Mapping[str, Any]) -> tuple[Any, M | None]:
    """The settings of a new run, and the earlier model if the setting "model" names one."""
    named = overrides.get("model")
    if not isinstance(named, str | Path) or not _is_run(named, kind.settings_type.choices("model")):
        return kind.settings_type.parse(overrides), None
    earlier = kind.load(named, "cpu")
    others = {name: value for name, value in overrides.items() if name != "model"}
    return earlier.settings.continued(others), earlier


@no_grad()
def carry_over(earlier: Module, network: Module) -> None:
    """Copy the weights in. Where a vocabulary or the classes have grown, new rows stay fresh."""
    fresh = network.state_dict()
    for name, old in earlier.state_dict().items():
        fresh[name][tuple(map(slice, old.shape))].copy_(old)


def _is_run(named: str | Path, networks: tuple[str, ...]) -> bool:
    """A folder without a run's settings may be a pretrained encoder, which the task reads."""
    path = Path(named)
    return named not in networks and (path.is_file() or (path / SETTINGS).is_file())
