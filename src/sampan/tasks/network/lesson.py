"""What a network's source said about training it, as a model file keeps that."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any, get_type_hints

from sampan.formats.caffe import Loss, Multipliers, Solver
from sampan.formats.caffe.losses import KINDS
from sampan.formats.caffe.solver import OPTIMIZERS, POLICIES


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
        return Lesson(
            _solver(values["solver"]) if values["solver"] else None,
            tuple(map(_loss, values["losses"])),
            {name: Multipliers(*map(float, x)) for name, x in values["multipliers"].items()},
            values["batch_size"],
            values["flip"],
        )


def _solver(fields: Any) -> Solver:
    for name, kind in get_type_hints(Solver).items():
        is_number = kind in (int, float, int | None, float | None)
        if is_number and not isinstance(fields[name], kind | int):
            raise ValueError(f"its solver's {name} is not a number")
    solver = Solver(**fields | {"path": Path(fields["path"])})
    solver = dataclasses.replace(solver, stepvalue=tuple(map(int, solver.stepvalue)))
    counts = solver.max_iter, solver.iter_size, solver.stepsize if solver.lr_policy == "step" else 1
    if solver.type not in OPTIMIZERS or solver.lr_policy not in POLICIES or min(counts) < 1:
        raise ValueError("its solver is not one that Caffe has")
    return solver


def _loss(fields: dict[str, Any]) -> Loss:
    loss = Loss(**fields)
    if loss.type not in (*KINDS, "Sum") or set(map(type, loss.inputs)) != {str}:
        raise ValueError("its losses are not ones that Caffe has")
    return dataclasses.replace(loss, inputs=tuple(loss.inputs), weight=float(loss.weight))
