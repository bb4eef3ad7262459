"""Problems of linear attention by the gated delta rule."""

from umd.graph.shapes.delta_rule import edge_dims
from umd.testing.choices import OFTEN, SOMETIMES
from umd.testing.generators.common import given_dims
from umd.testing.sketch import Shapes, Sketch, generator

_FLOATS = ("g", "beta", "a_log", "dt_bias", "initial_state", "final_state")


@generator("gdn", "kda")
def delta_rule(node: Sketch) -> Shapes:
    present = node.edges({"initial_state": True, "state_checkpoints": False} if node.has("state_indices") else {})
    heads, group = node.count("heads", (1, 2, 3, 4)), node.count("heads_each", (1, 2, 3), odds=OFTEN)
    is_q_wider = node.pick("more_query_heads", (False, True), odds=SOMETIMES)
    given = given_dims(node, "q", least_rank=3, most_rank=3)
    q = given or (node.size("tokens"), heads * (group if is_q_wider else 1), node.size("depth"))
    value_depth = node.size("value_depth") if node.pick("own_depth", (False, True)) else q[2]
    v = (q[0], heads if is_q_wider and not given else q[1] * group, value_depth)
    k = (q[0], v[1] if node.pick("keys_like_values", (False, True), odds=SOMETIMES) else q[1], q[2])
    sequences = node.count("sequences", (1, 2, 3, 5))
    states = sequences + (node.count("spare_states", (0, 1, 3)) if "state_indices" in present else 0)

    every = node.attribute("checkpoint_every_n_tokens", odds=OFTEN)
    node.require("checkpoint_every_n_tokens", max(every, 1) if "state_checkpoints" in present else 0)
    node.require("output_final_state", "final_state" in present)
    if not {"initial_state", "final_state"} <= set(present):
        node.require("overwrite_initial_state", False)
    if not node.attribute("use_beta_sigmoid", odds=OFTEN):
        node.require("allow_neg_eigval", False)
    node.attribute("use_qk_l2norm", odds=OFTEN)
    if "a_log" in present or "dt_bias" in present:
        node.require("safe_gate", True)
    if node.attribute("safe_gate"):
        node.require("gate_domain", "LOG")
    if "gate_lower_bound" in node.op.attributes:
        bound = node.attribute("gate_lower_bound", odds=OFTEN)
        node.require("gate_lower_bound", -abs(bound) if bound is not None and node.attributes["safe_gate"] else None)

    node.dtypes |= dict.fromkeys(_FLOATS, "FLOAT")
    node.indices.update(("cu_seqlens", "state_indices"))
    # A state is updated for each token, which costs about as much as an element does for each sixteen of its own.
    node.scratch = max(q[1], v[1]) * q[2] * v[2] * (sequences + q[0] // 16) + 16 * q[0]
    shapes = edge_dims(q, v, sequences, states, node.attributes) | {"k": k}
    return {edge: shapes[edge] for edge in present}
