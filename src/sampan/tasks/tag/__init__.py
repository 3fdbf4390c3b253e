"""The `tag` task: a label for each token, for parts of speech, chunks, entities or words."""

from sampan.tasks.tag.model import Tagger
from sampan.tasks.tag.recipe import train
from sampan.tasks.tag.settings import Settings as Settings

__all__ = ["Tagger", "train"]
