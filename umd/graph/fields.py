"""The fields and attributes that expressions can read, and the core expression that reads each one."""

from umd.expr.operators import call
from umd.expr.tree import Expr, constant, make
from umd.expr.types import ANY, ARRAY, BOOL, FLOAT, INT, STRING, Type
from umd.graph.spec import Attribute

TENSOR_FIELDS = {
    **dict.fromkeys(("uid", "rank", "numel", "span", "element_bytes", "alignment"), INT),
    **dict.fromkeys(("dims", "strides", "stride_order"), ARRAY),
    **dict.fromkeys(("packed", "virtual", "is_runtime_pass_by_value", "ragged", "present"), BOOL),
    "dtype": STRING,
    "value_f32": FLOAT,
}
ATTRIBUTE_TYPES = {
    "bool": BOOL, "int": INT, "float32": FLOAT, "float64": FLOAT, "enum": STRING, "string": STRING, "ints": ARRAY
}  # fmt: skip
FLAVORS = {"dtype": "DataType", "compute_data_type": "DataType", "value_f32": "float32", "stride_order": "stride_order"}


def read_field(owner: Expr, name: str, type: Type) -> Expr:
    value = make("field", type, owner, value=name, flavor=FLAVORS.get(name))
    if name == "arch":  # "gfx942:sramecc+:xnack-" would equal nothing that an author writes
        return make("before", STRING, value, constant(":"))
    may_pass_64_bits = name in ("numel", "span", "flops", "logical_bytes", "side_bytes", "side_span")
    return make("as_whole", INT, value) if may_pass_64_bits else value


def read_tensor_field(tensor: Expr, name: str) -> Expr:
    if name in ("present", "rank"):
        return call(name, TENSOR_FIELDS[name], tensor)
    return read_field(tensor, name, TENSOR_FIELDS[name])


def read_attribute(node: Expr, attribute: Attribute) -> Expr:
    flavor = "float32" if attribute.kind == "float32" else attribute.enum
    attributes = make("field", ANY, node, value="attributes")
    return make("entry", ATTRIBUTE_TYPES[attribute.kind], attributes, value=attribute.name, flavor=flavor)
