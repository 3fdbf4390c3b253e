"""Reading data and turning it into batches."""

from sampan.data.batches import Lengths
from sampan.data.config import read_config
from sampan.data.dataset import Dataset
from sampan.data.images.collection import ImageLoader, Images
from sampan.data.images.decoding import read_image
from sampan.data.images.reading import read_images
from sampan.data.images.shards import pack_images
from sampan.data.images.tool import ImageTool
from sampan.data.images.transforms import CentreCrop, RandomResizedCrop, ShiftCrop, TenCrop
from sampan.data.input_types import (
    dense_vector,
    dense_vector_sequence,
    dense_vector_sub_sequence,
    integer_value,
    integer_value_sequence,
    integer_value_sub_sequence,
    sparse_binary_vector,
    sparse_binary_vector_sequence,
    sparse_binary_vector_sub_sequence,
    sparse_vector,
    sparse_vector_sequence,
    sparse_vector_sub_sequence,
)
from sampan.data.loader import Loader
from sampan.data.providers import CacheType, Stream, provider
from sampan.data.tables.reader import read_table
from sampan.data.text.corpora import (
    read_aligned,
    read_conll,
    read_lines,
    read_peoples_daily,
    read_segmented,
)
from sampan.data.text.labelled import read_labelled
from sampan.data.text.vectors import Vectors, read_vectors
from sampan.data.text.vocabulary import Vocabulary

__all__ = [
    "CacheType",
    "CentreCrop",
    "Dataset",
    "ImageLoader",
    "ImageTool",
    "Images",
    "Lengths",
    "Loader",
    "RandomResizedCrop",
    "ShiftCrop",
    "Stream",
    "TenCrop",
    "Vectors",
    "Vocabulary",
    "dense_vector",
    "dense_vector_sequence",
    "dense_vector_sub_sequence",
    "integer_value",
    "integer_value_sequence",
    "integer_value_sub_sequence",
    "pack_images",
    "provider",
    "read_aligned",
    "read_config",
    "read_conll",
    "read_image",
    "read_images",
    "read_labelled",
    "read_lines",
    "read_peoples_daily",
    "read_segmented",
    "read_table",
    "read_vectors",
    "sparse_binary_vector",
    "sparse_binary_vector_sequence",
    "sparse_binary_vector_sub_sequence",
    "sparse_vector",
    "sparse_vector_sequence",
    "sparse_vector_sub_sequence",
]
