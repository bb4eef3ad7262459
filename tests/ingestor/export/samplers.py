"""Engines that reach the corners of the exported selection.

Each has its own name as a relaxation, and so stays out of the way unless a test allows it.
"""

import itertools
import struct
from contextlib import chdir
from importlib.util import find_spec
from random import Random
from unittest.mock import patch

import msgspec
import numpy as np

from ingestor.cli.new import command as new
from tests.docs.pages import REPOSITORY, fences
from tests.docs.test_samples import Reader
from tests.ingestor.authoring import NODE, Authored, pointer, scalar, uid
from tests.ingestor.backends.test_hip import bundle
from tests.uhd.models.ranked import Ranked
from tests.uhd.models.writing import grouped_by, stump, table_file, tree_file
from tests.umd.expr import generating
from uhd.models import flatbuffer
from uhd.models.features import is_one_of
from uhd.models.format import features_hash
from umd.graph import OPS, GraphBuilder
from umd.graph.fields import ATTRIBUTE_TYPES, TENSOR_FIELDS
from umd.matching.positional import RAGGED_FIELDS
from umd.matching.scope import DEVICE_FIELDS, GRAPH_FIELDS
from umd.matching.tails import TAIL_FIELDS

HOSTILE = '"; */ #error \\ ??/ %s \0 é\u202e\n#error text became code \\'
BUILT_FOR = "gfx942:xnack-", "gfx11-generic"
WHOLE_GRAPH = {"<=": [1, "$graph.node_count"]}


def write_samplers(folder):
    # Reading a code object needs the hip extra.
    optional = [_objects] if find_spec("elftools") else []
    for make in (
        _expressions,
        _arithmetic,
        _fields,
        _patterns,
        _long,
        _renamed,
        _tails,
        _dialect,
        _many,
        _hostile,
        _bare,
        _relaxed,
        *optional,
        *RANKED,
    ):
        engine = make(folder / make.__name__)
        engine.ued["sdk_version"] = "1.4"
        for pack in (engine.kdp, *(each for name, each in engine.extra.items() if name.endswith("kdp.json"))):
            pack["relaxations"] = [engine.name.partition(":")[2], *pack.get("relaxations", ())]
        engine.write()
    Authored(folder / "no packs", "test:no_packs").write().joinpath("neg.kdp.json").unlink()
    _tutorial(folder)
    return folder


def _tutorial(folder):
    """The engine as the tutorial leaves it."""
    page = REPOSITORY / "docs" / "tutorial.md"
    builder = GraphBuilder()
    product = builder.matmul(builder.tensor("a", (20, 48)), builder.tensor("b", (48, 80), layout=[1, 0]))
    builder.output(builder.relu(builder.add(product, builder.tensor("bias", (1, 80)))), "y")
    builder.build().save(folder / "layer.json")
    with chdir(folder), patch("ingestor.starter.texts.uuid4", (uid(str(n)) for n in itertools.count()).__next__):
        new(["acme:linear", "--from", "layer.json"], standalone_mode=False)
        for fence in fences(page):
            if fence.info == "diff" or "file=" in fence.info:
                Reader(page, None).follow(fence)


def _engine(folder, nodes=(NODE,), **types):
    """An engine that takes any graph of its pattern, with optional fields of these types."""
    engine = Authored(folder, f"test:{folder.name[1:]}")
    engine.kmd["fields"] += [{"name": name, "type": t, "optional": True, "tuning": True} for name, t in types.items()]
    engine.umd["nodes"], engine.clauses[:] = list(nodes), [WHOLE_GRAPH, True]
    engine.udd |= {"grid": {"x": 1}, "block": {"x": 1}, "args_signature": [pointer("y")]}
    return engine


def _defines(exprs):
    return {f"E{index}": expr for index, expr in enumerate(exprs)}


def _expressions(folder):
    """Random expressions as defines, and random clauses as the matchers of packs."""
    node = generating.NODE | {"results": {"out_0": "$y"}}
    engine, serials = _engine(folder, [node], flag="bool", m="int", scale="float", type="string"), itertools.count(300)
    random = Random(14)
    # A KMD gives each field one type.
    typed = {kind: [name for name in names if name != "$kernel.any"] for kind, names in generating.REFERENCES.items()}

    def kernels(count):
        for serial in itertools.islice(serials, count):
            metadata = {name: value for name, value in generating.random_kernel(random).items() if name != "any"}
            yield engine.kernel(f"k{serial}", block=serial, **metadata)

    with patch.dict(generating.REFERENCES, typed):
        for index in range(3):
            writer = generating.Writer(random)
            exprs = [writer.expression(kind, 2) for kind in ("bool", "int", "float", "array", "string") * 8]
            exprs = [expr for expr in exprs if isinstance(expr, dict)]
            engine.add_pack(f"values{index}", *kernels(3), let=writer.lets, defines=_defines(exprs))
            for name in (f"clause{index}_{number}" for number in range(8)):
                umd = engine.add("umd", name, criteria=writer.expression("bool", 2))
                engine.add_pack(name, *kernels(3), let=writer.lets, matchers=[engine.umd["id"], umd["id"]])
    return engine


def _arithmetic(folder):
    """Every operation on numbers at their limits. `pow` gives a number whose type is not known ahead."""
    engine, random = _engine(folder, a="int", b="int", c="int", f="float"), Random(0)
    a, b, c, f = (f"$kernel.{name}" for name in "abcf")
    either = {"pow": [a, {"%": [b, 2]}]}
    exprs = [{op: [a, b]} for op in ("-", "/", "%", "floor_div", "ceil_div", "gcd", "divisible", "pow", "*", "+")]
    exprs += [
        {op: args} for op in ("+", "*") for args in ([a, b, c], [a, b, c, f], [f, a, b], [either, b, c], [[a, b, c]])
    ]
    exprs += [{op: args} for op in ("-", "/", "<", "<=", "==", "min", "max", "pow") for args in ([a, f], [either, c])]
    exprs += [{op: [arg]} for op in ("abs", "log2", "rsqrt") for arg in (a, f, either)]
    exprs += [{"*": [*[a] * 17, c]}, {"slice": [[a, b, c], b, c]}, {"at": [[a, b], c]}, {"in": [f, [a, b]]}]
    exprs += [{"==": [{"value_or_default": ["$neg.elu_alpha", f]}, a]}, {"min": [[a, b]]}, {"max": [[a, b]]}]
    engine.kdp["defines"] = _defines(exprs)
    ints = [*generating.INTS, 2**53 + 1, -(2**53) - 3, 3**39, 2**24 + 1]
    floats = [*generating.FLOATS, -0.0, 2.0**63, -(2.0**63), 2.0**53, 5e-324]
    engine.kernels[:] = [
        engine.kernel(
            f"k{index}", block=index, f=random.choice(floats), **{name: random.choice(ints) for name in "abc"}
        )
        for index in range(150)
    ]
    return engine


def _fields(folder):
    """A pack for each op, which has every field of a graph, a device, a node and a tensor as a define."""
    engine, node = _engine(folder), "$graph.nodes[0]"
    shared = [f"$graph.{name}" for name in (*GRAPH_FIELDS, "tensor_count", "tensors[0].uid", "tensors[2].uid")]
    shared += [f"$device.{name}" for name in DEVICE_FIELDS] + [f"$graph.tensors[1].{name}" for name in TENSOR_FIELDS]
    shared += [f"{node}.in_0.{name}" + ".uid" * (name == "ragged_offset") for name in RAGGED_FIELDS]
    shared += [f"{node}.{name}" for name in ("type", "compute_data_type", "flops", "data_dependent", "block_size")]
    shared += [f"{node}.{name}" for name in ("has_variable_lengths", "input[1].uid", "block_size[0]", "in_1.value_f32")]
    shared.append({"+": [f"{node}.block_size", 1]})
    engine.ued["defines"] = {f"SHARED{index}": name for index, name in enumerate(shared)}
    for op in OPS.values():
        sides = [
            {
                name + index: f"$t_{name}{index[1:2]}" + "?" * (edge.optional or edge.vector)
                for name, edge in edges.items()
                for index in (("[0]", "[1]") if edge.vector else ("",))
            }
            for edges in (op.inputs, op.outputs)
        ]
        nodes = [{"kind": "op", "id": "n", "op": op.opcode, "operands": sides[0], "results": sides[1]}]
        umd = engine.add("umd", op.opcode, nodes=nodes, criteria=WHOLE_GRAPH, allow_override_shape=True)
        outputs = [pointer(variable.strip("$?")) for variable in sides[1].values()]
        udd = engine.add("udd", op.opcode, grid={"x": 1}, block={"x": 1}, args_signature=outputs)
        own = [f"$n.{name}" for name, each in op.attributes.items() if each.kind in ATTRIBUTE_TYPES.keys() - {"string"}]
        own += [{"==": [f"$n.{name}", "op"]} for name, each in op.attributes.items() if each.kind == "string"]
        own.append(f"$graph.flops_by_type.{op.table}")
        joins = {"matchers": [umd["id"]], "dispatch": udd["id"], "defines": _defines(own)}
        engine.add_pack(op.opcode, engine.kernel(op.opcode, block=op.tag + 1000), **joins)
    return engine


def _patterns(folder):
    """A node that commutes, an optional one, and one of any op, with arguments of every kind."""
    nodes = [
        NODE | {"operands": {"in_0": "$x", "in_1": "$z?"}, "results": {"out_0": "$a"}},
        NODE | {"id": "maybe", "operands": {"in_0": "$a"}, "results": {"out_0": "$b"}, "optional": True},
        {"kind": "op", "id": "last", "op": "any", "operands": {"p": "$b", "q": "$c"}, "results": {"r": "$y"}},
    ]
    engine = _engine(folder, nodes)
    engine.clauses.append({">=": ["$x.rank", {"value_or_default": ["$z.rank", 0]}]})
    engine.ued["knobs"].append({"name": "alpha", "sets": "$maybe.elu_alpha", "range": [0, 2]})
    value = {"name": "z", "kind": "scalar", "type": "i32", "source": {"from": "tensor", "ref": "$z"}}
    engine.udd["args_signature"] += [
        pointer("x"),
        scalar("uids", "i64", ["$x.uid", "$b.uid", "$c.uid"], length=4),
        scalar("alpha", "f32", {"value_or_default": ["$maybe.elu_alpha", -1]}),
        scalar("has_z", "u32", {"present": "$z"}),
    ]
    udd = engine.add("udd", "by value", grid={"x": 1}, block={"x": 1}, args_signature=[pointer("y"), value])
    engine.add_pack("by value", engine.kernel("by value", block=1), dispatch=udd["id"])
    return engine


def _link(index, operand, result):
    return NODE | {"id": f"n{index}", "operands": {"in_0": operand}, "results": {"out_0": result}}


def _long(folder):
    """A chain of 18 nodes, and 9 nodes that fit in any order, of which the first must be the RELU."""
    names = ["$x", *(f"$t{index}" for index in range(17)), "$y"]
    engine = _engine(folder, map(_link, itertools.count(), names, names[1:]))
    nodes = [_link(index, "$x", f"$t{index}") for index in range(9)]
    umd = engine.add("umd", "fan", nodes=nodes, criteria={"and": [WHOLE_GRAPH, {"==": ["$n0.operation", "RELU_FWD"]}]})
    udd = engine.add("udd", "fan", grid={"x": 1}, block={"x": 1}, args_signature=[pointer(f"t{n}") for n in range(9)])
    engine.add_pack("fan", engine.kernel("fan", block=1), matchers=[umd["id"]], dispatch=udd["id"])
    return engine


def _renamed(folder):
    """Two patterns of one shape, in which a knob sets the first node and the second."""
    engine = _engine(folder, [_link(0, "$x", "$t"), _link(1, "$t", "$y")])
    umd = engine.add("umd", "other", nodes=[_link(1, "$x", "$t"), _link(0, "$t", "$y")], criteria=WHOLE_GRAPH)
    engine.add_pack("other", engine.kernel("other", block=1), matchers=[umd["id"]])
    engine.ued["knobs"].append({"name": "slope", "sets": "$n0.elu_alpha", "range": [0, 2]})
    engine.ued["defines"] = {"SLOPE": "$n0.elu_alpha"}
    return engine


def _tails(folder):
    """A tail with a step that a knob sets, and a pack that takes it beside one that does not."""
    tail = {"kind": "tail", "id": "tail", "start": "$a", "operand": "$b", "result": "$y"}
    engine = _engine(folder, [_link(0, "$x", "$a"), _link(1, "$a", "$b") | {"optional": True}, tail])
    engine.ued["knobs"].append({"name": "tail_alpha", "sets": "$n1.elu_alpha", "range": [0, 2]})
    engine.ued["defines"] = {name: f"$tail.{name}" for name in TAIL_FIELDS} | {"TAKEN": {"present": "$tail"}}
    arguments = [pointer("y"), {"name": "tail", "kind": "tail"}]
    udd = engine.add("udd", "tail", grid={"x": 1}, block={"x": 1}, args_signature=arguments)
    engine.add_pack("tail", engine.kernel("tail", block=1), dispatch=udd["id"])
    del engine.kernels[1]
    return engine


def _dialect(folder):
    """Defines that call for headers of the dialect, and a tensor and lists that `let` names hold."""
    engine = _engine(folder, type="string")
    engine.umd["let"] = {"larger": "= $x if $x.rank > 1 else $y", "both": ["$x", "$y"]}
    engine.clauses.append("= all(t.dims == $let.larger.dims for t in $let.both)")
    engine.kdp["defines"] = {
        "T": "$kernel.type",
        "UID": "$let.larger.uid",
        "PACKED": "$let.larger.packed",
    }
    engine.kernels[:] = [engine.kernel(name, block=1, type=name) for name in ("float", "half", "uint32_t")]
    for block, value in enumerate(["float4", "= 'half' if $x.rank > 0 else 'float'"]):
        engine.kernels.append(engine.kernel(f"own{block}", block=2 + block))
        engine.kernels[-1]["kernel_source"]["build"] = {"defines": {"U": value}}
    return engine


def _notes_only(arch):
    """An ELF file with nothing but the notes of an AMD code object."""
    sizes = "group_segment_fixed_size", "private_segment_fixed_size", "vgpr_count", "max_flat_workgroup_size"
    kernel = {".name": "negate"} | {f".{name}": 0 for name in sizes}
    notes = msgspec.msgpack.encode({"amdhsa.kernels": [kernel], "amdhsa.target": f"amdgcn-amd-amdhsa--{arch}"})
    note = struct.pack("<3I8s", 7, len(notes), 32, b"AMDGPU") + notes + bytes(-len(notes) % 4)
    header = struct.pack("<16s2HI3QI6H", b"\x7fELF\2\1\1", 3, 224, 1, 0, 0, 64, 0, 64, 0, 0, 64, 2, 0)
    return header + bytes(64) + struct.pack("<2I4Q2I2Q", 0, 7, 0, 0, 192, len(note), 0, 0, 4, 0) + note


def _objects(folder):
    engine = _engine(folder)
    engine.kernels[1:] = []
    engine.kernels[0]["kernel_source"] = {"kind": "hsaco", "file": "neg.hsaco", "symbol": "negate"}
    engine.write().joinpath("neg.hsaco").write_bytes(bundle(**{arch: _notes_only(arch) for arch in BUILT_FOR}))
    return engine


def _many(folder):
    """More kernels than fit a word, in few classes and in very many, with archs, flags and a workspace."""
    engine = _engine(folder, tile="int", step="int")
    engine.clauses += [{"divisible": ["$x.dims[0]", "$kernel.tile"]}, {"!=": ["$x.dims[1]", "$kernel.step"]}]
    engine.clauses.append({"<": [{"%": ["$kernel.block", 50]}, "$x.numel"]})
    engine.udd["workspace_bytes"] = {"*": ["$kernel.block", "$x.rank"]}
    engine.kernels[:] = [engine.kernel(f"k{n}", block=n, tile=2 + n % 5, step=n % 12) for n in range(1, 300)]
    # These trees' masks for each kernel would pass the limit that the tests set.
    trees, contract = [stump(n % 3, n, n % 7, -(n % 5)) for n in range(400)], features_hash(FEATURES, {})
    folder.mkdir()
    (folder / "model.bin").write_bytes(tree_file(trees, len(FEATURES), contract))
    model = {"adapter": "tree_data", "tree_data": {"artifact": "model.bin"}, "attach": {"engine": engine.name}}
    engine.add("uhd", "trees", **model, features_signature=FEATURES, features_hash=contract)
    for arch in ("gfx942", "gfx11-generic", "gfx1100", "sm_80+", "sm_89+", "sm_90", "cpu"):
        engine.kernels.append(engine.kernel(arch, block=300, tile=1, step=0) | {"arch": [arch], "priority": 1})
        flags = {"all": ["-DALL=1"], "hip": ["-ffast-math"], "cuda": ["--use_fast_math"]}
        engine.kernels[-1]["kernel_source"]["build"] = {"flags": flags, "defines": {"TYPE": "unsigned int", "ON": True}}
    return engine


def _bare(folder):
    """Kernels with no metadata, one of which has lost its source, and a pack with no kernels."""
    engine = _engine(folder)
    engine.kmd["fields"], engine.ued["knobs"] = [], []
    engine.kernels[:] = [engine.kernel("whole") | {"arch": ["gfx942"]}, engine.kernel("lost") | {"arch": ["sm_90"]}]
    engine.kernels[1]["kernel_source"]["source"] = "lost.hip"
    engine.add_pack("empty")
    return engine


def _hostile(folder):
    engine = _engine(folder, text="string")
    engine.clauses.append({"in": ["$kernel.text", [HOSTILE, "??/", "\\"]]})
    engine.umd["name"] = engine.kdp["name"] = "*/ ??/ \\"
    engine.kernels[:] = [engine.kernel('"??/\\', block=1, text=HOSTILE), engine.kernel("other", block=2, text="\0")]
    engine.udd["args_signature"].append(scalar("n", "i32", 1) | {"name": "linux"})
    engine.source += f'// {HOSTILE[:20]} \u202e )"\n'
    return engine


# Heuristics

FEATURES = ["$x.dims[0]", "$kernel.block", {"%": ["$x.dims[1]", "$kernel.block"]}]
TREES = [stump(0, 4, 0.1, 0.7), stump(1, 100, 1.0, 2.5), stump(2, 6, -0.2, 0.4), stump(1, 200, 0.3, -0.9)]


def _ranked(folder):
    engine = Ranked(folder, f"test:{folder.name[1:]}")
    engine.kmd["fields"].append({"name": "family", "type": "string", "default_value": "old", "tuning": True})
    engine.add_pack("more", engine.kernel("b8", block=8), engine.kernel("new", block=32, family="new"))
    return engine


def _then_by_size(engine):
    engine.rank_by("formula", {"score": {"/": ["$x.dims[0]", {"-": ["$kernel.block", "$x.dims[1]"]}]}})
    engine.rank_by("static_order", {"order": [engine.kernels[1]["id"], "id"]})
    return engine


def _trees(folder):
    engine, score = _ranked(folder), {"metric": "tflops", "calibrated": True, "transform": "log1p"}
    engine.rank_by_trees(TREES, FEATURES, score=score)
    return _then_by_size(engine)


def _merged(folder):
    """As ukd trains them: it has not seen one family, and it marks a kernel that failed."""
    engine, signature = _ranked(folder), [*FEATURES, "$kernel.family", is_one_of([{"block": 128}])]
    trees, trained = [*TREES, stump(4, 0.5, 0, 50)], {"training_range": {"$x.rank": {"min": 1, "max": 4}}}
    score = {"metric": "time", "calibrated": True, "transform": "sqrt"}
    engine.rank_by_trees(trees, signature, encoding={"$kernel.family": {"old": 0}}, score=score, **trained)
    return _then_by_size(engine)


def _unseen(folder):
    """A model of hipDNN's is passed over where it has not seen a family."""
    engine = _ranked(folder)
    engine.extra["more.kdp.json"]["arch"] = ["gfx942"]
    engine.rank_by_trees(TREES, [*FEATURES, "$kernel.family"], encoding={"$kernel.family": {"old": 0}}, arch="sm_80+")
    engine.ued["sort_kernel_catalog"]["gfx942"] = engine.ued["sort_kernel_catalog"]["sm_80+"]
    estimate = {"metric": "time", "calibrated": True}
    engine.rank_by("formula", {"score": {"/": [1e-7, "$x.dims[0]"]}}, "predict_engine", score=estimate)
    return _then_by_size(engine)


def _relaxed(folder):
    """Its estimate is the highest of all only where its second pack is allowed."""
    engine = _ranked(folder)
    engine.extra["more.kdp.json"]["relaxations"] = ["faster"]
    speed = {"score": "= 1e30 if $kernel.block < 64 else 1e-30"}
    engine.rank_by("formula", speed, "predict_engine", score={"metric": "tflops", "calibrated": True})
    return engine


def _grouped(folder):
    engine, signature = _ranked(folder), [*FEATURES, {">": ["$kernel.block", 50]}]
    engine.rank_by_trees(TREES, signature, grouped_by(3, {1: [stump(1, 100, -3.0, -4.0)], 0: []}))
    return engine


def _table(folder):
    engine, scores = _ranked(folder), {(0, 1): 3.0, (0, 2): 5.0, (1, 0): 1.0}
    engine.rank_by_file("table", FEATURES, lambda *header: table_file({0: [4, 8], 1: [64, 256]}, scores, *header))
    return _then_by_size(engine)


def _linear(folder):
    def line(key, *coefficients):
        return {0: np.array(key, "f8"), 1: np.array(coefficients, "f8"), 2: np.float64(0.25)}

    def write(count, contract):
        terms = [{0: np.int32(n), 1: np.uint8(n % 2), 2: np.float64(2), 5: np.float64(4)} for n in range(3)]
        lines = {5: [line([64, 4], 1, 2, 3, 4)], 6: [line([128], 0, -1, 1, 0)], 7: line([], 0.1, 0.2, 0.3, 0.4)}
        keys = {2: np.array([1, 0], "i4"), 3: np.array([1], "i4")}
        return flatbuffer.build({0: np.int32(count), 1: contract, 4: terms} | keys | lines, b"HLIN")

    engine = _ranked(folder)
    engine.rank_by_file("linear_data", FEATURES, write, objective="min")
    return engine


def _networks(folder):
    def layer(inputs, outputs):
        weights, biases = (random.normal(size=size).astype("f4") for size in (inputs * outputs, outputs))
        return {0: np.int32(inputs), 1: np.int32(outputs), 2: weights, 3: biases}

    def write(count, contract):
        inputs = [{0: np.int32(n), 1: np.float64(1), 2: np.float64(3)} for n in range(3)]
        networks = [{0: [layer(4, 80), layer(80, 1)]}, {0: [layer(4, 1)]}]
        members = {1: "time", 2: contract, 3: inputs, 4: np.array([0], "i4"), 5: networks, 7: np.float64(0.5)}
        return flatbuffer.build({0: np.int32(count)} | members, b"HMLP")

    engine, random = _ranked(folder), np.random.default_rng(0)
    engine.rank_by_file("mlp_data", FEATURES, write, score={"metric": "time", "transform": "log"})
    return engine


RANKED = _trees, _merged, _unseen, _grouped, _table, _linear, _networks
