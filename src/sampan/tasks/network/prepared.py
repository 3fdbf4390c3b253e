"""The module that a model file stores: a network, with what turns pixels into its input."""

from __future__ import annotations

from collections.abc import Sequence

from sampan import nn
from sampan.core.tensor import Tensor
from sampan.ir.dtypes import uint8
from sampan.tasks.network.ports import Body
from sampan.tasks.network.preparation import Preparation


class Prepared(nn.Module):
    """Frames come as uint8, so that a compiled step does the conversion."""

    mean_image: Tensor | None

    def __init__(
        self,
        body: Body,
        outputs: Sequence[str],
        preparation: Preparation | None,
        mean: Tensor | None,
    ) -> None:
        if mean is not None:
            if preparation is None:
                raise ValueError("there is a mean image, but the network does not take images")
            preparation.require_fit(mean.shape)
        self.body = body
        self.outputs = tuple(outputs)
        self.preparation = preparation
        self.bytes_are_frames = preparation is not None  # unless a call says otherwise
        self.register_buffer("mean_image", mean)

    def forward(self, *inputs: Tensor, are_frames: bool | None = None) -> tuple[Tensor, ...]:
        """The values that `outputs` names."""
        if are_frames is None:
            are_frames = self.bytes_are_frames and inputs[0].dtype is uint8
        if are_frames:
            assert self.preparation is not None
            inputs = (self.preparation.numbers(inputs[0], self.mean_image),)
        values: tuple[Tensor, ...] = self.body(*inputs, outputs=list(self.outputs))
        for name, value in zip(self.outputs, values, strict=True):
            if not isinstance(value, Tensor):
                raise ValueError(f"{name!r} is not one tensor; choose another value with `output`")
        return values
