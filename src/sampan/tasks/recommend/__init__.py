"""The `recommend` task: predict ratings, and find the items that a user would rate highest."""

from sampan.tasks.recommend.model import Recommender
from sampan.tasks.recommend.recipe import train
from sampan.tasks.recommend.settings import Settings as Settings

__all__ = ["Recommender", "train"]
