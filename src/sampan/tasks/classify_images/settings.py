"""The task's settings. docs/tasks/classify-images.md says what each one means."""

from __future__ import annotations

from dataclasses import dataclass

from sampan.tasks.images import MAX_SIDE, ImageSettings
from sampan.tasks.settings import setting
from sampan.zoo import IMAGE_NETWORKS

MAX_SHIFT = 1023


@dataclass(frozen=True)
class Settings(ImageSettings):
    """Training fills in those that are None, to suit the images and the network."""

    confusion: str | None = setting(None, "files")
    layer: str | None = setting(None, "files")
    top_k: int = setting(5, "use", at_least=1)
    ten_crop: bool = setting(False, "use")

    model: str | None = setting(None, "network")
    size: int | None = setting(None, "network", at_least=1, below=MAX_SIDE + 1)
    grey: bool | None = setting(None, "network")
    crop: str | None = setting(None, "network", choices=("whole", "centre"))

    new_head: bool | None = None
    freeze: bool | None = None
    flip: bool | None = None
    shift: int | None = setting(None, at_least=0, below=MAX_SHIFT + 1)
    least_area: float | None = setting(None, at_least=0.01)
    batch_size: int | None = setting(None, at_least=1)
    lr: float | None = setting(None, at_least=0)
    weight_decay: float | None = setting(None, at_least=0)
    label_smoothing: float | None = setting(None, at_least=0, below=1)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.least_area is not None and self.least_area > 1:
            raise ValueError(f"least_area must be at most 1, not {self.least_area}")

    @classmethod
    def choices(cls, name: str) -> tuple[str, ...]:
        """Any other "model" is a run or a published network."""
        return tuple(IMAGE_NETWORKS) if name == "model" else super().choices(name)
