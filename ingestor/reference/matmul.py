"""Matrix multiplication, and the bound on the error of any sum of products."""

from collections.abc import Callable

import numpy as np

from ingestor.reference.arithmetic import sum_rounding
from ingestor.reference.evaluation import Array, Estimate, Tensors, output_dims, reference
from ingestor.reference.tf32 import is_tf32_allowed, tf32_error
from umd.graph import Node


@reference("matmul")
def matmul(node: Node, tensors: Tensors, a: Estimate, b: Estimate) -> dict[str, Estimate]:
    output_dims(node, tensors)
    return {"c": sum_of_products(np.matmul, a, b, terms=a.values.shape[-1])}


def sum_of_products(product: Callable[[Array, Array], Array], a: Estimate, b: Estimate, terms: int) -> Estimate:
    """`product(a, b)`, each of whose elements is a sum of `terms` products."""
    rounding = sum_rounding(terms)
    values = product(a.values, b.values)
    size_a, size_b = np.abs(a.values, dtype=np.float32), np.abs(b.values, dtype=np.float32)
    if b.is_exact:
        error = product(size_a * rounding + a.error, size_b)
    else:
        reach_b = size_b + b.error
        error = product(size_a * rounding + a.error, reach_b) + product(size_a, reach_b - size_b)
    if is_tf32_allowed.get():
        error = error + tf32_error(product, a, b, values, error / rounding, terms)
    return Estimate(values, error)
