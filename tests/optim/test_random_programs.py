"""Random sequences of what programs do with optimizers and schedules, run here and in PyTorch."""

import copy
import random

import numpy as np
import pytest

import sampan as sp

pytestmark = pytest.mark.filterwarnings(
    "ignore:Detected call of", "ignore:The epoch parameter", "ignore:To get the last learning rate"
)

# Each algorithm's settings, with the values that a program may give or assign
ALGORITHMS = {
    "SGD": {"momentum": [0, 0.5, 0.9], "dampening": [0, 0.3]},
    "Adagrad": {"lr_decay": [0, 0.1], "eps": [1e-10, 0.1]},
    "RMSprop": {"alpha": [0.5, 0.99], "momentum": [0.3, 0.6]},
    "Adadelta": {"rho": [0.5, 0.9], "eps": [1e-6, 0.1]},
    "Adam": {"betas": [(0.9, 0.999), (0.5, 0.6)], "eps": [1e-8, 0.1]},
    "AdamW": {"betas": [(0.9, 0.999), (0.0, 0.6)]},
    "Adamax": {"betas": [(0.9, 0.999), (0.5, 0.6)]},
}
COMMON = {"lr": [0.3, 0.1, 0.02], "weight_decay": [0, 0.1]}


class Fading:
    """A callable with state, which a schedule's `state_dict` must hold."""

    level = 1.0

    def __call__(self, step):
        self.level *= 0.9
        return self.level


def scaled(kind):
    class Scaled(kind):
        def get_lr(self):
            return [rate * 0.9 + 0.001 * self.last_epoch for rate in super().get_lr()]

    return Scaled


def hesitant(kind):
    class Hesitant(kind):
        calls = 0

        def step(self, *args):
            self.calls += 1
            if self.calls % 3:
                super().step(*args)

    return Hesitant


def own_schedule(s):
    class Noam(s.LRScheduler):
        def __init__(self, optimizer, warm_up, last_epoch=-1):
            self.warm_up = warm_up
            super().__init__(optimizer, last_epoch)

        def get_lr(self):
            factor = min(self._step_count / self.warm_up, self._step_count**-0.5)
            return [rate * factor for rate in self.base_lrs]

    return Noam


def random_schedule(s, optimizer, rng, is_inner=False, **resuming):
    momentum = optimizer.defaults.keys() & {"momentum", "betas"}
    cycle = {"pct_start": rng.choice([0.1, 0.3]), "cycle_momentum": bool(momentum)}
    kinds = [
        (s.LinearLR, [rng.choice([0.1, 1.0]), rng.choice([0.5, 1.0]), rng.randint(1, 6)], {}),
        (s.StepLR, [rng.randint(1, 3), 0.5], {}),
        (s.MultiStepLR, [rng.choices(range(6), k=3), 0.5], {}),
        (s.ExponentialLR, [0.8], {}),
        (s.CosineAnnealingLR, [rng.randint(2, 5)], {}),
        (s.LambdaLR, [rng.choice([lambda step: 1 / (1 + step), Fading()])], {}),
        (s.OneCycleLR, [0.4, 50], cycle),
        (own_schedule(s), [3], {}),
    ]
    choice = 1 if is_inner else rng.random()
    if choice < 0.15:
        kind = rng.choice([s.ReduceLROnPlateau, hesitant(s.ReduceLROnPlateau)])
        return kind(optimizer, rng.choice(["min", "max"]), 0.5, 1, cooldown=rng.randint(0, 1))
    if choice < 0.35:
        turns = [random_schedule(s, optimizer, rng, is_inner=True) for _ in range(3)]
        return s.SequentialLR(optimizer, turns, sorted(rng.choices(range(7), k=2)))
    kind, args, kwargs = rng.choice(kinds)
    if kind is s.OneCycleLR and not all("max_lr" in group for group in optimizer.param_groups):
        resuming = {}
    kind = rng.choice([kind, kind, scaled(kind), hesitant(kind)])
    return kind(optimizer, *args, **kwargs, **resuming)


class Program:
    """Its actions draw from `rng` alone, so one seed does the same in either library."""

    def __init__(self, lib, seed):
        self.lib, self.rng = lib, random.Random(seed)
        self.algorithm = self.rng.choice(list(ALGORITHMS))
        self.choices = ALGORITHMS[self.algorithm] | COMMON
        self.groups = [self.new_group() for _ in range(2)]
        self.optimizer = self.new_optimizer()
        self.schedules = {}  # by the seed that makes each again

    def new_group(self):
        params = [self.values(size).requires_grad_() for size in (2, 3)]
        return {"params": params} | {x: self.rng.choice(self.choices[x]) for x in self.choices}

    def new_optimizer(self):
        return getattr(self.lib.optim, self.algorithm)([dict(group) for group in self.groups])

    def new_schedule(self, seed, **resuming):
        schedules = self.lib.optim.lr_scheduler
        return random_schedule(schedules, self.optimizer, random.Random(seed), **resuming)

    def values(self, size):
        return self.lib.tensor(np.array([self.rng.uniform(-1, 1) for _ in range(size)]))

    def params(self):
        return [param for group in self.groups for param in group["params"]]

    def train(self):
        def closure():
            self.optimizer.zero_grad(set_to_none=self.rng.random() < 0.5)
            for param in self.rng.sample(self.params(), 3):
                (param * self.values(len(param))).sum().backward()

        if self.rng.random() < 0.2:
            self.optimizer.step(closure)
        else:
            closure()
            self.optimizer.step()
        for schedule in self.schedules.values():
            schedule.step(*[self.rng.random()] * hasattr(schedule, "patience"))

    def add_schedule(self):
        if len(self.schedules) < 3:
            seed = self.rng.random()
            self.schedules[seed] = self.new_schedule(seed)

    def assign_setting(self):
        name = self.rng.choice(["lr", *self.choices])
        self.rng.choice(self.optimizer.param_groups)[name] = self.rng.choice(self.choices[name])

    def assign_attribute(self):
        for schedule in self.schedules.values():
            if hasattr(schedule, "gamma"):
                schedule.gamma = self.rng.uniform(0.5, 1)
            if hasattr(schedule, "warm_up"):
                schedule.base_lrs = [rate / 2 for rate in schedule.base_lrs]

    def jump(self):
        for schedule in self.schedules.values():
            if len(getattr(schedule, "base_lrs", [])) == len(self.groups):
                schedule.step(self.rng.randint(1, 9))

    def add_group(self):
        self.groups.append(self.new_group())
        self.optimizer.add_param_group(dict(self.groups[-1]))
        # The others have lists with an entry for each group, and would fail in both libraries.
        going_on = "StepLR", "MultiStepLR", "ExponentialLR", "LinearLR", "ReduceLROnPlateau"
        self.schedules = {x: y for x, y in self.schedules.items() if type(y).__name__ in going_on}

    def forget_state(self):
        if self.algorithm != "Adagrad":  # PyTorch's makes its state beforehand
            self.optimizer.state.pop(self.rng.choice(self.params()), None)

    def resume(self):
        parts = [self.optimizer, *self.schedules.values()]
        saved = [copy.deepcopy(part.state_dict()) for part in parts]
        self.optimizer = self.new_optimizer()
        self.schedules = {seed: self.new_schedule(seed) for seed in self.schedules}
        pairs = list(zip([self.optimizer, *self.schedules.values()], saved, strict=True))
        for part, state in self.rng.sample(pairs, len(pairs) - (self.rng.random() < 0.2)):
            part.load_state_dict(state)

    def resume_by_last_epoch(self):
        saved = copy.deepcopy(self.optimizer.state_dict())
        self.optimizer = self.new_optimizer()
        self.optimizer.load_state_dict(saved)
        if all("initial_lr" in group for group in self.optimizer.param_groups):
            seed = self.rng.random()
            self.schedules = {seed: self.new_schedule(seed, last_epoch=self.rng.randint(0, 5))}

    def numbers(self):
        groups = self.optimizer.param_groups
        return [
            *(x for param in self.params() for x in param.tolist()),
            *(group.get(name, -1) for group in groups for name in ("lr", "initial_lr", "momentum")),
            *(
                x
                for each in self.schedules.values()
                for x in (each.last_epoch, *each.get_last_lr())
            ),
        ]


ACTIONS = [
    *[Program.train] * 10,
    *[Program.add_schedule, Program.assign_setting, Program.resume] * 2,
    *[Program.assign_attribute, Program.jump, Program.add_group, Program.forget_state],
    Program.resume_by_last_epoch,
]


@pytest.mark.parametrize(
    "seeds", [range(40), pytest.param(range(40, 400), marks=pytest.mark.slow)], ids=str
)
def test_weights_and_rates_are_pytorchs_after_every_action(seeds, torch):
    for seed in seeds:
        ours, theirs = Program(sp, seed), Program(torch, seed)
        done = []
        for action in random.Random(seed).choices(ACTIONS, k=24):
            done.append(action.__name__)
            action(theirs)
            action(ours)
            assert ours.numbers() == pytest.approx(theirs.numbers(), rel=1e-6), (seed, done)
