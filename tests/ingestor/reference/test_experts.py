"""The grouped matrix products, against a float32 loop over the rows."""

import numpy as np
import pytest

from ingestor.reference import Malformed
from ingestor.reference.inputs import HARD_DATA, hard_data_for
from ingestor.trial import TrialProblem
from tests.ingestor.reference.checking import Checked, one_node

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

FORWARD = {"token": (1, 40, 33), "weight": (3, 33, 5), "first_token_offset": (6, 1, 1), "output": (1, 40, 5)}
MODES = {
    "NONE": FORWARD,
    "GATHER": FORWARD | {"token_index": (1, 50, 1), "output": (1, 50, 5)},
    "SCATTER": FORWARD | {"token_index": (1, 40, 1), "token_ks": (1, 40, 1)},
}


def grouped(mode, more=(), dtype="BFLOAT16", top_k=2):
    if mode == "backward":
        dims = {"token": (1, 40, 33), "doutput": (1, 40, 5), "first_token_offset": (4, 1, 1), "dweight": (4, 33, 5)}
        return one_node("moe_grouped_matmul_bwd", dims | dict(more), dtype)
    return one_node("moe_grouped_matmul", MODES[mode] | dict(more), dtype, mode=mode, top_k=top_k)


def row_by_row(checked, mode, side="right"):
    """With the side "left", the first row of each group goes to the expert before."""
    inputs = {name: values.astype(np.float32) for name, values in checked.inputs.items()}
    ((name, expected),) = checked.values.items()
    result = np.zeros(expected.shape, np.float32)
    for row in range(50 if mode == "GATHER" else 40):
        group = np.searchsorted(inputs["first_token_offset"].ravel(), row, side) - 1
        source = int(inputs["token_index"][0, row, 0]) if mode == "GATHER" else row
        target = int((inputs["token_index"] * 2 + inputs["token_ks"])[0, row, 0]) if mode == "SCATTER" else row
        if mode == "backward":
            result[group] += np.outer(inputs["token"][0, row], inputs["doutput"][0, row])
        else:
            result[0, target] = inputs["token"][0, source] @ inputs["weight"][group % 3]
    return {name: result}


@pytest.mark.parametrize("mode", [*MODES, "backward"])
def test_a_loop_is_within_the_bounds_unless_a_group_starts_late(mode):
    assert hard_data_for(grouped(mode)) == HARD_DATA
    for dtype in ("FLOAT", "HALF", "BFLOAT16"):
        for data in (*HARD_DATA, "ordinary"):
            checked = Checked(grouped(mode, dtype=dtype), data)
            assert checked.worst(row_by_row(checked, mode)) < 0.6, (dtype, data)
        assert checked.worst(row_by_row(checked, mode, "left")) > 10
    assert 0 in np.diff(checked.inputs["first_token_offset"].ravel())


@pytest.mark.parametrize(
    ("graph", "message"),
    [
        (grouped("NONE", {"first_token_offset": (4, 1, 1)}), "4 groups are no whole number"),
        (grouped("NONE", {"weight": (3, 32, 5)}), "weight needs dims"),
        (grouped("GATHER", {"output": (1, 40, 5)}), "gives dims"),
        (grouped("SCATTER", top_k=4), "top_k must be from 1 to 3"),
        (grouped("backward", {"doutput": (1, 41, 5)}), "doutput needs dims"),
    ],
)
def test_a_malformed_node_is_known(graph, message):
    with pytest.raises(Malformed, match=message):
        TrialProblem.prepare(graph)
