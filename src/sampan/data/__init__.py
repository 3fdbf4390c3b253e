"""Reading data and turning it into batches."""

from sampan.data.config import read_config
from sampan.data.conll import read_conll
from sampan.data.dataset import Dataset
from sampan.data.labelled import Labelled, read_labelled
from sampan.data.lines import read_aligned, read_lines
from sampan.data.loader import Loader
from sampan.data.numeric import numbers
from sampan.data.padding import Lengths
from sampan.data.peoples_daily import read_peoples_daily
from sampan.data.segmented import read_segmented
from sampan.data.table import find_column, read_table
from sampan.data.text import read_text
from sampan.data.vectors import Vectors, read_vectors
from sampan.data.vocabulary import Vocabulary
from sampan.data.windows import Windows

__all__ = [
    "Dataset",
    "Labelled",
    "Lengths",
    "Loader",
    "Vectors",
    "Vocabulary",
    "Windows",
    "find_column",
    "numbers",
    "read_aligned",
    "read_config",
    "read_conll",
    "read_labelled",
    "read_lines",
    "read_peoples_daily",
    "read_segmented",
    "read_table",
    "read_text",
    "read_vectors",
]
