"""What a network's source said about training it, as a model file keeps that."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from sampan.formats.caffe import Loss, Multipliers, Solver
from sampan.formats.caffe.losses import KINDS
from sampan.formats.caffe.solver import _OPTIMIZERS, _POLICIES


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
        """The values may have been damaged."""
        fields, losses = values["solver"], tuple(Loss(**loss) for loss in values["losses"])
        solver = Solver(**fields | {"path": Path(fields["path"])}) if fields else None
        if solver:
            is_known = solver.type in _OPTIMIZERS and solver.lr_policy in _POLICIES
            if not is_known or min(solver.max_iter, solver.iter_size) < 1:
                raise ValueError("its solver is not one that Caffe has")
        if not all(loss.type in (*KINDS, "Sum") and loss.inputs for loss in losses):
            raise ValueError("its losses are not ones that Caffe has")
        return Lesson(
            solver,
            losses,
            {name: Multipliers(*map(float, x)) for name, x in values["multipliers"].items()},
            values["batch_size"],
            values["flip"],
        )
