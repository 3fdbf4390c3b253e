"""RNN, GRU and LSTM, each as a cell for `scan`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, TypeAlias

from sampan.core.functions import stack
from sampan.core.scan import scan
from sampan.core.tensor import Tensor, creation
from sampan.formats.onnx.folding import as_tensor
from sampan.formats.onnx.limits import NEWEST_OPSET, UnsupportedError
from sampan.formats.onnx.registry import find, operator
from sampan.ir.sizes import describe
from sampan.untrusted import quoted

Activation: TypeAlias = Callable[[Tensor], Tensor]
State: TypeAlias = tuple[Tensor, ...]
# (the number of the direction, the state, the input's share of the gates) -> the next state
Step: TypeAlias = Callable[[int, State, Tensor], State]

# The operators that can be activations, with the attributes that each takes from the lists
_ACTIVATIONS = {
    **dict.fromkeys(("Relu", "Tanh", "Sigmoid", "Softsign", "Softplus"), ()),
    **dict.fromkeys(("LeakyRelu", "ThresholdedRelu", "Elu"), ("alpha",)),
    "HardSigmoid": ("alpha", "beta"),
}


@dataclass(frozen=True, kw_only=True)
class _Settings:
    """The attributes that all three have."""

    activation_alpha: list[float] | None = None
    activation_beta: list[float] | None = None
    activations: list[str] | None = None
    clip: float | None = None
    direction: Literal["forward", "reverse", "bidirectional"] = "forward"
    hidden_size: int | None = None
    layout: bool = False  # whether the batch comes first

    @property
    def reversals(self) -> list[bool]:
        return [False, True] if self.direction == "bidirectional" else [self.direction == "reverse"]

    def functions(self, *usual: str) -> list[list[Activation]]:
        """The activations of each direction."""
        each, count = len(usual), len(self.reversals)
        names = self.activations or usual * count
        if len(names) < each * count:
            raise ValueError(f"it needs {each * count} activations, not {len(names)}")
        alphas, betas = list(self.activation_alpha or ()), list(self.activation_beta or ())
        functions = [_activation(name, {"alpha": alphas, "beta": betas}) for name in names]
        return [functions[n * each : (n + 1) * each] for n in range(count)]

    def clipped(self, x: Tensor) -> Tensor:
        return x if self.clip is None else x.clamp(-self.clip, self.clip)


class _Layer(NamedTuple):
    """The inputs that all three have. The first axis of each weight is the direction."""

    gates: int
    x: Tensor
    w: Tensor
    r: Tensor
    b: Tensor | None
    lengths: Tensor | None
    settings: _Settings

    def from_hidden(self, n: int, hidden: Tensor, rows: slice = slice(None)) -> Tensor:
        product = hidden @ self.r[n, rows].T
        return product if self.b is None else product + self.b[n].chunk(2)[1][rows]

    def run(self, step: Step, initial: Sequence[Tensor | None]) -> list[Tensor]:
        if self.x.ndim != 3 or self.r.ndim != 3:
            raise ValueError("X and R must have three axes")
        x = self._swapped(self.x)  # (time, batch, features)
        count, width = len(self.settings.reversals), self.settings.hidden_size or self.r.shape[2]
        _require_shape("W", self.w, count, self.gates * width, x.shape[2])
        _require_shape("R", self.r, count, self.gates * width, width)
        _require_shape("B", self.b, count, 2 * self.gates * width)
        shape = count, x.shape[1], width
        states = [
            creation.zeros(shape, dtype=x.dtype, device=x.device) if s is None else self._swapped(s)
            for s in initial
        ]
        for state in states:
            _require_shape("an initial state", state, *shape)
        runs = [self._one_way(step, n, tuple(s[n] for s in states), x) for n in range(count)]
        y = stack([y for _, y in runs], 1)  # (time, direction, batch, width)
        finals = [stack(parts) for parts in zip(*(final for final, _ in runs), strict=True)]
        if self.lengths is not None:  # as in ONNX Runtime; the standard does not say
            finals = [final.masked_fill(self.lengths[:, None] == 0, 0) for final in finals]
        return [y.permute(2, 0, 1, 3) if self.settings.layout else y, *map(self._swapped, finals)]

    def _one_way(self, step: Step, n: int, state: State, xs: Tensor) -> tuple[State, Tensor]:
        def cell(state: State, x: Tensor) -> tuple[State, Tensor]:
            product = x @ self.w[n].T
            state = step(n, state, product if self.b is None else product + self.b[n].chunk(2)[0])
            return state, state[0]

        return scan(cell, state, xs, self.lengths, self.settings.reversals[n])

    def _swapped(self, x: Tensor) -> Tensor:
        return x.transpose(0, 1) if self.settings.layout else x


def _activation(name: str, unused: dict[str, list[float]]) -> Activation:
    spelled = next((x for x in _ACTIVATIONS if x.lower() == name.lower()), None)
    if spelled is None:
        raise UnsupportedError(f"the activation {quoted(name)} is not supported")
    attributes = {key: unused[key].pop(0) for key in _ACTIVATIONS[spelled] if unused[key]}
    return lambda x: as_tensor(find(spelled, NEWEST_OPSET)([x], attributes)[0])


def _require_shape(name: str, x: Tensor | None, *shape: int) -> None:
    if x is not None and x.shape != shape:
        raise ValueError(f"{name} has the shape {describe(x.shape)}, not {describe(shape)}")


@operator("RNN", since=7)
def rnn(
    x: Tensor,
    w: Tensor,
    r: Tensor,
    b: Tensor | None = None,
    sequence_lens: Tensor | None = None,
    initial_h: Tensor | None = None,
    *,
    settings: _Settings,
) -> list[Tensor]:
    layer = _Layer(1, x, w, r, b, sequence_lens, settings)
    chosen = settings.functions("Tanh")

    def step(n: int, state: State, from_input: Tensor) -> State:
        return (chosen[n][0](settings.clipped(from_input + layer.from_hidden(n, state[0]))),)

    return layer.run(step, [initial_h])


@operator("GRU", since=7)
def gru(
    x: Tensor,
    w: Tensor,
    r: Tensor,
    b: Tensor | None = None,
    sequence_lens: Tensor | None = None,
    initial_h: Tensor | None = None,
    *,
    settings: _Settings,
    linear_before_reset: bool = False,
) -> list[Tensor]:
    layer = _Layer(3, x, w, r, b, sequence_lens, settings)
    chosen = settings.functions("Sigmoid", "Tanh")

    def step(n: int, state: State, from_input: Tensor) -> State:
        (hidden,), (gate, squash), width = state, chosen[n], r.shape[2]
        early = layer.from_hidden(n, hidden, slice(None if linear_before_reset else 2 * width))
        inner, outer = early.split(width, -1), from_input.split(width, -1)
        update, reset = (gate(settings.clipped(outer[k] + inner[k])) for k in (0, 1))
        if linear_before_reset:
            late = reset * inner[2]
        else:
            late = layer.from_hidden(n, reset * hidden, slice(2 * width, None))
        new = squash(settings.clipped(outer[2] + late))
        return (new + update * (hidden - new),)

    return layer.run(step, [initial_h])


@operator("LSTM", since=7)
def lstm(
    x: Tensor,
    w: Tensor,
    r: Tensor,
    b: Tensor | None = None,
    sequence_lens: Tensor | None = None,
    initial_h: Tensor | None = None,
    initial_c: Tensor | None = None,
    peepholes: Tensor | None = None,
    *,
    settings: _Settings,
    input_forget: bool = False,
) -> list[Tensor]:
    layer = _Layer(4, x, w, r, b, sequence_lens, settings)
    chosen = settings.functions("Sigmoid", "Tanh", "Tanh")
    _require_shape("P", peepholes, len(chosen), 3 * r.size(-1))

    def step(n: int, state: State, from_input: Tensor) -> State:
        (hidden, memory), (activate, squash, finish) = state, chosen[n]
        totals = (from_input + layer.from_hidden(n, hidden)).chunk(4, -1)

        def gate(k: int, seen: Tensor) -> Tensor:  # 0 admits, 1 puts out and 2 forgets
            total = totals[k] if peepholes is None else totals[k] + peepholes[n].chunk(3)[k] * seen
            return activate(settings.clipped(total))

        admit = gate(0, memory)
        forget = 1 - admit if input_forget else gate(2, memory)
        memory = forget * memory + admit * squash(settings.clipped(totals[3]))
        return gate(1, memory) * finish(memory), memory

    return layer.run(step, [initial_h, initial_c])
