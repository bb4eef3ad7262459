"""Small convolutions that reach each path of the kernels, for the cpu back end and for a GPU."""

import math
from collections import Counter
from dataclasses import dataclass, field

from ingestor.trial import Harness, TrialProblem
from umd.graph import Graph, GraphBuilder

LAST = "channels_last"
PORTABLE_FAMILIES = {"direct", "depthwise", "gemm", "winograd"}
NVIDIA_FAMILIES = {"mma", "mma_tf32", "patch", "patch_tf32", "wgmma"}
NVIDIA_FAMILIES |= {family + kind for family in ("sliced", "band", "streamed") for kind in ("", "_tf32")}
# Most of their kernels need larger problems, and so have their turns in copy_engine.py.
TMA_FAMILIES = {"tma", "tma_tf32"}


@dataclass(frozen=True)
class Case:
    """A layout is a name, or strides. `bias` is "channel", "full" or dims; `relu` holds its attributes."""

    x: tuple[int, ...]
    w: tuple[int, ...]
    dtype: str = "FLOAT"
    layout: str | tuple[int, ...] = "contiguous"
    w_layout: str | tuple[int, ...] | None = None
    y_layout: str | tuple[int, ...] | None = None
    conv: dict = field(default_factory=dict)
    bias: str | tuple[int, ...] | None = "channel"
    bias_first: bool = False
    relu: dict | None = field(default_factory=dict)
    alignment: int = 16
    result_dtype: str | None = None

    def graph(self) -> Graph:
        builder = GraphBuilder(dtype=self.dtype)
        named = self.layout if isinstance(self.layout, str) else "contiguous"
        x = builder.tensor("x", self.x, **self._stored(self.layout))
        w = builder.tensor("w", self.w, **self._stored(self.w_layout or named))
        y = builder.conv(x, w, **self.conv)
        if self.bias is not None:
            dims = {"channel": (1, y.dims[1], *[1] * (y.rank - 2)), "full": y.dims}.get(self.bias, self.bias)
            layout = named if self.bias == "full" else "contiguous"
            bias = builder.tensor("bias", dims, self.result_dtype, **self._stored(layout))
            y = builder.add(bias, y) if self.bias_first else builder.add(y, bias)
        if self.relu is not None:
            y = builder.relu(y, **self.relu)
        builder.output(y, "y", self.result_dtype, **self._stored(self.y_layout or named))
        return builder.build()

    def _stored(self, layout):
        return {"layout" if isinstance(layout, str) else "strides": layout, "alignment": self.alignment}


SAME = {"padding": 1}
HALVED = {"padding": 1, "stride": 2}
LEAKY = {"lower_clip": -0.5, "upper_clip": 2.0, "slope": 0.25}
ODD_2D = {"padding": (2, 0), "post_padding": (1, 3), "stride": (2, 1), "dilation": (1, 2), "mode": "CONVOLUTION"}
ODD_SAME = {"padding": (0, 3), "post_padding": 1, "dilation": (1, 2), "mode": "CONVOLUTION"}
ODD_3D = {"padding": (1, 0, 2), "post_padding": (0, 1, 1), "stride": (1, 2, 1), "dilation": (2, 1, 1)}

CASES = {
    "3x3": Case((2, 36, 9, 6), (70, 36, 3, 3), conv=SAME),
    "3x3 last": Case((2, 32, 5, 7), (36, 32, 3, 3), layout=LAST, conv=SAME, bias="full", relu=LEAKY),
    "3x3 groups flipped": Case(
        (1, 34, 7, 8), (10, 17, 3, 3), conv={"padding": (0, 2), "post_padding": 1, "mode": "CONVOLUTION"}, relu=None
    ),
    "1x1": Case((3, 264, 6, 8), (40, 264, 1, 1), bias="full", bias_first=True),
    "1x1 odd": Case((3, 37, 7, 7), (33, 37, 1, 1), bias=(7,), relu={"upper_clip": math.inf}),
    "1x1 strided last": Case((2, 40, 7, 7), (24, 40, 1, 1), layout=LAST, conv={"stride": 2}, bias=None),
    "stem": Case((1, 3, 19, 18), (16, 3, 7, 7), conv={"padding": 3, "stride": 2}),
    "1-D": Case((2, 6, 45), (9, 2, 5), conv={"padding": 3, "post_padding": 0, "dilation": 2}, bias=(2, 1, 1)),
    "3-D last": Case((2, 8, 4, 5, 4), (12, 4, 2, 3, 2), layout=LAST, conv=ODD_3D),
    "views": Case((2, 18, 6, 5), (7, 18, 3, 2), "FLOAT", (1500, 80, 2, 14), LAST, (700, 90, 13, 2), ODD_2D),
    "unaligned": Case((2, 16, 4, 4), (8, 16, 3, 3), layout=LAST, conv=SAME, alignment=4),
    "half 3x3 last": Case((1, 128, 5, 7), (40, 128, 3, 3), "HALF", LAST, conv=SAME),
    "half 1x1 last": Case((2, 24, 9, 9), (72, 24, 1, 1), "HALF", LAST, bias="full", relu=LEAKY),
    "half stem last": Case((1, 3, 13, 12), (18, 3, 5, 5), "HALF", LAST, conv={"padding": 2, "stride": 2}),
    "half groups last": Case((2, 12, 6, 5), (10, 6, 3, 2), "HALF", LAST, conv=ODD_2D, bias=None, relu=None),
    "half to float": Case((1, 16, 4, 6), (8, 16, 1, 1), "HALF", result_dtype="FLOAT"),
    "bfloat16 3x3": Case((2, 20, 6, 6), (33, 20, 3, 3), "BFLOAT16", conv=SAME),
    "bfloat16 3-D last": Case((1, 16, 4, 5, 4), (16, 16, 2, 3, 2), "BFLOAT16", LAST, conv=ODD_3D),
    "bfloat16 unaligned": Case((1, 16, 5, 5), (16, 16, 1, 1), "BFLOAT16", LAST, alignment=2),
    "groups of 4": Case((3, 80, 5, 6), (80, 4, 3, 3), "HALF", LAST, conv=SAME),
    "groups of 24": Case((3, 72, 7, 7), (72, 24, 3, 3), "BFLOAT16", LAST, conv=HALVED, bias="full"),
    "float groups": Case((1, 24, 10, 35), (48, 8, 3, 3), layout=LAST, conv=SAME),
    "odd groups": Case((2, 12, 7, 6), (16, 3, 3, 2), "HALF", LAST, "contiguous", conv=ODD_2D, alignment=2),
    "stem to last": Case((1, 3, 11, 70), (40, 3, 7, 7), "HALF", y_layout=LAST, conv={"padding": 3, "stride": 2}),
    "grey stem": Case((2, 1, 16, 12), (20, 1, 4, 4), layout=LAST, conv={"stride": 4, "mode": "CONVOLUTION"}),
    "depthwise": Case((2, 5, 11, 12), (5, 1, 3, 3), conv=SAME),
    "depthwise strided": Case((2, 3, 13, 14), (3, 1, 5, 5), conv={"padding": 2, "stride": 2}, bias="full"),
    "depthwise doubled": Case((1, 3, 7, 9), (6, 1, 3, 2), conv=ODD_2D, relu=LEAKY),
    "depthwise last": Case((2, 8, 9, 10), (8, 1, 3, 3), layout=LAST, conv=SAME),
    "depthwise half": Case((1, 3, 6, 16), (3, 1, 3, 3), "HALF", conv=SAME),
    "depthwise half last": Case((1, 16, 7, 9), (16, 1, 3, 3), "HALF", LAST, conv={"padding": 1, "stride": 2}),
    "depthwise slabs": Case((2, 116, 5, 6), (116, 1, 5, 5), "HALF", LAST, conv={"padding": 2}, bias="full"),
    "depthwise 7x7 last": Case((1, 6, 7, 8), (6, 1, 7, 7), "BFLOAT16", LAST, conv={"padding": 3}),
    "depthwise doubled last": Case((1, 4, 7, 6), (8, 1, 3, 2), "HALF", LAST, y_layout="contiguous", conv=ODD_2D),
    "depthwise 1-D": Case((2, 4, 36), (4, 1, 4), conv={"padding": 3, "post_padding": 0}, alignment=4),
    "depthwise 3-D": Case((1, 4, 4, 5, 4), (4, 1, 2, 3, 2), layout=LAST, conv=ODD_3D | {"mode": "CONVOLUTION"}),
    "long sum": Case((1, 520, 3, 3), (20, 520, 1, 1), relu=None),
    "band groups last": Case((2, 104, 4, 5), (14, 52, 2, 3), layout=LAST, conv=ODD_SAME, bias="full"),
    "long sum last": Case((1, 276, 3, 3), (20, 276, 1, 1), layout=LAST, bias="full"),
    "half short sum last": Case((3, 8, 23, 23), (68, 8, 1, 1), "HALF", LAST, bias="full"),
    "few channels last": Case((2, 8, 19), (28, 4, 3), layout=LAST, conv=SAME),
    "half few channels last": Case((2, 40, 7, 6), (16, 40, 1, 1), "HALF", LAST),
    "half one pixel": Case((1, 520, 1, 1), (12, 520, 1, 1), "HALF"),
    "half long sum": Case((1, 1032, 3, 3), (136, 1032, 1, 1), "HALF", LAST),
}

# The last image of x and of y lies more than 2**31 elements in. Each is given with the families that it is for.
FAR = (2**30 + 8, 1, 48, 16)
FAR_64 = (2**30 + 8, 1, 64, 64)
FAR_CASES = [
    (Case((3, 16, 3, 3), (16, 16, 3, 3), "HALF", FAR, LAST, FAR, SAME), {"direct", "gemm", "winograd", "mma", "patch"}),
    (
        Case((3, 64, 2, 1), (16, 64, 3, 1), "HALF", FAR_64, LAST, FAR, {"padding": (1, 0)}),
        {"sliced", "band", "streamed"},
    ),
    (Case((3, 16, 3, 3), (16, 1, 3, 3), "HALF", FAR, LAST, FAR, SAME), {"depthwise"}),
]


def share_out(library, device, turns, most_families=None):
    """Pairs each case's name with up to `turns` kernels of each family, choosing those that have had the fewest.

    A case keeps to the `most_families` that apply to the fewest cases, since it was likely written for those.
    Every kernel that applies to any case gets at least one turn.
    """
    offers = {name: library.select(case.graph(), device=device).candidates for name, case in CASES.items()}
    offers = {
        name: [each for each in own if each.metadata["family"] not in TMA_FAMILIES] for name, own in offers.items()
    }
    used, pairs = Counter(), []
    reach = Counter(family for own in offers.values() for family in {each.metadata["family"] for each in own})
    for name, candidates in offers.items():
        rarest = sorted({each.metadata["family"] for each in candidates}, key=lambda family: (reach[family], family))
        candidates = [each for each in candidates if each.metadata["family"] in rarest[:most_families]]
        families = Counter()
        for candidate in sorted(candidates, key=lambda each: (used[each.id], each.kernel)):
            families[candidate.metadata["family"]] += 1
            if families[candidate.metadata["family"]] <= turns:
                used[candidate.id] += 1
                pairs.append((name, candidate))
    unused = {each.id: (name, each) for name, offer in offers.items() for each in offer if not used[each.id]}
    return [*pairs, *unused.values()]


def kernel_ids(library, families):
    kernels = [kernel for pack in library.engine("ukd:conv_fwd").packs for kernel in pack.kernels]
    return {kernel.id for kernel in kernels if kernel.metadata["family"] in families}


def assert_right(candidate, device, **options):
    """Runs a kernel on poisoned outputs between guard bands, and gives its result."""
    recipe = candidate.recipe()
    harness = Harness(TrialProblem.prepare(recipe.graph, **options), device)
    outcome = harness.check(recipe)
    assert outcome.status == "verified", f"{candidate.kernel}: {outcome.message}"
    return harness.outputs()[recipe.graph.outputs[0].uid]


def one_of_each_family(library, graph, device):
    candidates = library.select(graph, device=device).candidates
    return {candidate.metadata["family"]: candidate for candidate in reversed(candidates)}


def shared_graphs(folder):
    paths = [*folder.glob("graphs/conv*.json"), folder / "graphs" / "sample_conv_fwd.json"]
    return [Graph.load(path) for path in sorted(paths)]
