"""A solver file as training settings, and the optimizer and the schedule that they describe."""

from __future__ import annotations

import bisect
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sampan import optim
from sampan.core.tensor import Tensor
from sampan.formats.caffe.files import FilePath, find_inside, read_text
from sampan.formats.caffe.model import InputShape, Model, read_model
from sampan.formats.caffe.schema import Fields
from sampan.formats.caffe.weights import Multipliers
from sampan.nn import Module
from sampan.optim.lr_scheduler import LambdaLR
from sampan.untrusted import hint, within


@dataclass(frozen=True)
class Solver:
    """Its fields have Caffe's names. An iteration is one step, made from `iter_size` batches."""

    path: Path
    net: str | None  # as the file names it
    weights: str | None
    level: int | None
    stages: tuple[str, ...]
    type: str
    base_lr: float
    lr_policy: str
    gamma: float
    power: float
    stepsize: int
    stepvalue: tuple[int, ...]
    momentum: float
    momentum2: float
    rms_decay: float
    delta: float
    weight_decay: float
    max_iter: int
    iter_size: int
    clip_gradients: float | None
    random_seed: int | None
    test_interval: int
    display: int
    snapshot: int

    def read_model(
        self, caffemodel: FilePath | None = None, *, input_shape: InputShape = None
    ) -> Model:
        """The network that it names, in its training phase."""
        if self.net is None:
            raise ValueError(f"{self.path} names no net")
        return read_model(
            self._find(self.net),
            caffemodel or (self._find(self.weights) if self.weights else None),
            input_shape=input_shape,
            phase="train",
            level=self.level,
            stages=self.stages,
        )

    def optimizer(
        self, net: Module, multipliers: Mapping[str, Multipliers] | None = None
    ) -> optim.Optimizer:
        """With a group of parameters for each pair of `multipliers`, which a `Model` has."""
        parameters, multipliers = dict(net.named_parameters()), multipliers or {}
        for name in multipliers.keys() - parameters.keys():
            raise ValueError(f"multipliers names {name!r}, no parameter{hint(name, parameters)}")
        members: dict[Multipliers, list[Tensor]] = {}
        for name, parameter in parameters.items():
            members.setdefault(Multipliers(*multipliers.get(name, ())), []).append(parameter)
        groups = [
            {"params": params, "lr": self.base_lr * rate, "weight_decay": self.weight_decay * decay}
            for (rate, decay), params in members.items()
        ]
        return OPTIMIZERS[self.type](self, groups)

    def scheduler(self, optimizer: optim.Optimizer) -> LambdaLR:
        """The `lr_policy`, to be stepped after each iteration."""
        return LambdaLR(optimizer, lambda step: POLICIES[self.lr_policy][1](self, step))

    def _find(self, reference: str) -> Path:
        if found := find_inside(self.path.parent, reference):
            return found
        raise ValueError(f"{self.path} names {reference!r}, which is not inside its folder")


def read_solver(path: FilePath) -> Solver:
    """The checked training settings in a solver's prototxt."""
    given = Fields(read_text("Solver", Path(path)))
    with within(path):
        kind = given.either("type", "solver_type")
        if "solver_type" in given:
            kind = next(name for name in OPTIMIZERS if name.upper() == kind)
        _check(given, kind)
        state = given.train_state
        special = {
            "path": Path(path),
            "net": given.either("net", "train_net") or None,
            "weights": given.weights[0] if given.weights else None,
            "level": state.get("level"),
            "stages": tuple(state.stage),
            "type": kind,
            "stepvalue": tuple(given.stepvalue),
            "clip_gradients": given.clip_gradients if given.clip_gradients >= 0 else None,
            "random_seed": given.random_seed if given.random_seed >= 0 else None,
        }
        plain = {x: getattr(given, x) for x in Solver.__dataclass_fields__ if x not in special}
        return Solver(**special, **plain)


def _check(given: Fields, kind: str) -> None:
    policy = given.lr_policy
    if kind not in OPTIMIZERS:
        raise ValueError(f"there is no solver type {kind!r}{hint(kind, OPTIMIZERS)}")
    for name in ("base_lr", "lr_policy", "max_iter"):
        if name not in given:
            raise ValueError(f"it needs {name}")
    if policy not in POLICIES:
        raise ValueError(f"there is no lr_policy {policy!r}{hint(policy, POLICIES)}")
    for name in POLICIES[policy][0]:
        if name not in given:
            raise ValueError(f"the lr_policy {policy!r} needs {name}")
    intervals = "test_interval", "display", "snapshot"
    for name in ("base_lr", "weight_decay", "delta", "power", *intervals):
        _require(given, name, getattr(given, name) >= 0, "at least 0")
    for name in ("momentum", "momentum2", "rms_decay"):
        _require(given, name, 0 <= getattr(given, name) < 1, "from 0 to below 1")
    for name in ("max_iter", "iter_size"):
        _require(given, name, getattr(given, name) > 0, "positive")
    _require(given, "stepsize", policy != "step" or given.stepsize > 0, "positive")
    _require(given, "stepvalue", given.stepvalue == sorted(given.stepvalue), "in rising order")
    _require(given, "gamma", policy == "sigmoid" or given.gamma >= 0, "at least 0")
    _require(given, "clip_gradients", given.clip_gradients != 0, "positive, or -1 for none")
    if kind in ("AdaGrad", "RMSProp"):
        _require(given, "momentum", given.momentum == 0, f"0 for {kind}")
    _require(given, "regularization_type", given.regularization_type == "L2", "L2")
    is_one_file = len(given.weights) < 2 and "," not in "".join(given.weights)
    _require(given, "weights", is_one_file, "one file")


def _require(given: Fields, name: str, holds: bool, what: str) -> None:
    if not holds:
        raise ValueError(f"{name} must be {what}, not {getattr(given, name)!r}")


def _sigmoid(x: float) -> float:
    return (1 + math.tanh(x / 2)) / 2  # which cannot overflow


OPTIMIZERS: dict[str, Callable[[Solver, Any], optim.Optimizer]] = {
    "SGD": lambda s, groups: optim.SGD(groups, momentum=s.momentum),
    "Nesterov": lambda s, groups: optim.SGD(groups, momentum=s.momentum, nesterov=s.momentum > 0),
    "AdaGrad": lambda s, groups: optim.Adagrad(groups, eps=s.delta),
    "RMSProp": lambda s, groups: optim.RMSprop(groups, alpha=s.rms_decay, eps=s.delta),
    "AdaDelta": lambda s, groups: optim.Adadelta(groups, rho=s.momentum, eps=s.delta),
    "Adam": lambda s, groups: optim.Adam(groups, betas=(s.momentum, s.momentum2), eps=s.delta),
}
# The fields that each policy needs, and its factor on base_lr at iteration n
POLICIES: dict[str, tuple[list[str], Callable[[Solver, int], float]]] = {
    "fixed": ([], lambda s, n: 1.0),
    "step": (["gamma", "stepsize"], lambda s, n: s.gamma ** (n // s.stepsize)),
    "multistep": (["gamma"], lambda s, n: s.gamma ** bisect.bisect_right(s.stepvalue, n)),
    "exp": (["gamma"], lambda s, n: s.gamma**n),
    "inv": (["gamma", "power"], lambda s, n: (1 + s.gamma * n) ** -s.power),
    "poly": (["power"], lambda s, n: max(1 - n / s.max_iter, 0) ** s.power),
    "sigmoid": (["gamma", "stepsize"], lambda s, n: _sigmoid(s.gamma * (n - s.stepsize))),
}
