"""Reading data and turning it into batches."""

from sampan.data.config import read_config
from sampan.data.conll import read_conll
from sampan.data.dataset import Dataset
from sampan.data.images.collection import Images
from sampan.data.images.decoding import read_image
from sampan.data.images.loader import ImageLoader
from sampan.data.images.packing import pack_images
from sampan.data.images.reading import read_images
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
from sampan.data.labelled import read_labelled
from sampan.data.lines import read_aligned, read_lines
from sampan.data.loader import Loader
from sampan.data.options import CacheType
from sampan.data.padding import Lengths
from sampan.data.peoples_daily import read_peoples_daily
from sampan.data.providers import provider
from sampan.data.segmented import read_segmented
from sampan.data.stream import Stream
from sampan.data.table import read_table
from sampan.data.vectors import Vectors, read_vectors
from sampan.data.vocabulary import Vocabulary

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
