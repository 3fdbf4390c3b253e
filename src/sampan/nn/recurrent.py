"""RNN, GRU and LSTM: ordinary cells on `scan`, with PyTorch's weights and gate order."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, ClassVar, TypeAlias

from sampan.core.creation import zeros
from sampan.core.functions import cat, stack
from sampan.core.scan import scan
from sampan.core.tensor import Tensor
from sampan.ir.sizes import describe
from sampan.nn import functional as F
from sampan.nn.module import Module
from sampan.nn.parameter import uniform_parameter

State: TypeAlias = tuple[Tensor, ...]  # the hidden state first; each is (batch, hidden)


class Recurrent(Module):
    """Layers, directions and lengths around one cell."""

    _gates: ClassVar[int]
    _state_parts: ClassVar[int] = 1

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
    ) -> None:
        name = type(self).__name__
        if min(input_size, hidden_size, num_layers) < 1:
            raise ValueError(f"{name}: input_size, hidden_size and num_layers must be positive")
        if not 0 <= dropout <= 1:
            raise ValueError(f"{name}: the dropout probability {dropout} is not between 0 and 1")
        self.input_size = input_size
        self.hidden_size = hidden_size
        self.num_layers = num_layers
        self.bias = bias
        self.batch_first = batch_first
        self.dropout = dropout
        self.bidirectional = bidirectional

        rows, bound = self._gates * hidden_size, 1 / math.sqrt(hidden_size)
        for layer in range(num_layers):
            width = hidden_size * len(self._directions()) if layer else input_size
            shapes = {"weight_ih": [rows, width], "weight_hh": [rows, hidden_size]}
            shapes |= {"bias_ih": [rows], "bias_hh": [rows]} if bias else {}
            for direction in self._directions():
                for kind, shape in shapes.items():
                    parameter = uniform_parameter(*shape, bound=bound)
                    setattr(self, f"{kind}_l{layer}{direction}", parameter)

    def forward(
        self, input: Tensor, hx: Any = None, lengths: Tensor | Sequence[int] | None = None
    ) -> tuple[Tensor, Any]:
        """The last layer's outputs, and every layer's last state.

        `input` is (time, batch, features), or (batch, time, features) with `batch_first`, or
        (time, features). A state is (layers * directions, batch, hidden). With `lengths`, one for
        each row, outputs past a row's end are zero and its state is the one at its end.
        """
        if input.ndim not in (2, 3) or input.shape[-1] != self.input_size:
            axes = "batch, time" if self.batch_first else "time, batch"
            raise ValueError(
                f"{type(self).__name__}: input {describe(input.shape)} "
                f"must have the shape ({axes}, {self.input_size})"
            )
        is_batched = input.ndim == 3
        x = input.transpose(0, 1) if is_batched and self.batch_first else input
        initial = self._initial_state(hx, x)
        if not is_batched:
            x, initial = x.unsqueeze(1), tuple(part.unsqueeze(1) for part in initial)

        finals: list[State] = []
        for layer in range(self.num_layers):
            if layer:
                x = F.dropout(x, self.dropout, self.training)
            outputs = []
            for direction in self._directions():
                state = tuple(part[len(finals)] for part in initial)
                cell = self._cell(f"_l{layer}{direction}")
                state, output = scan(cell, state, x, lengths, reverse=bool(direction))
                finals.append(state)
                outputs.append(output)
            x = cat(outputs, dim=-1) if self.bidirectional else outputs[0]

        final = tuple(stack(parts) for parts in zip(*finals, strict=True))
        if not is_batched:
            x, final = x.squeeze(1), tuple(part.squeeze(1) for part in final)
        elif self.batch_first:
            x = x.transpose(0, 1)
        return x, final if self._state_parts > 1 else final[0]

    def extra_repr(self) -> str:
        return (
            f"{self.input_size}, {self.hidden_size}, num_layers={self.num_layers}, "
            f"bidirectional={self.bidirectional}"
        )

    def _advance(self, state: State, from_input: Tensor, from_hidden: Tensor) -> State:
        """The next state, given both projections, each (batch, gates * hidden)."""
        raise NotImplementedError

    def _directions(self) -> tuple[str, ...]:
        return ("", "_reverse") if self.bidirectional else ("",)

    def _cell(self, suffix: str) -> Any:
        weight_ih, weight_hh, bias_ih, bias_hh = (
            getattr(self, kind + suffix, None)
            for kind in ("weight_ih", "weight_hh", "bias_ih", "bias_hh")
        )
        assert weight_ih is not None
        assert weight_hh is not None

        def cell(state: State, x: Tensor) -> tuple[State, Tensor]:
            from_input = F.linear(x, weight_ih, bias_ih)
            state = self._advance(state, from_input, F.linear(state[0], weight_hh, bias_hh))
            return state, state[0]

        return cell

    def _initial_state(self, hx: Any, x: Tensor) -> State:
        name = type(self).__name__
        shape = (self.num_layers * len(self._directions()), *x.shape[1:-1], self.hidden_size)
        if hx is None:
            dtype = next(self.parameters()).dtype
            return (zeros(shape, dtype=dtype, device=x.device),) * self._state_parts
        parts = (hx,) if isinstance(hx, Tensor) else tuple(hx)
        if len(parts) != self._state_parts:
            expected = "a pair (h, c)" if self._state_parts > 1 else "one tensor"
            raise TypeError(f"{name}: the state must be {expected}")
        for part in parts:
            if part.shape != shape:
                raise ValueError(
                    f"{name}: the state has shape {describe(part.shape)}, not {describe(shape)}"
                )
        return parts


class RNN(Recurrent):
    """An Elman network: `h = tanh(W x + U h + b)`, or the same with ReLU."""

    _gates = 1

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        nonlinearity: str = "tanh",
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
    ) -> None:
        if nonlinearity not in ("tanh", "relu"):
            raise ValueError(f"RNN: nonlinearity must be 'tanh' or 'relu', not {nonlinearity!r}")
        super().__init__(
            input_size, hidden_size, num_layers, bias, batch_first, dropout, bidirectional
        )
        self.nonlinearity = nonlinearity

    def _advance(self, state: State, from_input: Tensor, from_hidden: Tensor) -> State:
        total = from_input + from_hidden
        return (total.tanh() if self.nonlinearity == "tanh" else total.relu(),)


class GRU(Recurrent):
    """Gated recurrent units. The reset gate applies after the recurrent product."""

    _gates = 3

    def _advance(self, state: State, from_input: Tensor, from_hidden: Tensor) -> State:
        input_reset, input_update, input_new = from_input.chunk(3, dim=1)
        hidden_reset, hidden_update, hidden_new = from_hidden.chunk(3, dim=1)
        reset = (input_reset + hidden_reset).sigmoid()
        update = (input_update + hidden_update).sigmoid()
        new = (input_new + reset * hidden_new).tanh()
        return (new + update * (state[0] - new),)


class LSTM(Recurrent):
    """Long short-term memory. Its state is a pair, `(h, c)`."""

    _gates = 4
    _state_parts = 2

    def _advance(self, state: State, from_input: Tensor, from_hidden: Tensor) -> State:
        admit, forget, candidate, output = (from_input + from_hidden).chunk(4, dim=1)
        memory = forget.sigmoid() * state[1] + admit.sigmoid() * candidate.tanh()
        return output.sigmoid() * memory.tanh(), memory
