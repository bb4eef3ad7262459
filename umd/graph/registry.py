"""Looking ops up, and checking a value against the field that is to hold it."""

import numbers
import operator
import reprlib
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from umd.files.errors import GraphError, did_you_mean
from umd.float32 import round_to_float32
from umd.graph.generated import ENUMS, JSON_SPELLINGS, OPS, TABLES, VALUE_ARMS
from umd.graph.spec import Attribute, Edge, Op

__all__ = ["ENUMS", "JSON_SPELLINGS", "OPS", "TABLES", "VALUE_ARMS"]

MAX_VECTOR = 1 << 16

OPS_BY_SPELLING = {spelling: op for op in OPS.values() for spelling in (op.opcode, *op.aliases)}

_ENUM_VALUES = {
    enum: {
        spelling: name
        for name, in_json in zip(names, JSON_SPELLINGS[enum], strict=True)
        for spelling in (name, in_json.upper())
    }
    for enum, names in ENUMS.items()
}
# Names that other libraries use, and that no spelling check would lead to ours.
_SYNONYMS = {
    **dict.fromkeys(("FLOAT16", "FP16", "F16"), "HALF"),
    **dict.fromkeys(("FLOAT32", "FP32", "F32"), "FLOAT"),
    **dict.fromkeys(("FLOAT64", "FP64", "F64"), "DOUBLE"),
    **dict.fromkeys(("BF16", "BFP16"), "BFLOAT16"),
    "RELU": "RELU_FWD",
}
# By `struct` format: the lowest value, and one past the highest.
_INTEGER_RANGES = {
    "b": (-(2**7), 2**7),
    "B": (0, 2**8),
    "h": (-(2**15), 2**15),
    "H": (0, 2**16),
    "i": (-(2**31), 2**31),
    "I": (0, 2**32),
    "q": (-(2**63), 2**63),
}


def require_op(name: str) -> Op:
    """The op with this opcode, in either spelling."""
    if op := OPS_BY_SPELLING.get(name):
        return op
    raise GraphError(f'"{name}" is not an op{did_you_mean(name, OPS_BY_SPELLING) or "; `ukd ops` lists them"}')


def suggest_enum_value(enum: str, word: str) -> str:
    """The end of a message that offers the value which was probably meant."""
    synonym = _SYNONYMS.get(word.upper(), "")
    return did_you_mean(synonym if synonym in ENUMS[enum] else word, ENUMS[enum])


def enum_value(enum: str, value: object) -> str:
    """The upper-case name of a value that is given in any case, by its JSON spelling, or by number."""
    if isinstance(value, str):
        if name := _ENUM_VALUES[enum].get(value.upper()):
            return name
        raise GraphError(f'"{value[:80]}" is not a {enum}{suggest_enum_value(enum, value)}')
    if type(value) is int and 0 <= value < len(ENUMS[enum]):
        return ENUMS[enum][value]
    raise _expected(f"a {enum}", value)


def integer(value: Any, code: str = "q") -> int:
    if type(value) is not int:
        if isinstance(value, numbers.Integral) and not isinstance(value, bool):
            value = operator.index(value)
        elif isinstance(value, float) and value.is_integer():
            value = int(value)
        else:
            raise _expected("an integer", value)
    low, end = _INTEGER_RANGES[code]
    if not low <= value < end:
        raise _expected(f"an integer from {low} to {end - 1}", value)
    return value  # type: ignore[no-any-return]


def integers(values: Any, code: str = "q") -> tuple[int, ...]:
    if type(values) is not list and (isinstance(values, str | Mapping) or not isinstance(values, Iterable)):
        raise _expected("a list of integers", values)
    items = tuple(values)
    if len(items) > MAX_VECTOR and code != "B":
        raise GraphError(f"the list is longer than the limit of {MAX_VECTOR}")
    low, end = _INTEGER_RANGES[code]
    for item in items:
        if type(item) is not int or not low <= item < end:
            return tuple([integer(item, code) for item in items])
    return items


def checked(field: Attribute, value: Any) -> Any:
    """The value as the model holds it. None gives the field's default."""
    if value is None:
        return field.default
    try:
        match field.kind:
            case "enum":
                return enum_value(field.enum or "", value)
            case "ints":
                return integers(value, field.code)
            case "int":
                return integer(value, field.code)
            case "string":
                return _text(value)
            case "bool":
                return _truth(value)
            case "other":
                return value if isinstance(value, bytes) else bytes(integers(value, "B"))
        if isinstance(value, bool) or not issubclass(type(value), numbers.Real):
            raise _expected("a number", value)
        return round_to_float32(value) if field.kind == "float32" else float(value)
    except (GraphError, OverflowError) as error:
        raise GraphError(f"{field.name}: {error}") from None


def refuse_unknown(given: Mapping[str, object], known: Collection[str], complaint: str) -> None:
    if unknown := given.keys() - known:
        raise GraphError(f'{complaint} "{min(unknown)}"{did_you_mean(min(unknown), known)}')


def checked_attributes(op: Op, values: Mapping[str, Any]) -> dict[str, Any]:
    """Every attribute of the op, from some of them."""
    refuse_unknown(values, op.attributes, f"{op.opcode} has no attribute")
    return {name: checked(field, values.get(name)) for name, field in op.attributes.items()}


def flatten_edge(edge: Edge, uids: Iterable[int]) -> dict[str, int]:
    """The entries that a vector of uids has among a node's inputs or outputs."""
    return {f"{edge.name}[{index}]": uid for index, uid in enumerate(uids)}


def edge_value(edge: Edge, uids: Mapping[str, int]) -> int | list[int] | None:
    """What the edge's field holds, given a node's inputs or outputs."""
    if edge.vector:
        return [uids[key] for index in range(len(uids)) if (key := f"{edge.name}[{index}]") in uids]
    return uids.get(edge.name)


def _text(value: object) -> str:
    if not isinstance(value, str) or not (value.isascii() or value.encode(errors="replace").decode() == value):
        raise _expected("a string of Unicode text", value)
    return value


def _truth(value: object) -> bool:
    if not isinstance(value, bool):
        raise _expected("true or false", value)
    return value


def _expected(description: str, value: object) -> GraphError:
    huge = isinstance(value, int) and value.bit_length() > 128
    return GraphError(f"expected {description}, found {'a huge number' if huge else reprlib.repr(value)}")
