"""PyTorch's `SummaryWriter`, on tensorboardX (the `plot` extra)."""

from __future__ import annotations

import os
import sys
import warnings
from collections.abc import Callable, Mapping
from typing import Any, Self

import numpy as np

from sampan.core.tensor import Tensor
from sampan.core.tensor.decorators import widened
from sampan.extras import require

__all__ = ["SummaryWriter"]


def load_tensorboardx(purpose: str) -> Any:
    """It imports PyTorch if it can, only to annotate its arguments, and that takes seconds."""
    if "torch" in sys.modules:
        return require("tensorboardX", "plot", purpose)
    sys.modules["torch"] = None  # type: ignore[assignment]
    try:
        return require("tensorboardX", "plot", purpose)
    finally:
        del sys.modules["torch"]


def _plain(value: Any) -> Any:
    """With arrays in place of tensors."""
    if isinstance(value, Tensor):
        return np.array(widened(value.detach()))
    if isinstance(value, Mapping):
        return {key: _plain(x) for key, x in value.items()}
    return [_plain(x) for x in value] if type(value) is list else value


def _passed_on(name: str) -> Callable[..., None]:
    """A method for which tensorboardX has PyTorch's arguments."""

    def method(self: SummaryWriter, *args: Any, **kwargs: Any) -> None:
        getattr(self._writer, name)(*map(_plain, args), **_plain(kwargs))

    method.__name__ = name
    return method


class SummaryWriter:
    """Writes events for TensorBoard into `log_dir`: by default, a new folder within "runs"."""

    def __init__(
        self,
        log_dir: str | os.PathLike[str] | None = None,
        comment: str = "",
        purge_step: int | None = None,
        max_queue: int = 10,
        flush_secs: int = 120,
        filename_suffix: str = "",
    ) -> None:
        library = load_tensorboardx("SummaryWriter")
        self._writer = library.SummaryWriter(
            log_dir and os.fspath(log_dir),
            comment,
            purge_step,
            max_queue,
            flush_secs,
            filename_suffix,
        )
        self.log_dir: str = self._writer.logdir

    def get_logdir(self) -> str:
        return self.log_dir

    def add_scalar(
        self,
        tag: str,
        scalar_value: Any,
        global_step: int | None = None,
        walltime: float | None = None,
        new_style: bool = False,
        double_precision: bool = False,
    ) -> None:
        if double_precision:
            raise ValueError(
                "add_scalar: double_precision=True is not offered; events hold float32"
            )
        self._writer.add_scalar(tag, _plain(scalar_value), _plain(global_step), walltime)

    def add_images(
        self,
        tag: str,
        img_tensor: Any,
        global_step: int | None = None,
        walltime: float | None = None,
        dataformats: str = "NCHW",
    ) -> None:
        images = np.asarray(_plain(img_tensor))  # a list would make tensorboardX import PyTorch
        self._writer.add_images(tag, images, _plain(global_step), walltime, dataformats)

    def add_hparams(
        self,
        hparam_dict: Mapping[str, Any],
        metric_dict: Mapping[str, Any],
        hparam_domain_discrete: None = None,
        run_name: str | None = None,
        global_step: int | None = None,
    ) -> None:
        if hparam_domain_discrete:
            raise ValueError("add_hparams: hparam_domain_discrete is not offered; leave it out")
        settings = {k: x.item() if isinstance(x, Tensor) else x for k, x in hparam_dict.items()}
        self._writer.add_hparams(settings, _plain(metric_dict), run_name, global_step)

    def add_graph(self, model: Any, *args: Any, **kwargs: Any) -> None:
        """Draws nothing, and warns of that."""
        warnings.warn(
            "add_graph draws nothing: TensorBoard's graphs come from PyTorch's tracer; "
            "export the model with sampan.formats.onnx, and use add_onnx_graph",
            stacklevel=2,
        )

    add_audio = _passed_on("add_audio")
    add_custom_scalars = _passed_on("add_custom_scalars")
    add_embedding = _passed_on("add_embedding")
    add_figure = _passed_on("add_figure")
    add_histogram = _passed_on("add_histogram")
    add_histogram_raw = _passed_on("add_histogram_raw")
    add_image = _passed_on("add_image")
    add_mesh = _passed_on("add_mesh")
    add_onnx_graph = _passed_on("add_onnx_graph")
    add_pr_curve = _passed_on("add_pr_curve")
    add_scalars = _passed_on("add_scalars")
    add_text = _passed_on("add_text")
    add_video = _passed_on("add_video")
    close = _passed_on("close")
    flush = _passed_on("flush")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()
