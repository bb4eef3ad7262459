"""The FlatBuffer tables of model files, by slot number. The reader trusts no offset and no length."""

import struct
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from uhd.errors import ModelError

_OFFSET = struct.Struct("<I")
_VTABLE_OFFSET = struct.Struct("<i")
_SLOT = struct.Struct("<H")

# A NumPy scalar or array, a string, or a list of strings or of tables.
Fields = Mapping[int, Any]


class Buffer:
    def __init__(self, data: bytes, identifier: bytes) -> None:
        if data[4:8] != identifier:
            raise ModelError(f"not a model of this kind: its identifier is not {identifier.decode()}")
        self.data = data
        # Tables may share vectors, so a small file could otherwise stand for a huge model.
        self.unread = 4 * len(data)

    def root(self) -> "BufferTable":
        return BufferTable(self, self.unpack(_OFFSET, 0))

    def unpack(self, layout: struct.Struct, position: int) -> Any:
        if not 0 <= position <= len(self.data) - layout.size:
            raise ModelError("the file is cut short or corrupt")
        return layout.unpack_from(self.data, position)[0]

    def vector(self, start: int, dtype: str) -> NDArray[Any]:
        try:
            vector = np.frombuffer(self.data, dtype, self.unpack(_OFFSET, start), start + 4)
        except ValueError:
            raise ModelError("the file is cut short or corrupt") from None
        self.unread -= vector.nbytes
        if self.unread < 0:
            raise ModelError("the file claims more data than it holds")
        return vector


class BufferTable:
    def __init__(self, buffer: Buffer, position: int) -> None:
        self._buffer = buffer
        self._position = position
        self._vtable = position - buffer.unpack(_VTABLE_OFFSET, position)
        self._slots = buffer.unpack(_SLOT, self._vtable) // 2 - 2

    def scalar(self, slot: int, code: str, default: Any = 0) -> Any:
        """The number in a slot. `code` is a format character of `struct`."""
        field = self._field(slot)
        return self._buffer.unpack(struct.Struct(f"<{code}"), field) if field else default

    def vector(self, slot: int, dtype: str) -> NDArray[Any]:
        start = self._target(slot)
        return self._buffer.vector(start, dtype) if start else np.empty(0, dtype)

    def text(self, slot: int) -> str:
        return self.vector(slot, "u1").tobytes().decode(errors="replace")

    def table(self, slot: int) -> "BufferTable | None":
        start = self._target(slot)
        return BufferTable(self._buffer, start) if start else None

    def tables(self, slot: int, most: int, what: str) -> list["BufferTable"]:
        offsets, start = self.vector(slot, "<u4"), self._target(slot) + 4
        if len(offsets) > most:
            raise ModelError(f"the model has {len(offsets):,} {what}; the limit is {most:,}")
        return [BufferTable(self._buffer, start + 4 * index + offset) for index, offset in enumerate(offsets.tolist())]

    def _field(self, slot: int) -> int:
        offset = self._buffer.unpack(_SLOT, self._vtable + 4 + 2 * slot) if slot < self._slots else 0
        return offset and self._position + offset

    def _target(self, slot: int) -> int:
        field = self._field(slot)
        return field and field + self._buffer.unpack(_OFFSET, field)


def finite(values: ArrayLike, what: str) -> NDArray[Any]:
    if not np.isfinite(array := np.asarray(values)).all():
        raise ModelError(f"{what} is not finite")
    return array


def check_features(positions: list[int], count: int, what: str) -> list[int]:
    if not all(0 <= position < count for position in positions):
        raise ModelError(f"{what} reads a feature outside the {count} that the model has")
    return positions


def build(root: Fields, identifier: bytes) -> bytes:
    import flatbuffers

    builder = flatbuffers.Builder()
    builder.Finish(_write(builder, root), identifier)
    return bytes(builder.Output())


def _write(builder: Any, value: Fields | NDArray[Any] | list[Any] | str) -> Any:
    if isinstance(value, str):
        return builder.CreateString(value)
    if isinstance(value, np.ndarray):
        return builder.CreateNumpyVector(value)
    if isinstance(value, list):
        items = [_write(builder, item) for item in value]
        builder.StartVector(4, len(items), 4)
        for item in reversed(items):
            builder.PrependUOffsetTRelative(item)
        return builder.EndVector()
    children = {slot: _write(builder, item) for slot, item in value.items() if not isinstance(item, np.generic)}
    builder.StartObject(max(value) + 1)
    for slot, item in value.items():
        if slot in children:
            builder.PrependUOffsetTRelativeSlot(slot, children[slot], 0)
        else:
            getattr(builder, f"Prepend{item.dtype.name.capitalize()}Slot")(slot, item.item(), None)
    return builder.EndObject()
