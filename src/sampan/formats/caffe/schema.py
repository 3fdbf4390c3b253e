"""The fields of Caffe's messages that are read, as plain, checked values. Any other is refused."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any

import numpy as np

from sampan.formats.protobuf import Message, Schema, unknown_numbers
from sampan.untrusted import escaped, quoted

# Each group of a layer's settings: its number in `layer`, that in the legacy `layers`, its fields
_IMAGES = """1 source string, 2 scale float = 1, 3 mean_file string, 5 crop_size uint32,
    6 mirror bool, 7 rand_skip uint32"""
_LOGARITHMIC = "1 base float = -1, 2 scale float = 1, 3 shift float"
_GROUPS: dict[str, tuple[int, int | None, str]] = {
    "transform_param": (100, 36, """1 scale float = 1, 2 mirror bool, 3 crop_size uint32,
        4 mean_file string, 5 mean_value float[], 6 force_color bool, 7 force_gray bool"""),
    "loss_param": (101, 42, """1 ignore_label int32, 2 normalize bool,
        3 normalization Normalization = VALID"""),
    "accuracy_param": (102, 27, "1 top_k uint32 = 1, 2 axis int32 = 1, 3 ignore_label int32"),
    "argmax_param": (103, 23, "1 out_max_val bool, 2 top_k uint32 = 1, 3 axis int32"),
    "concat_param": (104, 9, "1 concat_dim uint32 = 1, 2 axis int32 = 1"),
    "contrastive_loss_param": (105, 40, "1 margin float = 1, 2 legacy_version bool"),
    "convolution_param": (106, 10, """1 num_output uint32, 2 bias_term bool = true, 3 pad uint32[],
        4 kernel_size uint32[], 5 group uint32 = 1, 6 stride uint32[], 7 weight_filler Filler,
        8 bias_filler Filler, 9 pad_h uint32, 10 pad_w uint32, 11 kernel_h uint32,
        12 kernel_w uint32, 13 stride_h uint32, 14 stride_w uint32, 15 engine Engine,
        16 axis int32 = 1, 17 force_nd_im2col bool, 18 dilation uint32[]"""),
    "data_param": (107, 11, f"""{_IMAGES}, 4 batch_size uint32, 8 backend Database,
        9 force_encoded_color bool, 10 prefetch uint32"""),
    "dropout_param": (108, 12, "1 dropout_ratio float = 0.5"),
    "dummy_data_param": (109, 26, """1 data_filler Filler[], 2 num uint32[], 3 channels uint32[],
        4 height uint32[], 5 width uint32[], 6 shape Shape[]"""),
    "eltwise_param": (110, 24, """1 operation Pairing = SUM, 2 coeff float[],
        3 stable_prod_grad bool"""),
    "exp_param": (111, 41, _LOGARITHMIC),
    "hdf5_data_param": (112, 13, "1 source string, 2 batch_size uint32, 3 shuffle bool"),
    "hinge_loss_param": (114, 29, "1 norm Norm = L1"),
    "image_data_param": (115, 15, f"""{_IMAGES}, 4 batch_size uint32 = 1, 8 shuffle bool,
        9 new_height uint32, 10 new_width uint32, 11 is_color bool = true,
        12 root_folder string"""),
    "inner_product_param": (117, 17, """1 num_output uint32, 2 bias_term bool = true,
        3 weight_filler Filler, 4 bias_filler Filler, 5 axis int32 = 1, 6 transpose bool"""),
    "lrn_param": (118, 18, """1 local_size uint32 = 5, 2 alpha float = 1, 3 beta float = 0.75,
        4 norm_region Region, 5 k float = 1, 6 engine Engine"""),
    "memory_data_param": (119, 22, """1 batch_size uint32, 2 channels uint32, 3 height uint32,
        4 width uint32"""),
    "mvn_param": (120, 34, """1 normalize_variance bool = true, 2 across_channels bool,
        3 eps float = 1e-9"""),
    "pooling_param": (121, 19, """1 pool Pool, 2 kernel_size uint32, 3 stride uint32, 4 pad uint32,
        5 kernel_h uint32, 6 kernel_w uint32, 7 stride_h uint32, 8 stride_w uint32, 9 pad_h uint32,
        10 pad_w uint32, 11 engine Engine, 12 global_pooling bool, 13 round_mode Rounding,
        1013 ceil_mode bool"""),  # round_mode as forks have it, in text
    "power_param": (122, 21, "1 power float = 1, 2 scale float = 1, 3 shift float"),
    "relu_param": (123, 30, "1 negative_slope float, 2 engine Engine"),
    "sigmoid_param": (124, 38, "1 engine Engine"),
    "softmax_param": (125, 39, "1 engine Engine, 2 axis int32 = 1"),
    "slice_param": (126, 31, "1 slice_dim uint32 = 1, 2 slice_point uint32[], 3 axis int32 = 1"),
    "tanh_param": (127, 37, "1 engine Engine"),
    "threshold_param": (128, 25, "1 threshold float"),
    "prelu_param": (131, None, "1 filler Filler, 2 channel_shared bool"),
    "reshape_param": (133, None, "1 shape Shape, 2 axis int32, 3 num_axes int32 = -1"),
    "log_param": (134, None, _LOGARITHMIC),
    "flatten_param": (135, None, "1 axis int32 = 1, 2 end_axis int32 = -1"),
    "reduction_param": (136, None, "1 operation Reduction = SUM, 2 axis int32, 3 coeff float = 1"),
    "tile_param": (138, None, "1 axis int32 = 1, 2 tiles int32"),
    "batch_norm_param": (139, None, """1 use_global_stats bool,
        2 moving_average_fraction float = 0.999, 3 eps float = 1e-5"""),
    "elu_param": (140, None, "1 alpha float = 1"),
    "bias_param": (141, None, "1 axis int32 = 1, 2 num_axes int32 = 1, 3 filler Filler"),
    "scale_param": (142, None, """1 axis int32 = 1, 2 num_axes int32 = 1, 3 filler Filler,
        4 bias_term bool, 5 bias_filler Filler"""),
    "input_param": (143, None, "1 shape Shape[]"),
    "crop_param": (144, None, "1 axis int32 = 2, 2 offset uint32[]"),
    "swish_param": (147, None, "1 beta float = 1"),
    "clip_param": (148, None, "1 min float, 2 max float"),
}  # fmt: skip

# The types of legacy layers in the order of their numbers, with their present names
LEGACY_TYPES = {
    "NONE": "", "ACCURACY": "Accuracy", "BNLL": "BNLL", "CONCAT": "Concat",
    "CONVOLUTION": "Convolution", "DATA": "Data", "DROPOUT": "Dropout",
    "EUCLIDEAN_LOSS": "EuclideanLoss", "FLATTEN": "Flatten", "HDF5_DATA": "HDF5Data",
    "HDF5_OUTPUT": "HDF5Output", "IM2COL": "Im2col", "IMAGE_DATA": "ImageData",
    "INFOGAIN_LOSS": "InfogainLoss", "INNER_PRODUCT": "InnerProduct", "LRN": "LRN",
    "MULTINOMIAL_LOGISTIC_LOSS": "MultinomialLogisticLoss", "POOLING": "Pooling", "RELU": "ReLU",
    "SIGMOID": "Sigmoid", "SOFTMAX": "Softmax", "SOFTMAX_LOSS": "SoftmaxWithLoss", "SPLIT": "Split",
    "TANH": "TanH", "WINDOW_DATA": "WindowData", "ELTWISE": "Eltwise", "POWER": "Power",
    "SIGMOID_CROSS_ENTROPY_LOSS": "SigmoidCrossEntropyLoss", "HINGE_LOSS": "HingeLoss",
    "MEMORY_DATA": "MemoryData", "ARGMAX": "ArgMax", "THRESHOLD": "Threshold",
    "DUMMY_DATA": "DummyData", "SLICE": "Slice", "MVN": "MVN", "ABSVAL": "AbsVal",
    "SILENCE": "Silence", "CONTRASTIVE_LOSS": "ContrastiveLoss", "EXP": "Exp",
    "DECONVOLUTION": "Deconvolution",
}  # fmt: skip


def _groups(form: int) -> str:
    return ", ".join(f"{row[form]} {name} {name}" for name, row in _GROUPS.items() if row[form])


SCHEMA = Schema(
    {
        "Net": """1 name string, 2 layers LegacyLayer[], 3 input string[], 4 input_dim int32[],
            5 force_backward bool, 6 state State, 7 debug_info bool, 8 input_shape Shape[],
            100 layer Layer[]""",
        "Outline": "2 layers bytes[], 100 layer bytes[]",  # a Net whose layers are left unread
        # A Net with only its weights. Forks of Caffe give the numbers of settings other meanings.
        "Weights": "2 layers LegacyLayerWeights[], 100 layer LayerWeights[]",
        "LayerWeights": "1 name string, 7 blobs Blob[]",
        "LegacyLayerWeights": "1 layer bytes, 4 name string, 6 blobs Blob[]",
        "Layer": f"""1 name string, 2 type string, 3 bottom string[], 4 top string[],
            5 loss_weight float[], 6 param Param[], 7 blobs Blob[], 8 include Rule[],
            9 exclude Rule[], 10 phase Phase, 11 propagate_down bool[], {_groups(0)}""",
        "LegacyLayer": f"""1 layer bytes, 2 bottom string[], 3 top string[], 4 name string,
            5 type LegacyType, 6 blobs Blob[], 7 blobs_lr float[], 8 weight_decay float[],
            32 include Rule[], 33 exclude Rule[], 35 loss_weight float[], 1001 param string[],
            1002 blob_share_mode ShareMode[], {_groups(1)}""",
        "Blob": """1 num int32, 2 channels int32, 3 height int32, 4 width int32, 5 data float[],
            6 diff float[], 7 shape Shape, 8 double_data double[], 9 double_diff double[]""",
        "Shape": "1 dim int64[]",
        "Filler": """1 type string = constant, 2 value float, 3 min float, 4 max float = 1,
            5 mean float, 6 std float = 1, 7 sparse int32 = -1, 8 variance_norm Fan""",
        "Param": """1 name string, 2 share_mode ShareMode, 3 lr_mult float = 1,
            4 decay_mult float = 1""",
        "State": "1 phase Phase = TEST, 2 level int32, 3 stage string[]",
        "Rule": """1 phase Phase, 2 min_level int32, 3 max_level int32, 4 stage string[],
            5 not_stage string[]""",
        "Solver": """1 train_net string, 2 test_net string[], 3 test_iter int32[],
            4 test_interval int32, 5 base_lr float, 6 display int32, 7 max_iter int32,
            8 lr_policy string, 9 gamma float, 10 power float, 11 momentum float,
            12 weight_decay float, 13 stepsize int32, 14 snapshot int32, 15 snapshot_prefix string,
            16 snapshot_diff bool, 17 solver_mode Processor, 18 device_id int32,
            19 test_compute_loss bool, 20 random_seed int64 = -1, 23 debug_info bool, 24 net string,
            26 train_state State, 27 test_state State[], 28 snapshot_after_train bool,
            29 regularization_type string = L2, 30 solver_type SolverType, 31 delta float = 1e-8,
            32 test_initialization bool, 33 average_loss int32, 34 stepvalue int32[],
            35 clip_gradients float = -1, 36 iter_size int32 = 1, 37 snapshot_format SnapshotFormat,
            38 rms_decay float = 0.99, 39 momentum2 float = 0.999, 40 type string = SGD,
            41 layer_wise_reduce bool, 42 weights string[]""",
        **{name: fields for name, (_, _, fields) in _GROUPS.items()},
    },
    enums={
        "Database": "LEVELDB, LMDB",
        "Engine": "DEFAULT, CAFFE, CUDNN",
        "Fan": "FAN_IN, FAN_OUT, AVERAGE",
        "LegacyType": ", ".join(LEGACY_TYPES),
        "Norm": "L1 = 1, L2",
        "Normalization": "FULL, VALID, BATCH_SIZE, NONE",
        "Pairing": "PROD, SUM, MAX",
        "Phase": "TRAIN, TEST",
        "Pool": "MAX, AVE, STOCHASTIC",
        "Processor": "CPU, GPU",
        "Reduction": "SUM = 1, ASUM, SUMSQ, MEAN",
        "Region": "ACROSS_CHANNELS, WITHIN_CHANNEL",
        "Rounding": "CEIL, FLOOR",
        "ShareMode": "STRICT, PERMISSIVE",
        "SnapshotFormat": "HDF5, BINARYPROTO",
        "SolverType": "SGD, NESTEROV, ADAGRAD, RMSPROP, ADADELTA, ADAM",
    },
)


class Fields:
    """`fields.name` is a value or its default, and `"name" in fields` says whether it was given.

    An enum's value is its name, and a float is the short decimal that was written.
    """

    def __init__(self, message: Message) -> None:
        self.message = message
        for number in unknown_numbers(message):
            raise ValueError(f"field number {number} of {message.DESCRIPTOR.name} is not supported")

    def __contains__(self, name: str) -> bool:
        return name in self.given()

    def __getattr__(self, name: str) -> Any:
        value, field = getattr(self.message, name), self.message.DESCRIPTOR.fields_by_name[name]
        is_repeated = hasattr(value, "extend")
        return [_plain(field, x) for x in value] if is_repeated else _plain(field, value)

    def given(self) -> list[str]:
        return [field.name for field, _ in self.message.ListFields()]

    def get(self, name: str, otherwise: Any = None) -> Any:
        """A field if it was given. Its own default plays no part."""
        return getattr(self, name) if name in self else otherwise

    def either(self, name: str, older: str) -> Any:
        """A field that has two names."""
        if name in self and older in self:
            raise ValueError(f"give {name} or {older}, not both")
        return getattr(self, older if older in self else name)

    def require_only(self, groups: Iterable[str]) -> None:
        """Refuse a layer's settings that belong to another type of layer."""
        for name in self.given():
            if name.endswith("_param") and name not in groups:
                raise ValueError(f"{name} does not apply to this type")


def label(layer: Fields) -> str:
    return f"layer {quoted(layer.name)} ({escaped(layer.type[:80])})"


def _plain(field: Any, value: Any) -> Any:
    if field.message_type:
        return Fields(value)
    if field.enum_type:
        return field.enum_type.values_by_number[value].name
    if isinstance(value, bytes):
        raise ValueError(f"the {field.name} {quoted(value)} is not UTF-8")
    if isinstance(value, float):
        if not math.isfinite(value):
            raise ValueError(f"{field.name} must be finite, not {value}")
        return float(str(np.float32(value)))
    return value
