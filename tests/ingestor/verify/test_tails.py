"""Any author's kernel can take a tail, and verify tries it with some."""

import numpy as np
import pytest

from ingestor.backends import find_device
from ingestor.runtime.plan import Plan
from tests.ingestor.authoring import NODE, Authored, names, negation, pointer
from tests.ingestor.verify.engines import verified
from umd import GraphBuilder

SOURCE = """
#include "tail.h"
extern "C" __global__ void negate(const float* x, ukd::Tail tail, float* y) {
    using Steps = ukd::TailSteps<1>;
    const int row = blockIdx.x, column = 2 * threadIdx.x, i = row * 2 * blockDim.x + column;
    const auto where = ukd::run_at<1>(row, column);
    const auto shared = Steps::prepare(Steps::fetch_shared<2>(tail, where));
    const auto run = Steps::apply(shared, Steps::fetch<2>(tail, where), ukd::Pack<float, 2>{-x[i], -x[i + 1]});
    y[i] = run[0], y[i + 1] = run[1];
}
"""


@pytest.fixture
def engine(tmp_path):
    engine = Authored(tmp_path / "engine")
    engine.source, engine.kernels[1:] = SOURCE, []
    tail = {"kind": "tail", "id": "tail", "operand": "$negated", "result": "$y"}
    engine.umd |= {"nodes": [NODE | {"results": {"out_0": "$negated"}}, tail], "sdk_version": "1.4"}
    engine.clauses[0] = "= $x.rank == 2 and $x.dims[1] % 2 == 0 and $negated.dims == $x.dims"
    engine.clauses.append("= all(t.dtype == 'FLOAT' for t in [$negated, $y])")
    engine.clauses.append("= all(has_layout(t, 'contiguous') for t in [$x, $y])")
    engine.kdp["defines"] = {"TAIL": "$tail.code"}
    engine.udd |= {"grid": {"x": "$x.dims[0]"}, "block": {"x": "= $x.dims[1] // 2"}}
    engine.udd["args_signature"] = [pointer("x"), {"name": "tail", "kind": "tail"}, pointer("y")]
    return engine


def scaled(first_uid=0):
    builder = GraphBuilder()
    x = builder.tensor("x", (2, 4), uid=first_uid)
    factor = builder.tensor("factor", (1,), is_runtime_pass_by_value=True, uid=first_uid + 50)
    y = builder.add(builder.tensor("bias", (4,), uid=first_uid + 51), builder.pointwise("NEG", x))
    builder.output(builder.pointwise("MUL", y, factor), "y")
    return builder.build()


def test_each_execution_passes_its_own_side_inputs_whatever_their_uids(engine):
    library = engine.library()
    for graph in (scaled(), scaled(100)):
        plan = Plan(library.select(graph, "cpu").best.recipe(), find_device("cpu"))
        for factor in (2, -0.5):
            x, y, bias = np.ones((2, 4), np.float32), np.zeros((2, 4), np.float32), np.float32([1, 2, 3, factor])
            plan.execute({"x": x, "y": y, "bias": bias, "factor": factor})
            assert (y == (bias - x) * factor).all()


def test_a_pack_that_takes_no_tail_is_given_no_steps(engine):
    del engine.udd["args_signature"][1]
    assert names(engine.library().select(negation())) == ["b64"]
    assert not engine.library().select(scaled())


def test_an_argument_needs_a_tail_in_the_pattern(tmp_path):
    engine = Authored(tmp_path)
    engine.udd["args_signature"].append({"name": "tail", "kind": "tail"})
    assert engine.errors() == ['the pattern has no node with "kind": "tail"']


def test_verify_shrinks_a_fault_to_the_one_step_that_shows_it(engine):
    engine.source = SOURCE.replace("run_at<1>(row,", "run_at<1>(0,")
    (failure,) = verified(engine.write(), most_failures=1).failures
    assert (failure.status, len(failure.graph.nodes), failure.graph.outputs[0].dims) == ("wrong", 2, (2, 2))
