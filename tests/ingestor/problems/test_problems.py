import pytest

from benchmarks import tuning_shapes
from benchmarks.networks import NETWORKS
from ingestor.problems.reading import Problems
from tests.ingestor.authoring import negation
from umd.files.errors import UkdError

HEADER = "n,c,h,w,k,r,s,pad_h,pad_w,stride_h,stride_w,dil_h,dil_w,groups,source\n"
ROW = "2,1024,9,10,16,3,2,1,0,2,1,1,3,4,net\n"
NAME = "2x1024x9x10_k16x3x2_p1x0_s2x1_d1x3_g4_float_nchw"
FLAGS = "-n 2 -c 1024 -H 9 -W 10 -k 16 -y 3 -x 2 -p 1 -q 0 -u 2 -v 1 -l 1 -j 3 -m conv -g 4 -F 1 -t 1"


@pytest.fixture
def read(tmp_path):
    def read(text, name="shapes.csv", encoding="utf-8", **options):
        (tmp_path / name).write_bytes(text.encode(encoding))
        return Problems([str(tmp_path / name)], **options)

    return read


def names(problems):
    return [benchmark.name for benchmark in problems.benchmarks.values()]


def shapes(problems):
    return [name.partition("/")[2] for name in names(problems)]


def graph_of(problems):
    (benchmark,) = problems.benchmarks.values()
    return benchmark.graph


def test_a_row_is_a_convolution(read):
    problems = read(HEADER + ROW + ROW)
    assert names(problems) == [f"net/{NAME}"]
    graph = graph_of(problems)
    assert [tensor.dims for tensor in (*graph.inputs, *graph.outputs)] == [
        (2, 1024, 9, 10),
        (16, 256, 3, 2),
        (2, 16, 5, 7),
    ]
    window = [graph.nodes[0].attributes[name] for name in ("pre_padding", "post_padding", "stride", "dilation")]
    assert window == [(1, 0), (1, 0), (2, 1), (1, 3)]


@pytest.mark.parametrize(
    ("text", "options"),
    [
        ((HEADER + ROW).replace("\n", "\r\n"), {"encoding": "utf-8-sig"}),
        (("My shapes,,\n\n" + HEADER.upper() + ",,,\n" + ROW).replace(",", ";"), {}),
        ((HEADER + ROW).replace(",", "\t"), {"encoding": "utf-16", "name": "shapes.txt"}),
        (HEADER + ROW.replace("1024", '"1,024"').replace("2,", "2.0,"), {}),
    ],
)
def test_a_table_reads_the_same_from_a_spreadsheet(read, text, options):
    assert names(read(text, **options)) == [f"net/{NAME}"]


def test_optional_columns_and_other_ranks(read):
    table = (
        "n,c,d,h,w,k,t,r,s,pad,dtype,layout,bias,relu\n1,4,,,9,2,,,3,1,fp16,NHWC,TRUE,yes\n1,4,5,6,7,2,1,2,3,,,,0,\n"
    )
    problems = read(table, dtypes=["bf16"], layouts=["nchw", "nhwc"])
    assert names(problems) == [
        "shapes/1x4x9_k2x3_p1_half_nhwc_bias_relu",
        "shapes/1x4x5x6x7_k2x1x2x3_bfloat16_nchw",
        "shapes/1x4x5x6x7_k2x1x2x3_bfloat16_nhwc",
    ]
    fused, _, volume = (benchmark.graph for benchmark in problems.benchmarks.values())
    assert [node.attributes.get("operation") for node in fused.nodes] == [None, "ADD", "RELU_FWD"]
    assert (fused.outputs[0].dtype, fused.outputs[0].strides) == ("HALF", (18, 1, 2))
    assert volume.inputs[0].strides == (840, 1, 168, 28, 4)


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        ("1,4,8,8,4,3,x,,,", 's must be a whole number, 1 or more; found "x"'),
        ("0,4,8,8,4,3,3,,,", 'n must be a whole number, 1 or more; found "0"'),
        ("1,4.5,8,8,4,3,3,,,", 'c must be a whole number, 1 or more; found "4.5"'),
        ("1,1.000,8,8,4,3,3,,,", "the point in c = 1.000 may mark decimals or thousands"),
        ("1,4,8,8,4,,3,,,", 'r must be a whole number, 1 or more; found ""'),
        ("1,4,8,8,4,3,3,#N/A,,", 'groups must be a whole number, 1 or more; found "#N/A"'),
        ("1,4,8,8,4,3,3,3,,", "3 groups do not divide 4 channels and 4 filters"),
        ("1,4,2,8,4,3,3,,,", "the filter is empty, or larger than the padded input"),
        ("1,4,8,8,4,3,3,,ndhwc,", '"ndhwc" is not a layout of 2-D data'),
        ("1,4,8,8,4,3,3,,,maybe", "relu must be true or false"),
    ],
)
def test_each_bad_row_is_named_by_file_and_line(read, tmp_path, cells, message):
    with pytest.raises(UkdError) as raised:
        read(f"n,c,h,w,k,r,s,groups,layout,relu\n1,4,8,8,4,3,3\n\n{cells}\n{cells}\n")
    for line, fault in zip((4, 5), str(raised.value).splitlines(), strict=True):
        assert fault.startswith(f"{tmp_path / 'shapes.csv'}:{line}: error: {message}")


@pytest.mark.parametrize(
    ("text", "name", "message"),
    [
        ("n,c,h,w,k,r,s,dilation_h\n", "a.csv", 'no column "dilation_h"; did you mean "dil_h"?'),
        ("n,c,h,w,r,s\n", "a.csv", '"k" is missing'),
        ("n,c,h,w,k,K,r,s\n", "a.csv", 'the column "k" is repeated'),
        (HEADER, "a.csv", "there is no problem to tune on"),
        ("{", "a.json", "a.json"),
        ("hello", "a.txt", "A problem file is a graph named"),
        ("MIOpenDriver conv -F 2", "a.txt", "there is no problem to tune on; only forward"),
    ],
)
def test_unusable_files_are_refused(read, text, name, message):
    with pytest.raises(UkdError) as raised:
        read(text, name)
    assert message in str(raised.value)


def test_a_folder_gives_its_graphs_once_each(tmp_path):
    for name, size in {"a.json": 1, "same.fb": 1, "deep/b.fb": 2, "out/graphs/c.fb": 3, ".hidden/d.fb": 4}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        negation((size,)).save(tmp_path / name)
    for name in ("notes.txt", "engine.ued.json"):
        (tmp_path / name).write_text("not a graph")
    (tmp_path / "loop").symlink_to(tmp_path)
    assert names(Problems([str(tmp_path)], avoid=tmp_path / "out")) == [f"{tmp_path.name}/a", f"{tmp_path.name}/deep/b"]
    with pytest.raises(UkdError, match="no such file or folder"):
        Problems([str(tmp_path / "absent.csv")])


@pytest.mark.parametrize(
    ("command", "shape"),
    [
        (f"./bin/MIOpenDriver conv {FLAGS}", NAME),
        ("MIOpenDriver conv", "100x3x32x32_k32x3x3_float_nchw"),
        ("convfp16 -n 1 -b 1 -g 0 -I NHWC -f NHWC -O NHWC", "1x3x32x32_k32x3x3_half_nhwc_bias"),
        ("convbfp16 --batchsize 1 --in_layout NHWC -F 5", "1x3x32x32_k32x3x3_bfloat16_nhwc_nchw_nchw"),
        ("conv -n 1 -_ 3 -! 8 -@ 1 -# 2 -$ 1 -^ 1", "1x3x8x32x32_k32x1x3x3_p1x0x0_s2x1x1_float_ncdhw"),
        ("conv -n 1 -H 33 -y 5 -x 5 -u 2 -v 2 -z same", "1x3x33x32_k32x5x5_p2x1_s2x2_float_nchw"),
        ("conv -n 1 -p 1 -z valid", "1x3x32x32_k32x3x3_float_nchw"),
        ("conv -n 1 -p 1 -l 2 -z valid", "1x3x32x32_k32x3x3_p1x0_d2x1_float_nchw"),
    ],
)
def test_miopen_driver_commands(command, shape):
    assert shapes(Problems([command])) == [shape]


def test_commands_are_found_in_scripts_and_logs(read):
    script = f"""#!/bin/sh
        # MIOpenDriver conv -n 7
        MIOpen(HIP): Command [LogCmdConvolution] ./bin/MIOpenDriver conv {FLAGS}
        MIOpen(HIP): Command [LogCmdConvolution] ./bin/MIOpenDriver conv {FLAGS} -F 4
        MIOpen(HIP): Command [LogCmdBNorm] ./bin/MIOpenDriver bnorm -n 2
        "$ROCM/bin/MIOpenDriver" conv -n 1 \\
            -k 8 > log.txt  # small
        MIOpenDriver conv -m trans
        MIOpenDriver convfp16 -Z 1 -L 4
    """
    problems = read(script.replace("\n", "\r\n"), "run.sh", "utf-8-sig")
    assert names(problems) == [f"run/{NAME}", "run/1x3x32x32_k8x3x3_float_nchw"]
    assert problems.skipped.total() == 4
    assert next(iter(problems.benchmarks.values())).graph == graph_of(read(HEADER + ROW))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--batch_size 4", 'MIOpenDriver has no flag "--batch_size"; did you mean "--batchsize"?'),
        ("-n -c 3", "-n has no value"),
        ("-n four", '--batchsize must be a whole number, 1 or more; found "four"'),
        ("-_ 4", '--spatial_dim must be 2 or 3; found "4"'),
        ("-g 2", "2 groups do not divide 3 channels and 32 filters"),
    ],
)
def test_a_bad_command_is_named_by_file_and_line(read, tmp_path, flags, message):
    with pytest.raises(UkdError) as raised:
        read(f"MIOpenDriver conv\nMIOpenDriver conv {flags}\n", "list.txt")
    assert str(raised.value) == f"{tmp_path / 'list.txt'}:2: error: {message}"


def test_miopens_own_shapes_and_hipdnns_graphs_are_read(shared_data):
    assert len(Problems([str(shared_data / "conv_shapes.csv")]).benchmarks) == 777
    assert len(Problems([str(shared_data / "graphs")]).benchmarks) > 20


def test_the_shipped_models_never_see_a_layer_of_the_test_networks(tmp_path):
    tuning_shapes.write_problems(tmp_path, 1000, seed=0)
    assert list(tuning_shapes.convolution_rows(50, 1)) == list(tuning_shapes.convolution_rows(50, 1))
    graphs = [benchmark.graph for benchmark in Problems([str(tmp_path / "conv.csv")]).benchmarks.values()]
    operands = [(*graph.inputs[:2], graph.nodes[0].attributes["stride"][0]) for graph in graphs]
    trained_on = {(*x.dims[1:], *w.dims, stride) for x, w, stride in operands}
    held_out = {
        (inputs, size, size, outputs, inputs // groups, taps, taps, stride)
        for layers in NETWORKS.values()
        for size, inputs, outputs, taps, stride, groups in layers
    }
    assert len(trained_on) > 900
    assert not trained_on & held_out
    assert {x.rank for x, *_ in operands} == {3, 4, 5}
    assert len(Problems([str(tmp_path / "pointwise")]).benchmarks) > 50
