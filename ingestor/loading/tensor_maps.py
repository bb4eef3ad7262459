"""A tensor map's formulas, and what NVIDIA's copy engine asks of their values."""

from collections.abc import Iterator
from typing import NamedTuple

from ingestor.loading.formats import TensorMapArgument
from ingestor.loading.limits import Limits, escaped
from umd.expr import ARRAY, BOOL, INT, Checker, Expr
from umd.expr.tree import constant, make
from umd.files.diagnostics import Place
from umd.graph.fields import read_tensor_field


class MapFormulas(NamedTuple):
    """The fields of `recipe.MapLayout`, in its order."""

    dims: Expr
    strides: Expr
    box: Expr
    steps: Expr
    lower_corner: Expr
    upper_corner: Expr
    element_bytes: Expr
    swizzle: Expr
    round_to_tf32: Expr
    im2col: Expr


def map_formulas(
    written: TensorMapArgument, tensor: Expr, place: Place, checker: Checker, limits: Limits
) -> MapFormulas:
    """Checks the formulas, and adds the limits that the driver's encoding functions document."""

    def array(key: str) -> Expr:
        value = getattr(written, key)
        return constant(()) if value is None else make("let", ARRAY, checker.check(value, place / key, ARRAY))

    im2col = written.lower_corner is not None
    if im2col != (written.upper_corner is not None):
        checker.refuse(place, '"lower_corner" and "upper_corner" come together')
    formulas = MapFormulas._make(
        [
            *map(array, MapFormulas._fields[:6]),
            read_tensor_field(tensor, "element_bytes"),
            checker.check(written.swizzle, place / "swizzle", INT),
            checker.check(written.round_to_tf32, place / "round_to_tf32", BOOL),
            constant(im2col),
        ]
    )
    rules = [*_rules(formulas, tensor)]
    if formulas.strides.args[0].type == ARRAY:
        aligned = checker.check({"all": [written.strides, {"divisible": ["$_", 16]}]}, place / "strides", BOOL)
        rules.append((aligned, "strides that 16 divides", formulas.strides))
    for test, need, found in rules:
        limits.add(test, f'the tensor map "{escaped(written.name)}" needs {need}, not {{}}', (found,), place)
    return formulas


def _rules(formulas: MapFormulas, tensor: Expr) -> Iterator[tuple[Expr, str, Expr]]:
    """Each test, with what it asks for and the value that it reads."""
    im2col, rank = formulas.im2col.value, _length(formulas.dims)
    alignment = read_tensor_field(tensor, "alignment")
    yield make("divisible", BOOL, alignment, constant(16)), "an alignment that 16 divides", alignment
    fewest = 3 if im2col else 1
    yield make("<=", BOOL, constant(fewest), rank, constant(5)), f"{fewest} to 5 dims", formulas.dims
    yield _ranged(formulas.dims, 1, 2**32), "dims from 1 to 2^32", formulas.dims
    yield _has(formulas.strides, rank, -1), "a stride for each dim but the first", formulas.strides
    yield _ranged(formulas.strides, 1, 2**40 - 1), "strides above 0 and below 2^40", formulas.strides
    yield _has(formulas.steps, rank), "a step for each dim", formulas.steps
    yield _ranged(formulas.steps, 1, 8), "steps from 1 to 8", formulas.steps

    box, row = formulas.box, make("at", INT, formulas.box, constant(0))
    if im2col:
        fits = make("and", BOOL, _has(box, constant(2)), _ranged(box, 1, 1024), make("<=", BOOL, row, constant(256)))
        yield fits, "a box of 1 to 256 channels by 1 to 1,024 pixels", box
        for corner in (formulas.lower_corner, formulas.upper_corner):
            yield _has(corner, rank, -2), "corners with two numbers fewer than its dims", corner
            for axes, end in enumerate((2**15, 2**7, 2**4), 1):
                test = make("if", BOOL, _has(corner, constant(axes)), _ranged(corner, -end, end - 1), constant(True))
                yield test, f"corners from {-end} to {end - 1}", corner
    else:
        yield make("and", BOOL, _has(box, rank), _ranged(box, 1, 256)), "a box of 1 to 256 along each dim", box
    row_bytes = make("*", INT, row, formulas.element_bytes)
    yield make("divisible", BOOL, row_bytes, constant(16)), "a box whose row has a multiple of 16 bytes", row_bytes
    swizzle = formulas.swizzle
    yield make("in", BOOL, swizzle, constant((0, 32, 64, 128))), "a swizzle of 0, 32, 64 or 128", swizzle
    fits = make("or", BOOL, make("==", BOOL, swizzle, constant(0)), make("<=", BOOL, row_bytes, swizzle))
    yield fits, "a box whose row has no more bytes than its swizzle", row_bytes
    dtype = read_tensor_field(tensor, "dtype")
    is_float = make("if", BOOL, formulas.round_to_tf32, make("==", BOOL, dtype, constant("FLOAT")), constant(True))
    yield is_float, "FLOAT to round to TF32", dtype


def _length(array: Expr) -> Expr:
    return make("length", INT, array)


def _has(array: Expr, count: Expr, more: int = 0) -> Expr:
    return make("==", BOOL, _length(array), make("+", INT, count, constant(more)))


def _ranged(array: Expr, low: int, high: int) -> Expr:
    least, most = (
        make("value_or_default", INT, make(op, INT, array), constant(low)) for op in ("reduce_min", "reduce_max")
    )
    return make("and", BOOL, make("<=", BOOL, constant(low), least), make("<=", BOOL, most, constant(high)))
