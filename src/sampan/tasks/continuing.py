"""Starting from an earlier model, which `--model RUN` asks for."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, TypeVar

from sampan.core.autograd import no_grad
from sampan.nn import Module
from sampan.tasks.model import TaskModel
from sampan.tasks.settings import TaskSettings
from sampan.training.directory import SETTINGS

M = TypeVar("M", bound=TaskModel[Any])


def settings_and_earlier(kind: type[M], overrides: Mapping[str, Any]) -> tuple[Any, M | None]:
    """The settings of a new run, and the earlier model if the setting "model" names one."""
    named, networks = overrides.get("model"), kind._settings_type.choices("model")
    if not isinstance(named, str | Path) or named in networks:
        return kind._settings_type.parse(overrides), None
    path = Path(named)
    if not (path.is_file() or (path / SETTINGS).is_file()):
        if _may_be_pretrained(path, kind._settings_type):
            return kind._settings_type.parse(overrides), None
        others = f", or one of {', '.join(networks)}" if networks else ""
        raise ValueError(
            f"there is no run or network {str(named)!r}; model must name an earlier run{others}"
        )
    earlier = kind.load(named, "cpu")
    rest = {name: value for name, value in overrides.items() if name != "model"}
    return earlier.settings.continued(rest), earlier


@no_grad()
def carry_over(earlier: Module, network: Module, added: Collection[int] | None = None) -> None:
    """Copy the weights in. Where a vocabulary or the classes have grown, new rows stay fresh.

    Any other growth would put weights in the wrong places, as among an LSTM's gates. Where settings
    do not rule that out, `added` has the number of new entries in each vocabulary and in the
    classes, and an axis may grow only by one of those.
    """
    fresh, kept = network.state_dict(), earlier.state_dict()
    for name, old in kept.items():
        if name not in fresh or not _has_room(old.shape, fresh[name].shape, added):
            found = fresh[name].shape if name in fresh else "no such tensor"
            raise ValueError(
                f"the earlier model's {name!r} has the shape {old.shape}, but this network has "
                f"{found}; only vocabularies and classes can change, by growing at their ends"
            )
    for name, old in kept.items():
        fresh[name][tuple(map(slice, old.shape))].copy_(old)


def _may_be_pretrained(path: Path, kind: type[TaskSettings]) -> bool:
    """A folder or a hub's `owner/name`, if the task takes those. Beside runs, a name is a slip."""
    try:
        kind.parse({"model": path})
    except ValueError:
        return False
    return path.is_dir() or (len(path.parts) == 2 and not any(path.parent.glob(f"*/{SETTINGS}")))


def _has_room(old: tuple[int, ...], new: tuple[int, ...], added: Collection[int] | None) -> bool:
    growths = [after - before for before, after in zip(old, new, strict=False) if after != before]
    return len(old) == len(new) and all(x > 0 and (added is None or x in added) for x in growths)
