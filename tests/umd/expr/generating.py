"""Random well-typed expressions, and values for them to read.

They are drawn from a `Random` that Hypothesis seeds: recursive strategies are a hundred times slower.
"""

import math

from tests.umd.matching.writing import matcher, node
from umd import Node, Tensor
from umd.expr import NOWHERE, VALUE, Checker
from umd.expr.tree import DEVICE_SLOT, FIRST_PATTERN_SLOT
from umd.matching.device import DeviceFacts

NODE = node("op", "pointwise", {"in_0": "$x", "in_1": "$b?"})
PRESENCE = ("present", "not_present", "value_or_default")
LOOPS = ("all", "some", "none", "map")
INTS = [0, 0, 1, 1, 2, 2, 3, 4, -1, -2, 7, 64, 2**31, 2**62, 2**63 - 1, -(2**63)]
FLOATS = [0.0, 0.5, -1.5, 2.0, 0.1, 1e308]
DTYPES = ["HALF", "FLOAT"]
LITERALS = {"bool": [True, False], "int": INTS, "float": FLOATS, "string": DTYPES, "array": [[], [1, 2], [2, 0, -3]]}
REFERENCES = {
    "bool": ["$x.packed", "$b.virtual", "$b.packed", "$kernel.flag", "$kernel.any"],
    "int": ["$x.rank", "$x.dims[0]", "$b.dims[-2]", "$x.c", "$b.numel", "$device.cu_count", "$kernel.m", "$kernel.any"],
    "float": ["$op.relu_lower_clip", "$op.elu_alpha", "$b.value_f32", "$kernel.scale", "$kernel.any"],
    "string": ["$x.dtype", "$b.dtype", "$kernel.type", "$kernel.any"],
    "array": ["$x.dims", "$b.strides", "$rest"],
}
# For each type, the operators that give it and their arguments. "T" is any one type, and a body is a loop's.
# fmt: off
FORMS = {
    "bool": [
        *((op, *["bool"] * count) for op in ("and", "or") for count in (2, 2, 3)), ("!", "bool"), ("!!", "bool"),
        ("==", "T", "T"), ("!=", "T", "T"), ("in", "T", ["T", "T"]), ("in", "number", "array"),
        *((op, "number", "number") for op in ("<", "<=", ">", ">=")), *((op, *["number"] * 3) for op in ("<", "<=")),
        ("divisible", "int", "int"), *((op, "array", "bool body") for op in ("all", "all", "some", "none")),
        ("==", "T", "T", "T"), ("because", "bool", "text"),
        ("has_layout", "tensor", "order"), ("present", "reference", "reference"), ("not_present", "reference"),
    ],
    "int": [
        *((op, *["int"] * count) for op in ("+", "*", "min", "max") for count in (2, 3, 7)),
        *((op, "array") for op in ("+", "*", "min", "max")), ("-", "int"), ("abs", "int"), ("rank", "tensor"),
        *((op, "int", "int") for op in ("-", "%", "ceil_div", "floor_div", "gcd", "pow")),
        ("at", "array", "int"), ("len", "array"), ("shape", "tensor", "int"),
    ],
    "float": [
        *((op, "float", "number") for op in ("+", "-", "*", "min", "max", "pow")), ("/", "number", "number"),
        ("+", "int", "float", "int"), ("abs", "float"), ("log2", "number"), ("rsqrt", "number"),
    ],
    "string": [],
    "array": [("map", "array", "int body")] * 2 + [(None, "int", "int"), ("slice", "array", "int"),
                                                 ("slice", "array", "int", "int"), ("range", "int", "int")],
}
# fmt: on


class Writer:
    """Writes expressions without the operators in `omitted`, and the `let` names that they read."""

    def __init__(self, random, omitted=()):
        self.random, self.omitted = random, omitted
        self.lets = {"shape": {"shape": ["$x", ["n", "c", "$rest"]]}}
        self.references = {kind: list(names) for kind, names in REFERENCES.items()}
        self.references["bool"].append("$let.shape")
        self.locals, self.functions = {}, {}
        for kind in random.sample(list(FORMS), 2):
            self.locals = {"p": "int", "t": "tensor"}
            self.lets[f"{kind}_of(p, t)"] = self.expression(kind, 1)
            self.functions[kind] = [(f"$let.{kind}_of", "int", "tensor")]
        self.locals = {}
        for index in range(random.randrange(4)):
            kind = random.choice(list(FORMS))
            self.lets[f"value{index}"] = self.expression(kind, 2)
            self.references[kind] += [f"$let.value{index}"] * 2

    def compiled(self, written, wanted=VALUE):
        faults = []
        checker = Checker(matcher(nodes=[NODE]).scope, faults)
        checker.declare_lets(self.lets, NOWHERE)
        exprs = [checker.check(each, NOWHERE, wanted) for each in written]
        assert faults == []
        return exprs

    def clause(self):
        if self.random.random() < 0.1:
            return self.lets["shape"]
        return self.expression("bool", self.random.randrange(1, 4))

    def expression(self, kind, depth, loops=0):
        choose = self.random.choice
        match kind:
            case list():
                return [self.expression(each, depth, loops) for each in kind]
            case "tensor":
                return choose(["$x", "$b"])
            case "text":
                return choose(["a reason", 'it\'s "odd" \\ \n \u00e9\U0001f600', "$$5", "$= 1"])
            case "order":
                return choose([[0, 1], [1, 0], {"map": ["$x.dims", "$_i"]}])
            case "reference":
                return choose(["$b", *choose(list(self.references.values()))])
            case "number":
                return self.expression(choose(["int", "int", "float"]), depth, loops)
        if depth <= 0 or self.random.random() < 0.1:
            return choose(choose([LITERALS[kind], self.references[kind] + self._locals_of(kind) * 4]))
        choices = [("if", *["bool", kind] * choose([1, 1, 2, 7]), kind), ("value_or_default", kind, kind)]
        choices += self.functions.get(kind, []) * 2
        op, *parameters = choose(
            [form for form in FORMS[kind] + choices if form[0] not in self.omitted and (loops < 2 or _is_flat(form))]
        )
        if op in LOOPS:
            return self._loop(op, depth - 1, loops)
        same = choose(list(FORMS))
        parameters = [same if each == "T" else [same] * 2 if each == ["T", "T"] else each for each in parameters]
        arguments = self.expression(parameters, depth - 1 - (len(parameters) > 3), loops)
        return {op: arguments} if op else arguments

    def _loop(self, op, depth, loops):
        a, b = f"a{loops}", f"b{loops}"
        first, second = (self.expression("array", depth, loops) for _ in range(2))
        items, target, names = self.random.choice([
            (first, [], {"$_": "int", "$_i": "int"}),
            (first, [a], {a: "int"}),
            ({"enumerate": [first]}, [[a, b]], {a: "int", b: "int"}),
            ({"zip": [first, second]}, [[a, b]], {a: "int", b: "int"}),
            (["$x", "$b"], [a], {a: "tensor"}),
        ])  # fmt: skip
        outer, self.locals = self.locals, self.locals | names
        body = self.expression("int" if op == "map" else "bool", depth + (not loops), loops + 1)
        self.locals = outer
        return {op: [items, body, *target]}

    def _locals_of(self, kind):
        fields = {"bool": ".packed", "int": ".dims[0]", "float": ".value_f32", "string": ".dtype", "array": ".dims"}
        read = [name + fields[kind] if type == "tensor" else name for name, type in self.locals.items()
                if type in ("tensor", kind)]  # fmt: skip
        return [name if name[0] == "$" else {"var": name} for name in read]


def _is_flat(form):
    return form[0] not in LOOPS


def random_binding(random):
    def tensor(uid):
        dims = tuple(random.choices([0, 1, 2, 2, 3, 2**40], k=random.randrange(5)))
        dense = tuple(min(math.prod(dims[axis + 1 :]), 2**62) for axis in range(len(dims)))
        strides = random.choice([dense, dense[::-1]])
        value = random.choice([None, 0.5])
        return Tensor(uid, "", random.choice(DTYPES), dims, strides, random.random() < 0.5, "Float32Value", value)

    attributes = {name: random.choice([None, 0.5, -2.0, math.inf]) for name in ("relu_lower_clip", "elu_alpha")}
    binding = [None] * FIRST_PATTERN_SLOT
    binding[DEVICE_SLOT] = DeviceFacts(cu_count=random.choice([None, 4, 304]))
    return [*binding, Node("", "pointwise", "FLOAT", {}, {}, attributes), tensor(0), random.choice([None, tensor(1)])]


def random_kernel(random):
    fields = {"flag": [True, False], "m": INTS, "scale": FLOATS, "type": DTYPES, "any": [True, 0, 1, 1.0, "HALF", None]}
    return {name: random.choice(values) for name, values in fields.items() if random.random() < 0.9}
