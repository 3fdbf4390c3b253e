"""The workloads in JAX: one jitted step with donated state, and `lax.scan` over time.

Each recurrent layer projects all of its inputs in one product before the loop. Matrices are stored
as (inputs, outputs), as JAX's layer libraries store them.
"""

from __future__ import annotations

import functools
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.nn import sigmoid

from benchmarks import workloads
from benchmarks.contenders.training import Training

Params: TypeAlias = dict[str, Array]

BETA1, BETA2, ADAM_EPSILON = 0.9, 0.999, 1e-8
NORM_EPSILON = 1e-5


def linear(params: Params, name: str, x: Array) -> Array:
    return x @ params[f"{name}.weight"] + params[f"{name}.bias"]


def layer_norm(params: Params, name: str, x: Array) -> Array:
    normal = jax.nn.standardize(x, epsilon=NORM_EPSILON)
    return normal * params[f"{name}.weight"] + params[f"{name}.bias"]


def mlp(spec: workloads.Mlp, params: Params, x: Array) -> Array:
    *hidden, head = (f"layers.{layer}" for layer in range(len(spec.widths) - 1))
    for name in hidden:
        x = jax.nn.relu(linear(params, name, x))
    return linear(params, head, x)


def standard_weights(params: Params, layer: int) -> list[Array]:
    kinds = ("weight_ih", "weight_hh", "bias_ih", "bias_hh")
    return [params[f"recurrent.{kind}_l{layer}"] for kind in kinds]


def lstm(params: Params, layer: int, zeros: Array, xs: Array) -> Array:
    weight_ih, weight_hh, bias_ih, bias_hh = standard_weights(params, layer)

    def cell(state: Any, projected: Array) -> tuple[Any, Array]:
        hidden, memory = state
        admit, forget, candidate, output = jnp.split(projected + hidden @ weight_hh, 4, axis=1)
        memory = sigmoid(forget) * memory + sigmoid(admit) * jnp.tanh(candidate)
        hidden = sigmoid(output) * jnp.tanh(memory)
        return (hidden, memory), hidden

    return lax.scan(cell, (zeros, zeros), xs @ weight_ih + (bias_ih + bias_hh))[1]


def gru(params: Params, layer: int, zeros: Array, xs: Array) -> Array:
    weight_ih, weight_hh, bias_ih, bias_hh = standard_weights(params, layer)

    def cell(hidden: Array, projected: Array) -> tuple[Array, Array]:
        input_reset, input_update, input_new = jnp.split(projected, 3, axis=1)
        hidden_reset, hidden_update, hidden_new = jnp.split(hidden @ weight_hh + bias_hh, 3, axis=1)
        new = jnp.tanh(input_new + sigmoid(input_reset + hidden_reset) * hidden_new)
        hidden = new + sigmoid(input_update + hidden_update) * (hidden - new)
        return hidden, hidden

    return lax.scan(cell, zeros, xs @ weight_ih + bias_ih)[1]


def norm_lstm(params: Params, layer: int, zeros: Array, xs: Array) -> Array:
    name = f"recurrent.{layer}"

    def cell(state: Any, projected: Array) -> tuple[Any, Array]:
        hidden, memory = state
        total = projected + hidden @ params[f"{name}.from_hidden.weight"]
        gates = layer_norm(params, f"{name}.gate_norm", total)
        admit, forget, candidate, output = jnp.split(gates, 4, axis=1)
        memory = sigmoid(forget) * memory + sigmoid(admit) * jnp.tanh(candidate)
        hidden = sigmoid(output) * jnp.tanh(layer_norm(params, f"{name}.memory_norm", memory))
        return (hidden, memory), hidden

    return lax.scan(cell, (zeros, zeros), linear(params, f"{name}.from_input", xs))[1]


def language_model(spec: workloads.LanguageModel, params: Params, tokens: Array) -> Array:
    recurrent = {"lstm": lstm, "gru": gru, "custom": norm_lstm}[spec.cell]
    xs = params["embedding.weight"][tokens]  # (time, batch, embedding)
    for layer in range(spec.layers):
        xs = recurrent(params, layer, jnp.zeros((spec.batch, spec.width)), xs)
    return linear(params, "head", xs.reshape(-1, spec.width))


MODELS = {workloads.Mlp: mlp, workloads.LanguageModel: language_model}


def cross_entropy(logits: Array, targets: Array) -> Array:
    chosen = jnp.take_along_axis(logits, targets[:, None], axis=1)[:, 0]
    return jnp.mean(jax.nn.logsumexp(logits, axis=1) - chosen)


class State(NamedTuple):
    params: Params
    means: Params
    squares: Params
    steps: Array


def adam(state: State, grads: Params) -> State:
    steps = state.steps + 1
    means = jax.tree.map(lambda m, g: BETA1 * m + (1 - BETA1) * g, state.means, grads)
    squares = jax.tree.map(lambda v, g: BETA2 * v + (1 - BETA2) * g * g, state.squares, grads)
    rate = workloads.LEARNING_RATE / (1 - BETA1**steps)
    correction = lax.rsqrt(1 - BETA2**steps)

    def update(param: Array, mean: Array, square: Array) -> Array:
        return param - rate * mean / (jnp.sqrt(square) * correction + ADAM_EPSILON)

    return State(jax.tree.map(update, state.params, means, squares), means, squares, steps)


@functools.partial(jax.jit, static_argnames="workload", donate_argnames="state")
def train_step(
    workload: workloads.Workload, state: State, inputs: Array, targets: Array
) -> tuple[State, Array]:
    def loss_of(params: Params) -> Array:
        return cross_entropy(MODELS[type(workload)](workload, params, inputs), targets)

    loss, grads = jax.value_and_grad(loss_of)(state.params)
    return adam(state, grads), loss


class JaxTraining(Training):
    def __init__(self, workload: workloads.Workload) -> None:
        super().__init__(workload)
        params = {
            name: self.tensor(x if name == "embedding.weight" else x.T)
            for name, x in workloads.initial_weights(workload).items()
        }
        means, squares = (jax.tree.map(jnp.zeros_like, params) for _ in range(2))
        self.workload = workload
        self.state = State(params, means, squares, jnp.zeros((), jnp.int32))

    @classmethod
    def tune_process(cls) -> None:
        jax.config.update("jax_platforms", "cpu")
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)  # cache every program

    def tensor(self, array: workloads.Array) -> Array:
        return jnp.array(array)

    def step(self, inputs: Array, targets: Array) -> Array:
        self.state, loss = train_step(self.workload, self.state, inputs, targets)
        return loss

    def synchronize(self) -> None:
        jax.block_until_ready(self.state)
