"""Types. A type is the set of Python classes that a known value may have, and unknown is None."""


class TensorValue:
    """A stand-in for the class of a graph's tensors, which have `dims`, `strides` and `has_layout`."""


class NodeValue:
    """A stand-in for the class of a graph's nodes, which have `attributes`."""


Type = frozenset[type]
BOOL: Type = frozenset({bool})
INT: Type = frozenset({int})
FLOAT: Type = frozenset({float})
STRING: Type = frozenset({str})
ARRAY: Type = frozenset({tuple})
TENSOR: Type = frozenset({TensorValue})
NODE: Type = frozenset({NodeValue})
NUMBER = INT | FLOAT
SCALAR = BOOL | NUMBER | STRING
VALUE = SCALAR | ARRAY
ANY = VALUE | TENSOR | NODE
# A written list of anything but Ints. The checker puts its items in place, so no back end meets one.
LIST: Type = frozenset({list})

_TYPE_NAMES = {
    ANY: "anything", VALUE | TENSOR: "a value or Tensor", VALUE: "a scalar or IntArray", SCALAR: "a scalar",
    NUMBER: "a number", BOOL: "Bool", INT: "Int", FLOAT: "Float", STRING: "a string", ARRAY: "IntArray",
    TENSOR: "Tensor", NODE: "a node", LIST: "a list for a loop or for `in`",
}  # fmt: skip


def type_name(type: Type) -> str:
    parts = (name for part, name in _TYPE_NAMES.items() if len(part) == 1 and part <= type)
    return _TYPE_NAMES.get(type) or " or ".join(parts)


def class_of(value: object) -> type:
    """The class by which types know this value."""
    if hasattr(value, "has_layout"):
        return TensorValue
    return NodeValue if hasattr(value, "attributes") else type(value)


def is_closed(type: Type) -> bool:
    """Whether any two values of the type can be compared. A `$kernel` field with no KMD has an open type."""
    return len(type) == 1 or type == NUMBER
