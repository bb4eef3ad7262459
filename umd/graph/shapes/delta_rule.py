"""The rule of linear attention by the gated delta rule. The tokens of all sequences are packed along the first axis."""

from umd.files.errors import GraphError
from umd.graph.layout import Ints
from umd.graph.shapes.common import Attributes, EdgeDims, require_dims, rule


def edge_dims(q: Ints, v: Ints, sequences: int, states: int, attributes: Attributes) -> dict[str, Ints]:
    """The dims of every edge but `k`. KDA, which alone has `gate_lower_bound`, has a gate for each channel of a key."""
    (tokens, _, depth), heads = q, max(q[1], v[1])
    channels = (depth,) if "gate_lower_bound" in attributes else ()
    checkpoints = max(tokens // max(attributes["checkpoint_every_n_tokens"], 1) + sequences, 1)
    return {
        "q": q,
        "v": (tokens, *v[1:]),
        "o": (tokens, heads, v[2]),
        "g": (tokens, heads, *channels),
        "beta": (tokens, heads),
        "a_log": (heads,),
        "dt_bias": (heads, *channels),
        "cu_seqlens": (sequences + 1,),
        "state_indices": (sequences,),
        **dict.fromkeys(("initial_state", "final_state"), (states, heads, v[2], depth)),
        "state_checkpoints": (checkpoints, heads, v[2], depth),
    }


@rule("gdn", "kda")
def delta_rule(inputs: EdgeDims, attributes: Attributes, declared: EdgeDims) -> EdgeDims:
    edges = {**inputs, **declared}
    _check_settings(edges, attributes)
    q, k, v, offsets = (inputs[edge] for edge in ("q", "k", "v", "cu_seqlens"))
    if not len(q) == len(k) == len(v) == 3 or len(offsets) != 1 or offsets[0] < 2:
        raise GraphError("q, k and v need 3 axes each, and cu_seqlens one axis of 2 or more")
    if not (q[1] and v[1]) or max(q[1], v[1]) % min(q[1], v[1]) or k[1] not in (q[1], v[1]):
        raise GraphError(f"the heads of q, k and v do not form whole groups: {q[1]}, {k[1]} and {v[1]}")
    sequences = offsets[0] - 1
    states = max((1, *inputs["initial_state"][:1])) if "state_indices" in inputs else sequences
    wanted = edge_dims(q, v, sequences, states, attributes) | {"k": (q[0], k[1], q[2])}
    for edge in edges:
        require_dims(edges, edge, wanted[edge])
    return declared


def _check_settings(edges: EdgeDims, attributes: Attributes) -> None:
    every, has_sigmoid = attributes["checkpoint_every_n_tokens"], attributes["use_beta_sigmoid"]
    has_gate_terms = "a_log" in edges or "dt_bias" in edges or attributes.get("gate_lower_bound") is not None
    faults = {
        "a_log, dt_bias and gate_lower_bound need safe_gate": has_gate_terms and not attributes["safe_gate"],
        "safe_gate needs the gate_domain LOG": attributes["safe_gate"] and attributes["gate_domain"] != "LOG",
        "allow_neg_eigval needs use_beta_sigmoid": attributes["allow_neg_eigval"] and not has_sigmoid,
        "output_final_state and final_state go together": attributes["output_final_state"] != ("final_state" in edges),
        "state_indices needs initial_state, and no checkpoints": (
            "state_indices" in edges and ("initial_state" not in edges or every)
        ),
        "overwrite_initial_state needs initial_state and final_state": (
            attributes["overwrite_initial_state"] and not {"initial_state", "final_state"} <= edges.keys()
        ),
        "checkpoint_every_n_tokens must be positive with state_checkpoints, and 0 without": (
            every < 0 or (every > 0) != ("state_checkpoints" in edges)
        ),
    }
    for fault, is_there in faults.items():
        if is_there:
            raise GraphError(fault)
