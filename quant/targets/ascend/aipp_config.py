"""Reading an AIPP file, which is protobuf text."""

from functools import cache
from pathlib import Path
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory, text_format

from npubench.errors import InputError

_Field = descriptor_pb2.FieldDescriptorProto

_ENUMS = {
    "aipp_mode": "undefined static dynamic",
    "input_format": """UNDEFINED YUV420SP_U8 XRGB8888_U8 RGB888_U8 YUV400_U8 NC1HWC0DI_FP16 NC1HWC0DI_S8
        ARGB8888_U8 YUYV_U8 YUV422SP_U8 AYUV444_U8 RAW10 RAW12 RAW16 RAW24 RGB16 RGB20 RGB24 RGB8_IR RGB16_IR
        RGB24_IR""",
}
_SINGLE = {
    _Field.TYPE_BOOL: """crop resize padding csc_switch rbuv_swap_switch ax_swap_switch single_line_mode
        support_rotation""",
    _Field.TYPE_INT32: """related_input_rank max_src_image_size src_image_size_w src_image_size_h
        load_start_pos_w load_start_pos_h crop_size_w crop_size_h resize_output_w resize_output_h
        left_padding_size right_padding_size top_padding_size bottom_padding_size raw_rgbir_to_f16_n
        mean_chn_0 mean_chn_1 mean_chn_2 mean_chn_3""",
    _Field.TYPE_FLOAT: "padding_value cpadding_value min_chn_0 min_chn_1 min_chn_2 min_chn_3",
    _Field.TYPE_STRING: "related_input_name",
}
# ATC declares these as lists and reads their first value, so a file may give one twice.
_REPEATED = {
    _Field.TYPE_INT32: """matrix_r0c0 matrix_r0c1 matrix_r0c2 matrix_r1c0 matrix_r1c1 matrix_r1c2 matrix_r2c0
        matrix_r2c1 matrix_r2c2 input_bias_0 input_bias_1 input_bias_2 output_bias_0 output_bias_1
        output_bias_2 input_edge_idx""",
    _Field.TYPE_FLOAT: "var_reci_chn_0 var_reci_chn_1 var_reci_chn_2 var_reci_chn_3",
}


class AippSyntaxError(InputError):
    """The file is not protobuf text, or has a key that AIPP lacks."""


def read_blocks(path: Path) -> list[dict[str, Any]]:
    """The keys that each `aipp_op` block sets, with enum values by name."""
    message = _file_type()()
    try:
        # Only comments hold anything but ASCII.
        text_format.Parse(path.read_text("utf-8-sig", errors="replace"), message)
    except text_format.ParseError as error:
        raise AippSyntaxError(f"{path} is not a valid AIPP file: {error}") from error
    return [
        {field.name: _plain(field, value) for field, value in block.ListFields()} for block in message.aipp_op
    ]


def _plain(field: Any, value: Any) -> Any:
    if field.enum_type:
        return field.enum_type.values_by_number[value].name
    return value[0] if field.is_repeated else value


@cache
def _file_type() -> Any:
    file = descriptor_pb2.FileDescriptorProto(name="aipp.proto")
    block = file.message_type.add(name="aipp_op")
    for key, values in _ENUMS.items():
        enum = file.enum_type.add(name=key.title())
        for number, value in enumerate(values.split()):
            enum.value.add(name=value, number=number)
        block.field.add(name=key, number=len(block.field) + 1, type=_Field.TYPE_ENUM, type_name=enum.name)
    for label, table in ((_Field.LABEL_OPTIONAL, _SINGLE), (_Field.LABEL_REPEATED, _REPEATED)):
        for kind, keys in table.items():
            for key in keys.split():
                block.field.add(name=key, number=len(block.field) + 1, type=kind, label=label)
    file.message_type.add(name="File").field.add(
        name="aipp_op", number=1, type=_Field.TYPE_MESSAGE, type_name=".aipp_op", label=_Field.LABEL_REPEATED
    )
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("File"))
