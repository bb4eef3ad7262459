"""A KMD at work: checking a kernel's metadata, and filling in its defaults."""

import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Annotated, Any, Literal, TypedDict

import msgspec
from msgspec import Meta

from umd.expr import ARRAY, BOOL, FLOAT, INT, STRING, Type
from umd.expr.errors import Fault
from umd.expr.resolver import require
from umd.files.diagnostics import Diagnostic, Place, quoted
from umd.files.documents import Strict
from umd.lazy import lazy

FieldType = Literal["bool", "int", "float", "string", "int_list"]
Int64 = Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)]

# Each field type in expressions, and for msgspec, which widens int to float and converts nothing else.
_TYPES: dict[FieldType, tuple[Type, Any]] = {
    "bool": (BOOL, bool),
    "int": (INT, Int64),
    "float": (FLOAT, Annotated[float, Meta(ge=-sys.float_info.max, le=sys.float_info.max)]),
    "string": (STRING, str),
    "int_list": (ARRAY, tuple[Int64, ...]),
}


class MetadataField(Strict):
    name: Annotated[str, Meta(pattern=r"^(?!provenance$)[A-Za-z]\w*$", description="a name that starts with a letter")]
    type: FieldType
    default_value: Any = None
    default: Any = None
    optional: bool = False
    tuning: bool = False


class MetadataSchema:
    """The fields of a KMD, with their types and defaults. Faults in them are added to `faults`."""

    def __init__(self, fields: Sequence[MetadataField], place: Place, faults: list[Diagnostic]) -> None:
        self.fields = {field.name: field for field in fields}
        self.types = {name: _TYPES[field.type][0] for name, field in self.fields.items()}
        self._required = {name for name, field in self.fields.items() if not field.optional}
        self._defaults: dict[str, Any] = {}
        for index, field in enumerate(fields):
            where, key = place / "fields" / index, "default_value" if field.default is None else "default"
            if self.fields[field.name] is not field:
                faults.append((where / "name").error(f'the field "{field.name}" is repeated'))
            elif field.default_value is not None and field.default is not None:
                faults.append(where.key("default").error('"default" is the same as "default_value"; give only one'))
            elif getattr(field, key) is not None:
                try:
                    self._defaults[field.name] = self.value(field.name, getattr(field, key))
                except Fault as fault:
                    faults.append((where / key).error(str(fault)))

    @lazy
    def _typed_dict(self) -> Any:
        types = {name: _TYPES[field.type][1] for name, field in self.fields.items()}
        return TypedDict("Metadata", types, total=False)  # type: ignore[operator]

    def values(self, written: Mapping[str, Any]) -> dict[str, Any] | None:
        """The checked values, or None if any is wrong; `value` then says why."""
        try:
            values: dict[str, Any] = msgspec.convert(written, self._typed_dict)
        except msgspec.ValidationError:
            return None
        return values if len(values) == len(written) else None

    def value(self, name: str, written: Any) -> Any:
        require(name, self.fields, "the KMD", "field")
        expected = self.fields[name].type
        with suppress(msgspec.ValidationError):
            return msgspec.convert(written, _TYPES[expected][1])
        raise Fault(f'"{name}" is of type {expected}, but {quoted(written)} is not')

    def filled(self, values: dict[str, Any]) -> dict[str, Any]:
        merged = values if len(values) == len(self.fields) else self._defaults | values
        if not merged.keys() >= self._required:
            missing = ", ".join(f'"{name}"' for name in sorted(self._required - merged.keys()))
            raise Fault(f"the metadata lacks {missing}, for which the KMD has no default")
        return merged
