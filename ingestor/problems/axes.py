"""Which axes of a graph's tensors go together, so that a change to some dims carries over to the rest."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from itertools import chain, permutations, product
from math import prod

from umd.files.diagnostics import quoted
from umd.files.errors import GraphError
from umd.graph import Graph
from umd.graph.layout import Ints
from umd.graph.shapes import RULES, attention, block_scale, delta_rule, norms, resampling
from umd.graph.shapes.common import EdgeDims, broadcast, require_dims
from umd.graph.structure import Node

# A tensor's uid, and the number of one of its axes.
Axis = tuple[int, int]
Dims = dict[int, list[int]]

# A letter for each of an edge's first axes. Axes of a node with one letter go together, and "-" goes with none.
_CONVOLUTION = {"x dx": "nc", "w dw": "kf", "y dy": "nk"}
_ATTENTION = {
    "q dq": "bhsd",
    "k dk": "bgtd",
    "v dv": "bgte",
    "o do": "bhse",
    "stats max sum_exp": "bhs",
    "rng_dump": "bhst",
    "sink_token": "-h",
    "page_table_k page_table_v": "b",
}
_DELTA_RULE = {"q k": "thd", "v": "the"}
# By the first word of the op.
_LETTERS = {
    "convolution": _CONVOLUTION,
    "sdpa": _ATTENTION,
    "resample": {"x dx y dy index": "nc"},
    "gdn": _DELTA_RULE,
    "kda": _DELTA_RULE,
    "moe": {
        "token": "-rd",
        "weight dweight": "edw",
        "output doutput": "-rw",
        "first_token_offset": "e",
        "token_index token_ks": "-r",
    },
}
# These letters differ where there are groups. In the first pair that the template has equal, one leads the other.
_LOOSE_PAIRS = {"convolution": [("c", "f"), ("c", "k")], "sdpa": [("h", "g")]}


class Axes:
    """The pairs of axes that a template's ops put together, and that have one size in it."""

    def __init__(self, template: Graph) -> None:
        self._template = template
        dims = {uid: tensor.dims for uid, tensor in template.tensors.items()}
        self._firm: dict[Axis, list[Axis]] = defaultdict(list)
        self._loose: dict[Axis, list[Axis]] = defaultdict(list)
        for node in template.nodes:
            # What follows may count on the ranks that the op's rule asks for.
            with _naming(node):
                _check(node, dims)
            uids, by_letter = node.inputs | node.outputs, defaultdict(list)
            for edge, axis, letter in _letters(node, {edge: dims[uid] for edge, uid in uids.items()}):
                by_letter[letter].append((uids[edge], axis))
            by_letter.pop("-", None)
            for together in by_letter.values():
                self._join(self._firm, permutations(together, 2))
            for one, other in _LOOSE_PAIRS.get(node.op.partition("_")[0], ()):
                pairs = product(by_letter[one], by_letter[other])
                # Equal channels in and out go together only in a depthwise convolution.
                is_meant = other != "k" or all(self._size(axis) == 1 for axis in by_letter["f"])
                if is_meant and self._join(self._loose, pairs):
                    break

    def resized(self, sizes: Mapping[Axis, int], nodes: tuple[Node, ...]) -> dict[int, Ints]:
        """Every tensor's dims, given some sizes and the nodes with their new attributes, each after those it reads.

        Raises a `GraphError` if a node would be malformed.
        """
        tensors = self._template.tensors
        dims, settled = {uid: list(tensor.dims) for uid, tensor in tensors.items()}, set[Axis]()
        self._spread(sizes, dims, settled)
        for node in nodes:
            uids = node.inputs | node.outputs
            with _naming(node):
                for edge, derived in _derived(node, {edge: tuple(dims[uid]) for edge, uid in uids.items()}).items():
                    if edge in uids and len(derived) == len(now := dims[uids[edge]]):
                        changes = {(uids[edge], axis): size for axis, size in enumerate(derived) if size != now[axis]}
                        self._spread(changes, dims, settled)
        for uid, tensor in tensors.items():
            if (offsets := tensor.ragged_offset_tensor_uid) is not None and dims[offsets] and dims[uid]:
                self._spread({(offsets, 0): tensors[offsets].dims[0] + dims[uid][0] - tensor.dims[0]}, dims, settled)
        final = {uid: tuple(each) for uid, each in dims.items()}
        for node in nodes:
            with _naming(node):
                _check(node, final)
        return final

    def leaders(self, axes: Iterable[Axis]) -> dict[Axis, Axis]:
        """For each of some axes, the first of them that it goes with, which may be itself."""
        leaders: dict[Axis, Axis] = {}
        for first in axes:
            reached = [first]
            for axis in reached:
                if axis not in leaders:
                    leaders[axis] = first
                    reached += chain(self._firm.get(axis, ()), self._loose.get(axis, ()))
        return leaders

    def _size(self, axis: Axis) -> int:
        return self._template.tensors[axis[0]].dims[axis[1]]

    def _join(self, links: dict[Axis, list[Axis]], pairs: Iterable[tuple[Axis, ...]]) -> bool:
        equal = [(one, other) for one, other in pairs if self._size(one) == self._size(other)]
        for one, other in equal:
            links[one].append(other)
        return bool(equal)

    def _spread(self, sizes: Mapping[Axis, int], dims: Dims, settled: set[Axis]) -> None:
        """Gives each size to its axis, and to those that go with it. An axis that is settled keeps its own."""
        reached = [(axis, size) for axis, size in sizes.items() if axis not in settled]
        settled.update(sizes)
        # The list grows while it is read. A loose pair counts only where no firm one has settled the axis.
        for links in (self._firm,), (self._firm, self._loose):
            for axis, size in reached:
                dims[axis[0]][axis[1]] = size
                for other in chain.from_iterable(each.get(axis, ()) for each in links):
                    if other not in settled:
                        settled.add(other)
                        reached.append((other, size))


def _letters(node: Node, edges: EdgeDims) -> Iterator[tuple[str, int, str | int]]:
    """Each edge's axes, with what those that go together share."""
    for names, letters in _LETTERS.get(node.op.partition("_")[0], {}).items():
        for edge in filter(edges.__contains__, names.split()):
            # A paged tensor has pages and their rows, in place of the batch and the sequence.
            own = f"-g-{letters[3]}" if f"page_table_{edge}" in edges else letters
            yield from ((edge, axis, letter) for axis, letter in enumerate(own[: len(edges[edge])]))
    fullest = broadcast((), *edges.values())
    for edge, dims in edges.items():
        from_end: dict[int, str | int] = {axis: axis - len(dims) for axis in range(len(dims))}
        if node.op in norms.NORMS:
            yield from ((edge, *pair) for pair in _norm_letters(node, edge, edges))
        elif node.op == "matmul":
            of_matrix, of_vector = {"a": ("mk", "k"), "b": ("kn", "k"), "c": ("mn", "")}[edge]
            inner = of_matrix if len(dims) > 1 else of_vector
            batch = {axis: end for axis, end in from_end.items() if dims[axis] > 1 or dims[:-2] == fullest[:-2]}
            batch |= zip(reversed(from_end), reversed(inner), strict=False)
            yield from ((edge, *pair) for pair in batch.items())
        elif edge in ("attn_mask", "dropout_mask", "dbias"):
            pairs = zip(reversed(from_end), "tshb", strict=False)
            yield from ((edge, axis, letter) for axis, letter in pairs if dims[axis] > 1)
        elif node.op in ("pointwise", "reduction") or (node.op.startswith("block_scale") and edge != "scale"):
            # An axis of size 1 is broadcast or reduced, unless its tensor is as large as any.
            yield from ((edge, axis, end) for axis, end in from_end.items() if dims[axis] > 1 or dims == fullest)


def _norm_letters(node: Node, edge: str, edges: EdgeDims) -> Iterator[tuple[int, int]]:
    """Each axis of the edge that goes with an axis of x, and that axis."""
    if edge in norms.SCALARS or edge.startswith("peer_stats"):
        return
    axes, rank = norms.norm_axes(node.op, edges, node.attributes), len(edges[edge])
    left_out = () if edge in norms.ACTIVATIONS else axes.shared if edge in norms.PARAMETERS else axes.normalized
    # A layer norm's parameters may lack the leading axes.
    shift = len(edges["x"]) - rank if node.op.startswith("layernorm") and edge in norms.PARAMETERS else 0
    yield from ((axis, axis + shift) for axis in range(rank) if axis + shift not in left_out)


def _derived(node: Node, edges: EdgeDims) -> EdgeDims:
    """The dims that are worked out from others. In a backward pass they may be an input's."""
    match node.op:
        case "convolution_bwd_data" | "convolution_bwd_filter":
            forward = {edge[-1]: dims for edge, dims in edges.items()}
            return {"dy": RULES["convolution_fwd"](forward, node.attributes, {})["y"]}
        case "resample_bwd":
            return dict.fromkeys(node.inputs, resampling.pooled_dims(edges["dx"], node.attributes))
        case "block_scale_dequantize":
            return {"scale": block_scale.scale_dims(edges["x"], block_scale.block_dims(edges["x"], node.attributes))}
        case "sdpa_fwd" | "sdpa_bwd":
            keys = attention.key_extent(edges, node.attributes)
            usual = attention.edge_dims(edges["q"], edges["k"], edges["v"], keys)
            # Lengths may come in a tensor of any rank.
            lengths = {edge: usual[edge][: len(dims)] for edge, dims in edges.items() if "seq_len" in edge}
            changed = {edge: dims for edge, dims in lengths.items() if prod(dims) != prod(edges[edge])}
            return changed | {"block_mask": usual["block_mask"]}
        case "gdn" | "kda":
            sequences = edges["cu_seqlens"][0] - 1
            states = edges["initial_state"][0] if "state_indices" in edges else sequences
            return delta_rule.edge_dims(edges["q"], edges["v"], sequences, states, node.attributes)
    return _by_rule(node, edges)


def _by_rule(node: Node, edges: EdgeDims) -> EdgeDims:
    inputs, declared = ({edge: edges[edge] for edge in side} for side in (node.inputs, node.outputs))
    return RULES[node.op](inputs, node.attributes, declared) if node.op in RULES else {}


def _check(node: Node, dims: Mapping[int, Ints]) -> None:
    edges = {edge: dims[uid] for edge, uid in (node.inputs | node.outputs).items()}
    for edge, wanted in _by_rule(node, edges).items():
        if edge in edges:
            require_dims(edges, edge, wanted)


@contextmanager
def _naming(node: Node) -> Iterator[None]:
    try:
        yield
    except GraphError as error:
        raise GraphError(f"the {node.op} node {quoted(node.name)} is malformed: {error}") from None
