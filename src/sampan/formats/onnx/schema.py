"""The fields of ONNX's messages that decide what a model computes, and what it learns."""

from sampan.formats.messages import Schema

SCHEMA = Schema(
    {
        "ModelProto": """
            2 producer_name bytes, 7 graph Graph, 8 opset_import OperatorSet[],
            25 functions Function[]""",
        "OperatorSet": "1 domain string, 2 version int64",
        "Graph": """
            1 node Node[], 5 initializer Tensor[], 11 input ValueInfo[], 12 output ValueInfo[],
            13 value_info Remarks[], 15 sparse_initializer bytes[], 16 metadata_props Note[]""",
        "Function": """
            1 name string, 4 input string[], 5 output string[], 6 attribute string[],
            7 node Node[], 9 opset_import OperatorSet[], 10 domain string,
            11 attribute_proto Attribute[], 13 overload string""",
        "Node": """
            1 input string[], 2 output string[], 3 name string, 4 op_type string,
            5 attribute Attribute[], 7 domain string, 8 overload string, 9 metadata_props Note[]""",
        "Attribute": """
            1 name string, 2 f float, 3 i int64, 4 s bytes, 5 t Tensor, 6 g Graph,
            7 floats float[], 8 ints int64[], 9 strings bytes[], 20 type int32,
            21 ref_attr_name string""",
        "Tensor": """
            1 dims int64[], 2 data_type int32, 3 segment bytes, 4 float_data float[],
            5 int32_data int32[], 7 int64_data int64[], 8 name string, 9 raw_data bytes,
            10 double_data double[], 12 doc_string bytes, 13 external_data Entry[],
            14 data_location int32""",
        "Entry": "1 key string, 2 value string",
        "Note": "1 key bytes, 2 value bytes",
        "Remarks": "1 name string, 4 metadata_props Note[]",  # the rest of a ValueInfo
        "ValueInfo": "1 name string, 2 type Type",
        "Type": """
            1 tensor_type TensorType, 4 sequence bytes, 5 map bytes, 7 opaque bytes,
            8 sparse_tensor bytes, 9 optional bytes""",
        "TensorType": "1 elem_type int32, 2 shape Shape",
        "Shape": "1 dim Dimension[]",
        "Dimension": "1 dim_value int64, 2 dim_param string",
    }
)
