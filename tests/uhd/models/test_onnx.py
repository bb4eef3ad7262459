import signal
import threading

import pytest

from tests.uhd.models.ranked import BLOCK, STATIC, Ranked

pytest.importorskip("onnxruntime")
onnx = pytest.importorskip("onnx")

HEAD = '<ir_version: 8, opset_import: ["" : 17, "ai.onnx.ml" : 3, "own" : 1]> '
LINEAR = "<float[1, 1] w = {0.5}> { y = MatMul(x, w) }"
CONSTANT = "{ w = Constant <value = float[1] {2}> () \n y = Mul(x, w) }"
BRANCH = """<bool go = {1}> { y = If(go) <
    then_branch = a () => (float[n, 1] u) <float[1] w = {2}> { u = Mul(x, w) },
    else_branch = b () => (float[n, 1] v) { v = Neg(x) }> }"""
FUNCTION = '{ y = own.Relu(x) } <domain: "own", opset_import: ["" : 17]> Relu (x) => (y) ' + CONSTANT
ENDLESS = """<bool go = {1}> { y = Loop("", go, x) <
    body = step (int64 i, bool c, float[n, 1] v) => (bool d, float[n, 1] u) { d = Identity(c) \n u = Neg(v) }> }"""


def parsed(body, shape="n, 1"):
    return onnx.parser.parse_model(f"{HEAD} score (float[{shape}] x) => (float[n, 1] y) {body}")


def trees(first_child):
    return f"""{{ y = ai.onnx.ml.TreeEnsembleRegressor <n_targets = 1, nodes_treeids = [0, 0, 0],
        nodes_nodeids = [0, 1, 2], nodes_featureids = [0, 0, 0], nodes_values = [200.0, 0.0, 0.0],
        nodes_modes = ["BRANCH_LEQ", "LEAF", "LEAF"], nodes_truenodeids = [{first_child}, 0, 0],
        nodes_falsenodeids = [2, 0, 0], target_treeids = [0, 0], target_nodeids = [1, 2], target_ids = [0, 0],
        target_weights = [1.0, 2.0]> (x) }}"""


def repeated(operator, times, start="Identity(x)"):
    steps = "\n".join(f"v{step + 1} = {operator.replace('_', f'v{step}')}" for step in range(times))
    return f"{{ v0 = {start} \n {steps} \n y = Identity(x) }}"


@pytest.fixture
def ranked_by(tmp_path):
    def ranked_by(model):
        engine = Ranked(tmp_path / "engine")
        engine.rank_by_file("onnx", BLOCK, lambda *_: model if isinstance(model, bytes) else model.SerializeToString())
        return engine

    return ranked_by


@pytest.mark.parametrize("trusted", [False, True])
@pytest.mark.parametrize("shape", ["n, 1", "n, m", "1, 1", "2, 1"])
def test_a_model_ranks_in_batches_of_any_size(ranked_by, shape, trusted):
    engine = ranked_by(parsed(LINEAR, shape))
    assert (engine.scores(trusted=trusted), engine.faults()) == ([("b256", 128), ("b128", 64), ("b64", 32)], [])


def test_more_candidates_than_a_batch_each_get_their_own_score(ranked_by):
    engine = ranked_by(parsed(LINEAR))
    engine.kernels[:] = [engine.kernel(str(block), block=block) for block in range(1, 71)]
    assert engine.scores() == [(str(block), block / 2) for block in range(70, 0, -1)]


NETWORK = """<float[1, 2] w = {1, -1}, float[2] b = {0, 0}, int64[1] axes = {1}> {
    h = Gemm(x, w, b) \n r = Relu(h) \n s = ReduceSum <keepdims = 0> (r, axes)
    shape = Constant <value = int64[2] {-1, 1}> () \n y = Reshape(s, shape) }"""
REGRESSION = """{ s = ai.onnx.ml.Scaler <offset = [0.0], scale = [1.0]> (x)
    y = ai.onnx.ml.LinearRegressor <coefficients = [2.0], intercepts = [1.0]> (s) }"""


@pytest.mark.parametrize(("body", "best"), [(NETWORK, 256), (REGRESSION, 513), (trees(1), 2)], ids=range(3))
def test_the_usual_kinds_of_model_need_no_trust(ranked_by, body, best):
    engine = ranked_by(parsed(body))
    assert (engine.faults(), engine.scores()[0]) == ([], ("b256", best))


def with_hash(features_hash):
    model = parsed(LINEAR)
    model.metadata_props.add(key="features_hash", value=features_hash)
    return model


@pytest.mark.parametrize(
    ("model", "cause"),
    [
        (b"\xff", "not a usable ONNX model"),
        (with_hash("sha256:0"), "trained on the features"),
        (parsed("<float[2, 1] w = {1, 1}> { y = MatMul(x, w) }", "n, 2"), "takes 2 features"),
        (parsed(LINEAR, "n"), "must have one input"),
        (parsed(ENDLESS), 'operator "Loop"'),
        (parsed(FUNCTION), "functions"),
        (parsed("<int64[1] s = {9000000000}> { z = ConstantOfShape(s) \n y = Identity(x) }"), '"ConstantOfShape"'),
        (parsed(repeated("Concat <axis = 1> (_, _)", 40)), "needs more than"),
        (parsed(LINEAR, "9000000000, 1"), "needs more than"),
        (parsed(repeated("MatMul(_, _)", 3, "Gemm <transB = 1> (x, x)"), "1024, 1"), "needs more than"),
        (parsed(repeated("Gather(_, _)", 40, "Cast <to = 7> (x)"), "1, 1"), "whose size has no known bound"),
        (parsed("{ s = Cast <to = 8> (x) \n y = Cast <to = 1> (s) }"), "whose size has no known bound"),
        (parsed(trees(0)), "a tree has a cycle"),
    ],
    ids=range(13),
)
def test_a_faulty_or_unbounded_model_is_refused(ranked_by, model, cause):
    engine = ranked_by(model)
    assert engine.selected() == STATIC
    assert [fault.startswith("error") and cause in fault for fault in engine.faults()] == [True], engine.faults()


@pytest.mark.parametrize(
    ("body", "weight_of"),
    [
        (LINEAR, lambda model: model.graph.initializer[0]),
        (CONSTANT, lambda model: model.graph.node[0].attribute[0].t),
        (BRANCH, lambda model: model.graph.node[0].attribute[0].g.initializer[0]),
        (FUNCTION, lambda model: model.functions[0].node[0].attribute[0].t),
    ],
    ids=["initializer", "attribute", "subgraph", "function"],
)
def test_external_data_is_refused_even_with_trust(ranked_by, tmp_path, monkeypatch, body, weight_of):
    model = parsed(body)
    engine = ranked_by(model)
    assert engine.scores(trusted=True)[0][0] == "b256"
    weight = weight_of(model)
    weight.ClearField("float_data")
    weight.data_location = onnx.TensorProto.EXTERNAL
    weight.external_data.add(key="location", value="weight.bin")
    (engine.folder / "model.bin").write_bytes(model.SerializeToString())
    monkeypatch.chdir(engine.folder)
    (engine.folder / "weight.bin").write_bytes(b"\0\0\x80\x3f")
    assert engine.scores(trusted=True)[0] == ("b64", None)
    assert "external data" in engine.faults()[0]


def test_ctrl_c_stops_a_trusted_model_that_never_ends(ranked_by):
    engine = ranked_by(parsed(ENDLESS))
    threads = set(threading.enumerate())
    interrupt = threading.Timer(0.5, signal.pthread_kill, (threading.get_ident(), signal.SIGINT))
    interrupt.start()
    with pytest.raises(KeyboardInterrupt):
        engine.scores(trusted=True)
    interrupt.join()
    assert set(threading.enumerate()) <= threads
