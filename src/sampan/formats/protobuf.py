"""Protocol Buffers messages, declared by a compact table instead of generated code.

    schema = Schema(
        {"Blob": "1 name string, 2 shape int64[], 3 order Order = ROWS"},
        enums={"Order": "ROWS, COLUMNS, BLOCKS = 7"},
    )
    blob = schema.from_bytes("Blob", data, path)

A field is its number, its name and its type, then `[]` if it is repeated or `= DEFAULT` if it has
one. A type is a scalar of proto2, a message or an enum. Repeated numbers are read packed or not.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Mapping
from typing import Any, TypeAlias

from sampan.extras import require
from sampan.untrusted import escaped

Message: TypeAlias = Any  # its class is made at run time

_FIELD = re.compile(r"(\d+) (\w+) (\w+)(\[\])?(?: = (\S+))?")
_MOST_QUOTED = 200  # characters of the parser's complaint, which may quote the file


class Schema:
    """`protobuf` is imported, and the classes are made, when a message is first needed."""

    def __init__(self, messages: Mapping[str, str], enums: Mapping[str, str] | None = None) -> None:
        self._messages, self._enums = messages, enums or {}

    def new(self, kind: str, /, **fields: Any) -> Message:
        descriptor = self._pool.FindMessageTypeByName(kind)
        return _protobuf("message_factory").GetMessageClass(descriptor)(**fields)

    def from_bytes(self, kind: str, data: bytes | memoryview, source: object) -> Message:
        """Errors name `source`. Fields that the table lacks are kept: see `unknown_numbers`."""
        message = self.new(kind)
        try:
            message.ParseFromString(data)
        except (_protobuf("message").DecodeError, UnicodeDecodeError):
            raise ValueError(
                f"{source} is truncated or corrupt, or is not a binary {kind} message"
            ) from None
        return message

    def from_text(self, kind: str, text: str, source: object) -> Message:
        """Errors name `source`. A field that the table lacks is one."""
        message, text_format = self.new(kind), _protobuf("text_format")
        try:
            text_format.Parse(text, message)
        except text_format.ParseError as error:
            raise ValueError(f"{source}{_complaint(error)}") from None
        except RecursionError:
            raise ValueError(f"{source} is nested too deeply") from None
        return message

    @functools.cached_property
    def _pool(self) -> Any:
        file = _protobuf("descriptor_pb2").FileDescriptorProto(name="table.proto")
        for name, values in self._enums.items():
            # Values belong to the scope around their enum, so each enum gets a scope of its own.
            enum = file.message_type.add(name=name).enum_type.add(name=name)
            number = -1
            for entry in _entries(values):
                label, _, given = entry.partition(" = ")
                number = int(given) if given else number + 1
                enum.value.add(name=label, number=number)
        for name, fields in self._messages.items():
            message = file.message_type.add(name=name)
            for entry in _entries(fields):
                self._declare(message.field.add(), entry)
        pool = _protobuf("descriptor_pool").DescriptorPool()
        pool.Add(file)
        return pool

    def _declare(self, field: Any, entry: str) -> None:
        if not (match := _FIELD.fullmatch(entry)):
            raise ValueError(f"{entry!r} is not 'NUMBER NAME TYPE', with '[]' or ' = DEFAULT'")
        number, field.name, kind, is_repeated, default = match.groups()
        field.number = int(number)
        field.label = field.LABEL_REPEATED if is_repeated else field.LABEL_OPTIONAL
        if kind in self._messages:
            field.type, field.type_name = field.TYPE_MESSAGE, f".{kind}"
        elif kind in self._enums:
            field.type, field.type_name = field.TYPE_ENUM, f".{kind}.{kind}"
        else:
            field.type = field.Type.Value(f"TYPE_{kind.upper()}")
            if is_repeated and kind in ("float", "double"):
                field.options.packed = True
        if default:
            field.default_value = default


def enum_name(message: Message, field: str) -> str:
    """The name of the value that an enum field holds."""
    values = message.DESCRIPTOR.fields_by_name[field].enum_type.values_by_number
    return str(values[getattr(message, field)].name)


def unknown_numbers(message: Message) -> list[int]:
    """The numbers of a message's own fields that the table lacks, or whose value does not fit."""
    return sorted({x.field_number for x in _protobuf("unknown_fields").UnknownFieldSet(message)})


def _entries(table: str) -> list[str]:
    return [" ".join(entry.split()) for entry in table.split(",") if entry.strip()]


def _complaint(error: Any) -> str:
    """Without the copy of the line, which can be the whole file, and safe for a terminal."""
    reason = re.sub(r"^\d+:\d+ : ('.*': )?", "", str(error), flags=re.DOTALL)[:_MOST_QUOTED]
    line = f", line {error.GetLine()}" if error.GetLine() else ""
    return f"{line}: {escaped(reason)}"


def _protobuf(module: str) -> Any:
    return require(f"google.protobuf.{module}", "onnx", "Reading this file")
