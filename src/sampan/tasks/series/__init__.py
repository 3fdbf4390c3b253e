"""The `series` task: forecast numeric columns, or classify each moment of a series."""

from sampan.tasks.series.model import SeriesModel, train
from sampan.tasks.series.settings import Settings as Settings

__all__ = ["SeriesModel", "train"]
