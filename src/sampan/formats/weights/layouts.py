"""What each system calls a layer's tensors, and how it lays them out."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import NamedTuple

import numpy as np

from sampan import nn
from sampan.core.functions import cat
from sampan.core.tensor import Tensor
from sampan.core.tensor.creation import from_numpy, zeros_like
from sampan.formats.weights.paddle import SPARSE_PARTS
from sampan.nn.cells import GruStep, LstmStep, Recurrence


class Slot(NamedTuple):
    """One of a model's tensors."""

    layer: nn.Module
    attribute: str
    tensor: Tensor


class Layout:
    """PyTorch's names and layouts, which are Sampan's."""

    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        self.tensors = tensors

    def spellings(self, slot: Slot, layer: str) -> list[str]:
        """What a file may call the tensor, if it calls the layer `layer`."""
        return [f"{layer}.{slot.attribute}" if layer else slot.attribute]

    def parts(self, name: str) -> list[str]:
        """The file's tensors that make up the one named. None do if it is absent."""
        return [name] if name in self.tensors else []

    def default(self, slot: Slot) -> Tensor | None:
        """The value of a tensor that files need not hold."""
        return slot.tensor if slot.attribute == "num_batches_tracked" else None

    def orient(self, found: Mapping[str, Slot], transposed: Collection[nn.Module] | None) -> None:
        """Learn which way round square weights are, from the user or from all that was `found`."""
        if transposed is not None:
            raise ValueError("transposed is only for SINGA's files, and pickles of arrays")

    def converted(self, slot: Slot, name: str) -> Tensor:
        """A ValueError finishes a sentence about the file's tensor."""
        return _of_shape(self.tensors[name], slot.tensor.shape)


class SingaLayout(Layout):
    def spellings(self, slot: Slot, layer: str) -> list[str]:
        roles = {
            "weight": ["weight", "W", "w", "gamma", "scale"],
            "bias": ["bias", "b", "beta"],
            "running_mean": ["mean", "running_mean"],
            "running_var": ["var", "running_var"],
        }
        role = "weight" if isinstance(slot.layer, Recurrence) else slot.attribute
        joints = "/_-." if layer else [""]
        return [layer + joint + word for joint in joints for word in roles.get(role, [role])]

    def orient(self, found: Mapping[str, Slot], transposed: Collection[nn.Module] | None) -> None:
        """A dense weight is (in, out) unless it was saved with W_transpose, or not by SINGA."""
        are_usual = [
            self.tensors[name].shape != slot.tensor.shape
            for name, slot in found.items()
            if isinstance(slot.layer, nn.Linear) and len(set(slot.tensor.shape)) == 2
        ]
        self._transposed = () if transposed is None and are_usual and all(are_usual) else transposed

    def converted(self, slot: Slot, name: str) -> Tensor:
        value, shape = self.tensors[name], slot.tensor.shape
        if isinstance(slot.layer, Recurrence):
            return _from_cudnn(value, slot)
        if len(shape) == 1:
            return _of_shape(value.flatten(), shape)
        if isinstance(slot.layer, nn.Linear) and value.shape != shape:
            return _of_shape(value, shape[::-1]).T
        if isinstance(slot.layer, nn.Linear) and shape[0] == shape[1] > 1:
            if self._transposed is None:
                raise ValueError(
                    "is square, so it could be SINGA's usual (in, out) or else (out, in); set "
                    "transposed to the names of the layers that are (out, in), or to an empty list"
                )
            return value if slot.layer in self._transposed else value.T
        if isinstance(slot.layer, nn.Conv2d) and value.ndim == 2:
            return _of_shape(value, slot.tensor.flatten(1).shape).reshape(shape)
        return _of_shape(value, shape)


class PaddleLayout(Layout):
    def spellings(self, slot: Slot, layer: str) -> list[str]:
        roles = {"weight": "w0", "bias": "wbias", "running_mean": "w1", "running_var": "w2"}
        role = slot.attribute
        if isinstance(slot.layer, Recurrence):
            role, _, side = role.removesuffix("_l0").partition("_")
            if side not in ("ih", "hh"):  # Paddle stacks layers under names of their own
                return []
            if side == "ih":  # a layer of its own, which `simple_lstm` names so
                layer = f"lstm_transform_{layer}"
        if role not in roles:
            return []
        names = [f"_{layer}.{roles[role]}", f"{layer}.{roles[role]}"]
        return [*names, layer] if role == "weight" else names

    def parts(self, name: str) -> list[str]:
        sparse = [f"{name}.{part}" for part in SPARSE_PARTS]
        return sparse if all(x in self.tensors for x in sparse) else super().parts(name)

    def default(self, slot: Slot) -> Tensor | None:
        is_optional = isinstance(slot.layer, Recurrence) and slot.attribute.startswith("bias_ih")
        return zeros_like(slot.tensor) if is_optional else super().default(slot)

    def converted(self, slot: Slot, name: str) -> Tensor:
        layer, shape = slot.layer, slot.tensor.shape
        if isinstance(layer, GruStep):
            raise ValueError(
                "is a GRU's. Paddle's applies the reset gate before the recurrent product, and "
                "nn.GRU after it, so no weights make them agree"
            )
        if isinstance(layer, LstmStep):
            return self._for_lstm(name, shape)
        if len(shape) == 1 or isinstance(layer, nn.Conv2d):
            return _unflattened(self._dense(name, shape).flatten(), shape)
        if isinstance(layer, nn.Linear | Recurrence):
            return _unflattened(self._dense(name, shape[::-1]), shape[::-1]).T
        if isinstance(layer, nn.Embedding | nn.EmbeddingBag):
            return _unflattened(self._dense(name, shape), shape)
        raise ValueError(f"has no known layout for a {type(layer).__name__}")

    def _for_lstm(self, name: str, shape: tuple[int, ...]) -> Tensor:
        value = self._dense(name, shape[::-1]).flatten()  # a config's (H, H, 4) is only nominal
        if len(shape) == 1 and value.numel() * 4 == shape[0] * 7:
            value, peepholes = value[: shape[0]], value[shape[0] :]
            if peepholes.any():
                raise ValueError("has peepholes that are not zero, and nn.LSTM has none")
        candidate, admit, forget, output = _unflattened(value, shape[::-1]).chunk(4, dim=-1)
        return cat([admit, forget, candidate, output], dim=-1).transpose(0, -1)

    def _dense(self, name: str, shape: tuple[int, ...]) -> Tensor:
        """The tensor as it was read, or a sparse one as a matrix of `shape`."""
        if name in self.tensors:
            return self.tensors[name]
        values, rows, columns = (self.tensors[x].numpy() for x in self.parts(name))
        least = (int(rows.max(initial=0)) + 1, int(columns.max(initial=0)) + 1)
        if len(shape) != 2 or least[0] > shape[0] or least[1] > shape[1]:
            raise ValueError(f"is a sparse matrix of at least {least}, where {shape} would fit")
        dense = np.zeros(shape, values.dtype)
        np.add.at(dense, (rows, columns), values)
        return from_numpy(dense)


LAYOUTS = {"PyTorch": Layout, "SINGA": SingaLayout, "Paddle": PaddleLayout}


def _of_shape(value: Tensor, shape: tuple[int, ...]) -> Tensor:
    if value.shape != shape:
        raise ValueError(f"has the shape {value.shape}, where {shape} would fit")
    return value


def _unflattened(value: Tensor, shape: tuple[int, ...]) -> Tensor:
    is_flat = value.ndim == 1 and value.numel() == np.prod(shape)
    return value.reshape(shape) if is_flat else _of_shape(value, shape)


def _from_cudnn(vector: Tensor, slot: Slot) -> Tensor:
    """cuDNN keeps all the matrices and then all the biases, each in PyTorch's order and layout."""
    own = dict(slot.layer.named_parameters())
    _of_shape(vector.flatten(), (sum(x.numel() for x in own.values()),))
    order = sorted(own, key=lambda name: name.startswith("bias"))
    start = sum(own[name].numel() for name in order[: order.index(slot.attribute)])
    return vector.flatten()[start : start + slot.tensor.numel()].reshape(slot.tensor.shape)
