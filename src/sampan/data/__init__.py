"""Reading data and turning it into batches."""

from sampan.data.text import read_text
from sampan.data.vocabulary import Vocabulary
from sampan.data.windows import Windows

__all__ = ["Vocabulary", "Windows", "read_text"]
