"""The `tag` task: a label for each token, for parts of speech, chunks, entities or words."""

from sampan.tasks.tag.model import Tagger, train
from sampan.tasks.tag.settings import Settings as Settings

__all__ = ["Tagger", "train"]
