"""A recipe of two launches over one workspace, with every kind of argument."""

from pathlib import Path

import numpy as np

from ingestor.recipe import Launch, Pointer, Recipe, RuntimeScalar, Scalar, Source, Workspace
from umd.graph import GraphBuilder

SOURCE = Path(__file__).with_suffix(".hip")
X, SCALE, Y = 0, 1, 2


class DlpackOnly:
    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


def scaling_recipe(count=8, stride=1, in_place=False, names=("x", "y"), alignment=16, tag=0):
    """x and y are 1 by `count`. Recipes with different tags have different binaries."""
    builder = GraphBuilder()
    layout = {"strides": (count * stride, stride), "alignment": alignment}
    x = builder.tensor(names[0], (1, count), **layout)
    scale = builder.tensor("scale", (1,), is_runtime_pass_by_value=True)
    builder.output(builder.pointwise("MUL", x, scale), names[1], **layout)
    step, staged = Scalar("stride", "i32", stride), Workspace("staged")
    arguments = {
        "stage": (staged, Pointer("x", X), step, Scalar("count", "u32", count), RuntimeScalar("scale", "f32", SCALE)),
        "finish": (
            *(Pointer("y", Y), staged, Pointer("bias", None)),
            *(Scalar("offsets", "i32", (0, 10, -20)), step, Scalar("count", "i64", count)),
        ),
    }
    grid = (-(-count // 64), 1, 1)
    launches = tuple(
        Launch(Source(SOURCE, entry, (("TAG", tag),)), grid, (64, 1, 1), 0, arguments[entry])
        for entry in (arguments if count else ())
    )
    pairs = frozenset({(Y, X)} if in_place else ())
    return Recipe("test:scale", "two_steps", builder.build(), launches, 4 * count, pairs)


def scaled(x, scale):
    x = np.asarray(x)
    return x * scale + np.resize([0, 10, -20], x.shape)
