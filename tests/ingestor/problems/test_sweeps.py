"""Tables that vary a template graph."""

import pytest

from ingestor.problems.reading import Problems
from umd import GraphBuilder
from umd.files.errors import UkdError

WINDOW = {"pre_padding": (1, 1), "post_padding": (1, 1), "stride": (1, 1)}
CONVOLUTION = WINDOW | {"dilation": (1, 1), "conv_mode": "CROSS_CORRELATION"}
ONE, EIGHTS = (1, 1, 8, 8), (8, 8, 8, 8)


def single(op, inputs, outputs, layout="contiguous", **attributes):
    builder = GraphBuilder()
    sides = (
        {edge: builder.tensor(edge.upper() * 2, dims, layout=layout) for edge, dims in side.items()}
        for side in (inputs, outputs)
    )
    builder.node(op, *sides, **attributes)
    return builder.build()


def attention(**more):
    inputs = dict.fromkeys("qkv", ONE) | more
    return single("sdpa_fwd", inputs, {"o": ONE, "stats": (1, 1, 8, 1)}, "bshd")


def fused(w=(8, 8, 3, 3), **x):
    builder = GraphBuilder()
    y = builder.conv(builder.tensor("x", (1, 8, 8, 8), **x), builder.tensor("w", w), padding=1)
    y = builder.add(builder.add(y, builder.tensor("bias", (1, 8, 1, 1))), builder.tensor("skip", y.dims))
    builder.output(builder.pointwise("MUL", y, builder.constant("alpha", 2.0)), "out")
    return builder.build()


@pytest.fixture
def vary(tmp_path):
    def vary(template, header, row, delimiter=","):
        template.save(tmp_path / "sweep.json")
        (tmp_path / "sweep.csv").write_text("\n".join(delimiter.join(line.split()) for line in (header, row)))
        (benchmark,) = Problems([str(tmp_path / "sweep.csv")]).benchmarks.values()
        return benchmark.graph

    return vary


def tensors(graph):
    return {tensor.name: tensor for tensor in graph.tensors.values()}


@pytest.mark.parametrize(
    ("template", "header", "row", "dims"),
    [
        (attention(), "q.dims[2]", "5", "1x1x5x8 1x1x8x8 1x1x8x8 1x1x5x8 1x1x5x1"),
        (
            single("sdpa_fwd", dict.fromkeys("qkv", EIGHTS), {"o": EIGHTS}),
            "k.dims[1]",
            "2",
            "8x8x8x8 8x2x8x8 8x2x8x8 8x8x8x8",
        ),
        (attention(), "q.dims k.dims[2]", "2x6x5x4 7", "2x6x5x4 2x6x7x4 2x6x7x8 2x6x5x8 2x6x5x1"),
        (
            attention(attn_mask=ONE, cu_seq_len_q=(2, 1, 1, 1)),
            "q.dims[0] q.dims[1] v.dims[1] k.dims[2] v.dims[-1]",
            "3 6 2 7 4",
            "3x6x8x8 3x2x7x8 3x2x7x4 1x1x8x7 4x1x1x1 3x6x8x4 3x6x8x1",
        ),
        (
            fused(),
            "x.dims w.dims[0] stride",
            "2x3x9x7 5 2",
            "2x3x9x7 5x3x3x3 2x5x5x4 1x5x1x1 2x5x5x4 2x5x5x4 2x5x5x4 1 2x5x5x4",
        ),
        (fused((8, 1, 3, 3)), "x.dims[1]", "6", "1x6x8x8 6x1x3x3 1x6x8x8 1x6x1x1 1x6x8x8 1x6x8x8 1x6x8x8 1 1x6x8x8"),
        (
            single("convolution_bwd_data", {"dy": EIGHTS, "w": (8, 8, 3, 3)}, {"dx": EIGHTS}, **CONVOLUTION),
            "dx.dims stride[0]",
            "2x3x9x7 2",
            "2x8x5x7 8x3x3x3 2x3x9x7",
        ),
        (
            single("matmul", {"a": (1, 8, 8), "b": (8, 8)}, {"c": (1, 8, 8)}),
            "a.dims c.dims[2]",
            "2x3x4 5",
            "2x3x4 4x5 2x3x5",
        ),
        (
            single("rms_norm", {"x": EIGHTS, "scale": ONE, "epsilon": (1,)}, {"y": EIGHTS, "inv_rms": (8, 8, 1, 1)}),
            "x.dims",
            "2x3x4x5",
            "2x3x4x5 1x1x4x5 1 2x3x4x5 2x3x1x1",
        ),
        (single("reduction", {"in": EIGHTS}, {"out": ONE}, mode="ADD"), "in.dims", "2x3x4x5", "2x3x4x5 1x1x4x5"),
        (
            single("block_scale_dequantize", {"x": (8, 8), "scale": (8, 2)}, {"y": (8, 8)}, block_size=[4]),
            "x.dims",
            "3x20",
            "3x20 3x5 3x20",
        ),
    ],
)
def test_the_other_tensors_dims_follow(vary, template, header, row, dims):
    graph = vary(template, header, row)
    assert ["x".join(map(str, tensor.dims)) for tensor in graph.tensors.values()] == dims.split()
    assert all(tensor.packed for tensor in graph.tensors.values())


@pytest.mark.parametrize(
    ("x", "header", "row", "strides"),
    [
        ({"layout": "nhwc"}, "x.dims", "2x3x4x5", (60, 1, 15, 3)),
        ({}, "x.dims layout", "2x3x4x5 nhwc", (60, 1, 15, 3)),
        ({}, "x.dims x.strides[2]", "2x3x4x5 16", (192, 64, 16, 1)),
        ({"strides": (1024, 128, 16, 1)}, "x.dims", "2x3x4x8", (192, 64, 16, 1)),
        ({"strides": (64, 0, 8, 1)}, "x.dims", "2x3x4x5", (20, 0, 5, 1)),
    ],
)
def test_strides_follow(vary, x, header, row, strides):
    assert tensors(vary(fused(**x), header, row))["x"].strides == strides


def test_an_axis_of_size_one_keeps_its_place(vary):
    assert vary(attention(), "q.dims", "2x4x8x8").inputs[0].has_layout((0, 2, 1, 3))


def test_types_attributes_and_constants(vary):
    header = "out.dtype dtype alpha.value nodes[3].operation nodes[0].compute_data_type X.Alignment"
    graph = vary(fused(), header, "float fp16 0,125 div half 4", ";")
    found = tensors(graph)
    assert [name for name in found if found[name].dtype == "HALF"] == ["x", "w", "bias", "skip"]
    assert (found["alpha"].value, found["x"].alignment, graph.io_data_type) == (0.125, 4, "HALF")
    assert (graph.nodes[3].attributes["operation"], graph.nodes[0].compute_data_type) == ("DIV", "HALF")


def test_rows_name_their_templates_and_an_empty_cell_changes_nothing(tmp_path):
    attention().save(tmp_path / "a.fb")
    fused().save(tmp_path / "b.json")
    table = tmp_path / "t.csv"
    table.write_text("template,q.dims[2],causal_mask,x.dims[0],time\na.fb,5,yes,,1\na.fb,,,,2\nb.json,,,3,2\n")
    problems = Problems([str(table)])
    first, second, third = problems.benchmarks.values()
    assert (first.name, second.name, third.name) == ("t/a_q.dims[2]=5_causal_mask=True", "t/a", "t/b_x.dims[0]=3")
    assert (first.graph.nodes[0].attributes["causal_mask"], second.graph) == (True, attention())
    assert list(problems.notes()) == [f'Ignored 1 column of {table}: "time".']
    table.write_text("template,left_bound\na.fb,4\nb.json,4\n")
    with pytest.raises(UkdError, match='3: error: the template "b" has no "left_bound"'):
        Problems([str(table)])
    table.write_text("q.dims[2]\n5\n")
    with pytest.raises(UkdError, match=r't\.csv:2: the row has no template; name a graph in a column "template"'):
        Problems([str(table)])


@pytest.mark.parametrize(
    ("header", "row", "message"),
    [
        ("w.dims[1]", "3", 'sweep.csv:2: error: the convolution_fwd node "convolution_fwd_0" is malformed: the'),
        ("out.dims[2]", "3", "y needs dims [1, 8, 8, 8], found [1, 8, 3, 8]"),
        ("w.dims[2]", "11", "would be empty"),
        ("x.dims[3]", "9", "is not packed in the template, so it needs a column for strides[2]"),
        ("out.strides[2]", "1", "would overlap itself"),
        ("skip.dims[0]", str(2**62), "more elements than 64 bits can count"),
        ("x.dims[2]", "0", 'x.dims[2]: expected a whole number, 1 or more; found "0"'),
        ("x.dims[2]", "1.000", "may mark decimals or thousands"),
        ("x.dims[0] x.alignment", "2 0", "x.alignment: expected a whole number, 1 or more"),
        ("alpha.dtype", "half", "is a constant, whose type cannot change"),
        ("x.dims", "2x3", "expected 4 whole numbers"),
        ("x.dtype", "flaot", 'did you mean "FLOAT"'),
        ("x.dims[4]", "3", "dims has 4 elements, so none is at 4"),
        ("bais.dims[1]", "3", 'the template has no tensor "bais"; did you mean "bias"?'),
        ("in_0.dims[0]", "3", 'the tensor "in_0" may be any of 3'),
        ("x.dims[1] x.dims[-3]", "2 3", "set the same thing"),
        ("x.dims[0] x.shape", "2 3", 'but no "shape"'),
        *[
            (f"x.dims[0] {name}", "2 3", f'"{name}" cannot be read')
            for name in ("batch", "seq_len", "strdie", "a.stride")
        ],
        ("x.dims[0] kind", "2 fp16", 'the column "kind", which holds "fp16", may change the problem'),
    ],
)
def test_what_cannot_be_meant_is_refused(vary, header, row, message):
    with pytest.raises(UkdError) as raised:
        vary(fused((8, 4, 3, 3), strides=(1024, 128, 16, 1)), header, row)
    assert message in str(raised.value)
