"""What a network's source said about training it, as a model file keeps that."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from sampan.formats.caffe import Loss, Multipliers, Solver


@dataclasses.dataclass(frozen=True)
class Lesson:
    solver: Solver | None = None
    losses: tuple[Loss, ...] = ()
    multipliers: Mapping[str, Multipliers] = dataclasses.field(default_factory=dict)
    batch_size: int | None = None
    flip: bool = False

    def to_json(self) -> dict[str, Any]:
        """Without the names of files, which only importing reads."""
        values = dataclasses.asdict(self)
        if self.solver:
            values["solver"] |= {"path": self.solver.path.name, "net": None, "weights": None}
        return values

    @staticmethod
    def from_json(values: Mapping[str, Any]) -> Lesson:
        solver = values["solver"]
        return Lesson(
            Solver(**solver | {"path": Path(solver["path"])}) if solver else None,
            tuple(Loss(**loss) for loss in values["losses"]),
            {name: Multipliers(*map(float, x)) for name, x in values["multipliers"].items()},
            values["batch_size"],
            values["flip"],
        )
