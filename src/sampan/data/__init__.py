"""Reading data and turning it into batches."""

from sampan.data.config import read_config
from sampan.data.dataset import Dataset
from sampan.data.loader import Loader
from sampan.data.padding import Lengths
from sampan.data.text import read_text
from sampan.data.vocabulary import Vocabulary
from sampan.data.windows import Windows

__all__ = [
    "Dataset",
    "Lengths",
    "Loader",
    "Vocabulary",
    "Windows",
    "read_config",
    "read_text",
]
