"""A KMD at work: checking a kernel's metadata, and filling in its defaults."""

import math
from collections.abc import Mapping
from typing import Any

from ingestor.loading.formats import FieldType, Kmd
from umd.diagnostics import Diagnostic, Place, quoted
from umd.expr import ARRAY, BOOL, FLOAT, INT, STRING, Type
from umd.expr.operators import MAX_INT, MIN_INT
from umd.expr.scope import Fault, require

_TYPES: dict[FieldType, Type] = {"bool": BOOL, "int": INT, "float": FLOAT, "string": STRING, "int_list": ARRAY}


class MetadataSchema:
    def __init__(self, kmd: Kmd, place: Place, faults: list[Diagnostic]) -> None:
        self.fields = {field.name: field for field in kmd.fields}
        self.types = {name: _TYPES[field.type] for name, field in self.fields.items()}
        self._required = {name for name, field in self.fields.items() if not field.optional}
        self._defaults: dict[str, Any] = {}
        for index, field in enumerate(kmd.fields):
            where = place / "fields" / index
            if self.fields[field.name] is not field:
                faults.append((where / "name").error(f'the field "{field.name}" is repeated'))
            elif field.default_value is not None and field.default is not None:
                faults.append(
                    where.key("default").error('"default" is another name for "default_value"; give only one')
                )
            elif (key := "default_value" if field.default is None else "default") and getattr(field, key) is not None:
                try:
                    self._defaults[field.name] = self.value(field.name, getattr(field, key))
                except Fault as fault:
                    faults.append((where / key).error(str(fault)))

    def value(self, name: str, written: Any) -> Any:
        """Only int widens to float."""
        if name not in self.fields:
            require(name, self.fields, "the KMD", "field")
        expected = self.fields[name].type
        match expected:
            case "int" if _is_int(written):
                return written
            case "string" | "bool" if type(written) in self.types[name]:
                return written
            case "float" if _is_int(written) or (type(written) is float and not math.isnan(written)):
                return float(written)
            case "int_list" if isinstance(written, list | tuple) and all(map(_is_int, written)):
                return tuple(written)
        raise Fault(f'"{name}" is of type {expected}, but {quoted(written)} is not')

    def filled(self, values: Mapping[str, Any]) -> dict[str, Any]:
        """Checked values with the defaults, in the KMD's order."""
        merged = {**self._defaults, **values}
        if not merged.keys() >= self._required:
            missing = ", ".join(f'"{name}"' for name in sorted(self._required - merged.keys()))
            raise Fault(f"the metadata lacks {missing}, for which the KMD has no default")
        return {name: merged[name] for name in self.fields if name in merged}


def _is_int(value: Any) -> bool:
    return type(value) is int and MIN_INT <= value <= MAX_INT
