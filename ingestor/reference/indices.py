"""Inputs that hold lengths, offsets or indices."""

import numpy as np

from ingestor.reference.evaluation import Array, Malformed, Tensors


def require_index_types(tensors: Tensors, *edges: str) -> None:
    for edge in edges:
        if edge in tensors and tensors[edge].dtype not in ("INT32", "INT64"):
            raise Malformed(f"{edge} holds indices, but its type is {tensors[edge].dtype}")


def whole_numbers(edge: str, values: Array, most: float) -> Array:
    """The values of an index tensor, flat. Raises `Malformed` unless each is from 0 to `most`."""
    if (wrong := values[~((values >= 0) & (values <= most) & (values == np.rint(values)))]).size:
        raise Malformed(f"{edge} gives {wrong[0]:g}, where a whole number from 0 to {most:g} is needed")
    return values.astype(np.int64).ravel()


def random_cuts(random: np.random.Generator, groups: int, rows: int) -> Array:
    """The first row of each of some groups that share these rows. One group is empty if there are three."""
    starts = random.integers(0, rows, groups, endpoint=True)
    starts[:1] = 0
    starts[2:3] = starts[1:2]
    return np.sort(starts)
