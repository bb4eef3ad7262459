import json
import struct
import subprocess
import tracemalloc

import flatbuffers
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from codegen.emit import ROOT_SCHEMA
from tests.umd.graph.samples import conv_bias_relu, every_op
from umd.files.errors import GraphError
from umd.graph import OPS, Graph
from umd.graph.registry import edge_value
from umd.graph.structure import MAX_BYTES, MAX_NODES

FUSED = conv_bias_relu().to_bytes()
EVERY_OP = every_op(1, 0.2).to_bytes()


def in_flatcs_terms(graph):
    """The graph as flatc prints it with `--defaults-json`, less the nulls."""

    def tensor(t):
        fields = {name: getattr(t, name) for name in t.__struct_fields__ if name != "dtype"}
        constant = {"value": {"value": t.value}} if t.value_type else {"value_type": "NONE"}
        return fields | {"data_type": t.dtype} | constant

    def node(n):
        op = OPS[n.op]
        uids = {edge.field: edge_value(edge, n.inputs | n.outputs) for edge in (op.inputs | op.outputs).values()}
        fields = {"attributes_type": op.table, "attributes": uids | n.attributes}
        return {"name": n.name, "compute_data_type": n.compute_data_type} | fields

    stamp = graph.min_required_engine_api_version
    fields = {name: getattr(graph, name) for name in graph.__struct_fields__} | {
        "tensors": list(map(tensor, graph.tensors.values())),
        "nodes": list(map(node, graph.nodes)),
        "min_required_engine_api_version": stamp and dict(zip(("major", "minor", "patch"), stamp, strict=True)),
        "id": graph.id and {"bytes": graph.id},
    }
    return without_nulls(json.dumps(fields, default=list))


def without_nulls(text):
    return json.loads(text, object_hook=lambda found: {key: item for key, item in found.items() if item is not None})


def flatc(folder, *arguments):
    subprocess.run(["flatc", "--no-warnings", *arguments], cwd=folder, check=True)


@pytest.mark.parametrize(("seed", "chance"), [(0, 0), (1, 0.5), (2, 0.5), (3, 1)])
def test_we_and_flatc_read_what_the_other_writes(needs_flatc, tmp_path, seed, chance):
    graph = every_op(seed, chance)
    graph.save(tmp_path / "ours.bin")
    # Debian's flatc prints a union of structs only from a compiled schema.
    flatc(tmp_path, "--binary", "--schema", ROOT_SCHEMA)
    flatc(tmp_path, "--json", "--strict-json", "--defaults-json", "--raw-binary", "graph.bfbs", "--", "ours.bin")
    assert without_nulls((tmp_path / "ours.json").read_text()) == in_flatcs_terms(graph)

    theirs = in_flatcs_terms(graph)
    for tensor in theirs["tensors"]:
        if tensor["value_type"] == "NONE":
            del tensor["value_type"]
    (tmp_path / "theirs.json").write_text(json.dumps(theirs))
    for options in ([], ["--force-defaults"]):
        flatc(tmp_path, "--binary", *options, ROOT_SCHEMA, "theirs.json")
        assert Graph.load(tmp_path / "theirs.bin") == graph


@pytest.mark.parametrize("seed", range(4))
def test_every_op_survives_the_binary_form(seed):
    graph = every_op(seed)
    assert Graph.from_bytes(memoryview(graph.to_bytes())) == graph


class Buffer(flatbuffers.Builder):
    """Writes what our own writer will not."""

    def table(self, offsets=(), small=(), longs=()):
        self.StartObject(64)
        for slot, offset in dict(offsets).items():
            self.PrependUOffsetTRelativeSlot(slot, offset, 0)
        for slot, value in dict(small).items():
            self.PrependUint8Slot(slot, value, 0)
        for slot, value in dict(longs).items():
            self.PrependInt64Slot(slot, value, 0)
        return self.EndObject()

    def offsets(self, items):
        self.StartVector(4, len(items), 4)
        for item in reversed(items):
            self.PrependUOffsetTRelative(item)
        return self.EndVector()

    def longs(self, count):
        self.StartVector(8, count, 8)
        for _ in range(count):
            self.PrependInt64(1000)
        return self.EndVector()

    def node(self, tag, fields=None):
        return self.table({3: fields or self.table()}, {2: tag})

    def graph(self, tensors=(), nodes=()):
        self.Finish(self.table({4: self.offsets(tensors), 5: self.offsets(nodes)}, {1: 1, 2: 1, 3: 2}))
        return bytes(self.Output())


def test_absent_fields_take_their_defaults_and_newer_ones_are_passed_over():
    buffer = Buffer()
    tensors = [buffer.table(), buffer.table(small={5: 1, 60: 9}, longs={0: 7})]
    graph = Graph.from_bytes(buffer.graph(tensors, [buffer.node(2, buffer.table(longs={8: 7, 50: 1}))]))
    (node,) = graph.nodes
    assert (node.inputs, node.outputs, node.compute_data_type) == ({"in_0": 0}, {"out_0": 7}, "FLOAT")
    assert (node.attributes["operation"], node.attributes["relu_lower_clip"]) == ("UNSET", None)
    assert [(t.uid, t.dtype, t.alignment) for t in graph.tensors.values()] == [(0, "HALF", 16), (7, "FLOAT", 16)]


def test_an_op_of_a_later_hipdnn_loads_but_is_not_written_without_its_fields():
    buffer = Buffer()
    graph = Graph.from_bytes(buffer.graph(nodes=[buffer.node(200)]))
    assert graph.nodes[0].op not in OPS
    assert graph.flops is None
    for write in (graph.to_bytes, graph.to_json):
        with pytest.raises(GraphError, match="node 0 is an op that this version of ukd does not know"):
            write()


def test_a_container_gives_its_graph():
    buffer = Buffer()
    buffer.Finish(buffer.table({0: buffer.CreateByteVector(FUSED)}), b"HDGP")
    assert Graph.from_bytes(buffer.Output()) == conv_bias_relu()
    buffer = Buffer()
    buffer.Finish(buffer.table(), b"HDGP")
    with pytest.raises(GraphError, match="holds no graph"):
        Graph.from_bytes(buffer.Output())


def sharing_a_name(b):
    name = b.CreateString("n" * 100_000)
    return b.graph([b.table({1: name}, longs={0: uid}) for uid in range(500)])


def sharing_dims(b):
    dims = b.longs(5000)
    return b.graph([b.table({3: dims, 4: dims}, longs={0: uid}) for uid in range(500)])


def sharing_a_node(b):
    return b.graph(nodes=[b.node(16, b.table({3: b.CreateByteVector(bytes(100_000))}))] * 5000)


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (sharing_a_name, "far more data than it holds"),
        (sharing_dims, "far more data than it holds"),
        (sharing_a_node, "far more data than it holds"),
        (lambda b: b.graph(nodes=[b.node(200)] * (MAX_NODES + 1)), f"the limit is {MAX_NODES}"),
        (lambda b: b.graph([b.table()] * 2), "tensor 0 repeats the uid"),
        (lambda b: b.graph(nodes=[b.node(9)]), "node 0: a is uid 0, which no tensor has"),
        (lambda b: b.graph(nodes=[b.node(0)]), "node 0 has no op"),
        (lambda b: b.graph([b.table(small={2: 99})]), "99 is not a DataType"),
        (lambda b: b.graph([b.table(small={2: 255})]), "-1 is not a DataType"),
        (lambda b: b.graph([b.table(small={6: 1})]), "constant is missing"),
        (lambda b: b.graph([b.table({1: b.CreateString(b"\xff")})]), "not UTF-8"),
        (lambda b: bytes(64), "vtable has an impossible size"),
        (lambda b: FUSED[:100], "truncated"),
    ],
)
def test_bad_buffers_are_refused_in_little_memory(write, message):
    data = write(Buffer())
    tracemalloc.start()
    try:
        with pytest.raises(GraphError, match=message):
            Graph.from_bytes(data)
        assert tracemalloc.get_traced_memory()[1] < 16 << 20
    finally:
        tracemalloc.stop()


def test_a_file_past_the_limit_is_refused(tmp_path):
    with (tmp_path / "huge.fb").open("wb") as file:
        file.write(FUSED)
        file.truncate(MAX_BYTES + 1)
    with pytest.raises(GraphError, match="larger than the limit of 64 MiB"):
        Graph.load(file.name)


def test_every_truncation_is_refused():
    for size in range(len(FUSED.rstrip(b"\0")) + 1):
        with pytest.raises(GraphError):
            Graph.from_bytes(FUSED[:size])


WORDS = [struct.pack("<i", word) for word in (0, 1, 4, 8, 64, 65_536, 2**31 - 1, -1, -4, -(2**31))]
PATCHES = st.tuples(st.integers(0, 2**16), st.sampled_from(WORDS) | st.binary(min_size=1, max_size=2))


@settings(max_examples=400)
@given(st.sampled_from([FUSED] * 5 + [EVERY_OP]), st.lists(PATCHES, min_size=1, max_size=3))
def test_a_corrupt_buffer_is_refused_or_sound(original, patches):
    data = bytearray(original)
    for place, patch in patches:
        start = place * len(patch) % len(data)
        data[start : start + len(patch)] = patch
    try:
        graph = Graph.from_bytes(data)
    except GraphError:
        return
    assert graph.version_floor >= (1, 0)
    assert len(graph.ordered_nodes) == graph.node_count
    if original is FUSED and all(node.op in OPS for node in graph.nodes):
        assert Graph.from_bytes(graph.to_bytes()) == graph
