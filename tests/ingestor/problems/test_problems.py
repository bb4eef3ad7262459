import pytest

from benchmarks import tuning_shapes
from benchmarks.networks import HELD_OUT, layers_of
from ingestor.problems import reading
from ingestor.problems.convolutions import Convolution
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
    "header",
    [
        "n,c,h,w,k,r,s,h_pad,w_pad,h_stride,w_stride,h_dilation,w_dilation,num_groups,out_h,out_w",
        "N,C,H,W,K,R,S,pad_h,pad_w,U,V,L,J,G,P,Q",
        "mb,ic,ih,iw,oc,kh,kw,ph,pw,sh,sw,dilh,dilw,g,oh,ow",
        "n,c,Hi,Wi,k,y,x,PaddingH,PaddingW,hstride,wstride,DilationH,DilationW,Group,Ho,Wo",
        "batchsize,in_channels,in_h,in_w,out_channels,fil_h,fil_w,pad_h,pad_w,conv_stride_h,conv_stride_w,"
        "dilation_h,dilation_w,group_count,out_h,out_w",
        "Batch size,Input channels,Height,Width,Filters,Kernel height,Kernel width,Pad (h),Pad (w),Stride (h),"
        "Stride (w),Dilation (h),Dilation (w),Groups,Output height,Output width",
    ],
)
def test_columns_are_read_under_the_names_that_people_use(read, header):
    problems = read(f"{header}\n{ROW.replace('net', '5,7')}")
    assert (shapes(problems), list(problems.notes())) == ([NAME], [])


def test_the_drivers_other_flags_are_read_as_columns(read):
    header = "n,c,in_d,h,w,k,fil_d,kernel_size,spatial_dim,in_layout,forw,direction\n"
    problems = read(
        header + "".join(f"1,4,1,8,8,2,1,3,{rest}\n" for rest in ("2,NHWC,1,", "3,,0,F", "2,,2,", "2,,,wrw"))
    )
    assert shapes(problems) == [
        "1x4x8x8_k2x3x3_float_nhwc_nchw_nchw",
        "1x4x1x8x8_k2x1x3x3_float_nchw",
        "1x4x8x8_k2x3x3_float_nchw_bwd",
        "1x4x8x8_k2x3x3_float_nchw_wrw",
    ]


@pytest.mark.parametrize(
    ("words", "op", "edges"),
    [
        ("bwd B dgrad backward_data BWD_D", "convolution_bwd_data", ["dy", "w", "dx"]),
        ("wrw W wgrad backward-filter bwd_weights", "convolution_bwd_filter", ["x", "dy", "dw"]),
    ],
)
def test_a_backward_row_has_the_tensors_of_its_forward_pass(read, words, op, edges):
    header = HEADER.replace("source", "in_layout,direction")
    graph = graph_of(read(header + "".join(ROW.replace("net", f"nhwc,{word}") for word in words.split())))
    forward = graph_of(read(header + ROW.replace("net", "nhwc,")))
    (node,) = graph.nodes
    assert (node.op, node.attributes) == (op, forward.nodes[0].attributes)
    assert [tensor.name for tensor in (*graph.inputs, *graph.outputs)] == edges
    laid_out = {tensor.name: (tensor.dims, tensor.strides) for tensor in forward.tensors.values()}
    for edge, uid in (node.inputs | node.outputs).items():
        assert (graph.tensors[uid].dims, graph.tensors[uid].strides) == laid_out[edge[-1]]


@pytest.mark.parametrize(
    ("flag", "ends"), [("", "bias"), ("-F 0", "bias bwd wrw"), ("-F 2", "bwd"), ("-F 5", "bias wrw")]
)
def test_a_command_gives_each_of_its_directions(flag, ends):
    assert [shape.split("_")[-1] for shape in shapes(Problems([f"MIOpenDriver conv -b 1 {flag}"]))] == ends.split()


ROCMLIR = "-n 3 -c 6 -H 9 -W 7 -k 12 -y 3 -x 1 -p 1 -q 0 -u 1 -v 2 -l 2 -j 1 -m conv -t 1"


@pytest.mark.parametrize(
    ("start", "end"),
    [
        ("conv -F 1 -f GNC01 -I NGC01 -O NGC01 -g 1", "float_nchw"),
        ("convbfp16 -F 4 -f GN01C -I N01GC -O N01GC -g 3", "g3_bfloat16_nhwc_wrw"),
        ("-F 2 -f N01GC -I 01NGC -O NGC01 -g 1", "half_hwnc_nhwc_nchw_bwd"),
        ("conv -F 1 -f GNC01 -I G0NC1 -O NGC01 -g 6", "g6_float_chnw_nchw_nchw"),
        ("conv -F 1 -f G0NC1 -I NGC01 -O G01NC -g 6 -k 6", "g6_float_nchw_nchw_chwn"),
    ],
)
def test_rocmlirs_lists(read, start, end):
    kind, flags = start.split("-F")
    problems = read(f"# MIOpenDriver has these too\n{kind}{ROCMLIR} -F{flags}\n", "configs", dtypes=["half"])
    assert shapes(problems) == [f"3x6x9x7_k{6 if '-k' in flags else 12}x3x1_p1x0_s1x2_d2x1_{end}"]


@pytest.mark.parametrize(
    ("descriptor", "shape"),
    [
        ('mb5ic3ih32oc8oh16kh7sh2ph3n"a stem*2"', "5x3x32x32_k8x7x7_p3x3_s2x2"),
        ("g3mb1_ic6oc9_ih11oh11kh3dh1ph2_iw8ow4kw1sw2dw0pw0_nplain", "1x6x11x8_k9x3x1_p2x0_s1x2_d2x1_g3"),
        ("oc5kh5ic3oh9ih9", "2x3x9x9_k5x5x5_p2x2"),
        ("mb1ic2ih10oc2oh5kh3sh2ph0", "1x2x10x10_k2x3x3_after1x1_s2x2"),
        ("mb1ic2ih10oc2oh5kh1sh2", "1x2x10x10_k2x1x1_s2x2"),
        ("mb1ic2iw17oc4kw4", "1x2x17_k4x4"),
        ("mb1ic2id5oc3kd3pd1 # a cube", "1x2x5x5x5_k3x3x3x3_p1x1x1"),
    ],
)
def test_benchdnns_shapes(read, descriptor, shape):
    problems = read(f"# shapes\n{descriptor}\n", "shapes_net", dtypes=["half"], layouts=["nhwc"])
    assert shapes(problems) == [f"{shape}_half_nhwc"]
    assert ("after" in shape) == (graph_of(problems).nodes[0].attributes["post_padding"][0] == 1 and "_p" not in shape)


def test_aiters_tuned_tables(read):
    table = (
        "gfx,cu_num,N,C,D,H,W,K,kT,kH,kW,stride_d,stride_h,stride_w,pad_d,pad_h,pad_w,dil_d,dil_h,dil_w,groups,bias,"
        "libtype,tile_m,tile_n,wave_m,wave_n,wgm,splitK,us,kernelName,err_ratio,tflops,bw\n"
        "gfx950,256,2,6,5,9,11,4,3,1,2,2,1,3,1,0,2,1,1,2,2,True,flydsl,64,64,2,2,4,1,9.5,conv3d_bf16_64,0.0,1.5,2.5\n"
    )
    assert shapes(read(table, dtypes=["bfloat16"])) == [
        "2x6x5x9x11_k4x3x1x2_p1x0x2_s2x1x3_d1x1x2_g2_bfloat16_nchw_bias"
    ]


@pytest.mark.parametrize(
    ("column", "cell"),
    [
        *[(name, 1) for name in ("pad_left", "outputPadding", "vertical stride", "dh", "is_depthwise", "transposed")],
        *[("activation", "gelu"), ("type", "fp16"), ("format", "NHWC"), ("pass", "bwd_data"), ("mode", "trans")],
    ],
)
def test_a_column_that_may_change_the_problem_is_never_dropped(read, column, cell):
    with pytest.raises(UkdError, match=f'the column "{column}".* may change the problem'):
        read(f"n,c,h,w,k,r,s,{column}\n1,4,8,8,4,3,3,{cell}\n")


def test_ignored_columns_are_named(read, tmp_path):
    problems = read("id,n,c,h,w,k,r,s,Layer,tflops,workgroup,blank\n7,1,4,8,8,4,3,3,stem,1.5,64,\n")
    assert shapes(problems) == ["1x4x8x8_k4x3x3_float_nchw"]
    note = f'Ignored 4 columns of {tmp_path / "shapes.csv"}: "id", "Layer", "tflops", "workgroup".'
    assert list(problems.notes()) == [note]


def test_rows_are_counted_before_any_graph_is_built(read, monkeypatch):
    monkeypatch.setattr(reading, "MOST_PROBLEMS", 3)
    monkeypatch.delattr(Convolution, "graph")
    table = "n,c,w,k,s\n" + "1,1,1,1,1\n2,1,1,1,1\n3,1,1,1,1\n" * 2
    assert len(read(table).benchmarks) == 3
    with pytest.raises(UkdError, match=r"shapes\.csv:8: error: there are more problems than the limit of 3"):
        read(table + "4,1,1,1,1\n")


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
        ("n,c,h,w,k,r,s,stridde_h\n", "a.csv", 'did you mean "stride_h"?'),
        ("n,c,h,w,k,r,s,u,stride_h\n", "a.csv", 'the column "stride_h" is repeated, as "u" and "stride_h"'),
        ("n,c,h,w,k,y,x,p,q\n1,1,3,3,1,3,3,1,1", "a.csv", '"p" may be the padding or the output'),
        ("n,c,h,w,k,r,s,p,q\n1,1,8,8,1,3,3,1,1", "a.csv", "p is 1, but the other columns make the output's h 6; if it"),
        ("n,c,h,w,k,r,s,Ho,Wo,step\n1,1,8,8,1,3,3,6,3,2", "a.csv", "a.csv:2: error: Wo is 3, but the other columns"),
        ("n,c,h,w,k,r,s,direction\n1,1,8,8,1,3,3,1", "a.csv", 'direction must be fwd, bwd or wrw; found "1"'),
        (f"n,c,h,w,k,r,s\n1,1,{2**32},{2**32},1,3,3", "a.csv", "more elements than 64 bits can count"),
        ("n,c,h,w,r,s\n", "a.csv", '"k" is missing'),
        ("n,c,h,w,k,K,r,s\n", "a.csv", 'the column "k" is repeated'),
        (HEADER, "a.csv", "there is no problem to use"),
        ("{", "a.json", "a.json"),
        ("hello", "a.txt", "A problem file is a graph named"),
        ("MIOpenDriver conv -m trans", "a.txt", "there is no problem to use; transposed"),
        ("MIOpenDriver conv -F 8", "a.txt", "the direction must be 1 (forward), 2 (data), 4 (filter)"),
        ("n,c,w,k,s,direction,relu\n1,1,8,1,3,bwd,1", "a.csv", "a backward convolution fuses no bias or ReLU"),
        ("n,c,w,k,s,direction\n1,1,8,1,3,bwd_bias", "a.csv", "direction must be fwd, bwd or wrw"),
        ("n,c,w,k,s,direction,forw\n1,1,8,1,3,bwd,1", "a.csv", "forw is 1, but the direction is bwd"),
        ("conv -f GNC01 -I NGC01 -O NGC01 -n 1", "a", "a:1: error: rocMLIR has no default for --in_channels"),
        (f"conv -f GNC01 -I NGC01 -O NGC00 {ROCMLIR}", "a", '"NGC00" is not an order of N, G, C, 0 and 1'),
        (f"conv -f GNC01 -I GNC01 -O NGC01 -g 2 {ROCMLIR}", "a", "has no 4-D strides"),
        ("ic1ih8oc1kh3\nic1ih8oc1kh3zz2", "a", 'a:2: error: "ic1ih8oc1kh3zz2" is not a benchdnn descriptor'),
        ("--dir=BWD_D ic1ih8oc1kh3", "a", 'the option "--dir=BWD_D" may change the problems'),
        ("ic1ih8oc1kh3sw2", "a", "iw is missing"),
        ("ic1ih8oc1kh3sh0", "a", "sh must be 1 or more"),
        ("ic1ih8oc1oh2kh3ph0", "a", "a graph has no negative padding"),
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


def test_other_json_is_passed_over_and_a_damaged_graph_is_named(tmp_path):
    negation().save(tmp_path / "a.json")
    (tmp_path / "a.meta.json").write_text('{"seed": 1, "tensors": {"x": "random"}}')
    (tmp_path / "index.json").write_text('["a"]')
    problems = Problems([str(tmp_path)])
    assert (shapes(problems), problems.skipped.total()) == (["a"], 2)
    for damaged in ('{"nodes": []}', negation().to_json()[:-9]):
        (tmp_path / "b.json").write_text(damaged)
        with pytest.raises(UkdError, match=r"b\.json: "):
            Problems([str(tmp_path)])


@pytest.mark.parametrize(
    ("command", "shape"),
    [
        (f"./bin/MIOpenDriver conv {FLAGS}", NAME),
        ("MIOpenDriver conv", "100x3x32x32_k32x3x3_float_nchw"),
        ("convfp16 -n 1 -b 1 -g 0 -I NHWC -f NHWC -O NHWC", "1x3x32x32_k32x3x3_half_nhwc_bias"),
        ("convbfp16 --batchsize 1 --in_layout NHWC -F 1", "1x3x32x32_k32x3x3_bfloat16_nhwc_nchw_nchw"),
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
    assert names(problems) == [f"run/{NAME}", f"run/{NAME}_wrw", "run/1x3x32x32_k8x3x3_float_nchw"]
    assert problems.skipped.total() == 3
    assert next(iter(problems.benchmarks.values())).graph == graph_of(read(HEADER + ROW))


@pytest.mark.parametrize(
    ("text", "name"),
    [
        ("It's `MIOpenDriver conv -n 5 -k 8` that's slow.", "a.md"),
        ('Run "MIOpenDriver conv -n 5 -k 8" (or ``MIOpenDriver conv -k 8 -n 5`` twice).', "a.md"),
        ("| MIOpenDriver conv -n\u00a05 -k 8| 2 ms |", "a.md"),
        ("MIOpenDriver: conv -n=5 -out_channels=8 --in_layout=NCHW", "a.txt"),
        ("MIOpenDriver conv -n 5\n  -k 8\n- a list", "a.txt"),
        ("     12 conv -n 5 -k 8 -m conv -t 1 -i 1", "a.txt"),
        ("12\tMIOpenDriver conv -n 5 -k 8\t0.5", "a.tsv"),
        ('count,command,ms\n1,MIOpenDriver conv -n 5 -k 8,0.5\n2,"MIOpenDriver conv -k 8 -n 5",1', "a.csv"),
        ("N=4\nexport N='5' TYPE=  # float\nK=8; MORE=\"-k ${K}\"\nK=9\nMIOpenDriver conv$TYPE -n $N $MORE", "a.sh"),
        ('D=$ROCM/bin/MIOpenDriver\nRUN="$D conv -n 5"\nLOG=1 $RUN -k 8 2>&1 | tee $OUT', "a.sh"),
        ('D=$(which MIOpenDriver)\ntime=$("$D" conv -n 5 -k 8)', "a.sh"),
        ("srun $DRIVER conv -n 5 -k 8", "a.sh"),
    ],
)
def test_a_command_is_read_as_its_writer_meant_it(read, text, name):
    problems = read(text, name)
    assert (shapes(problems), list(problems.notes())) == (["5x3x32x32_k8x3x3_float_nchw"], [])


@pytest.mark.parametrize("between", ["\n", "; ", " && "])
def test_every_command_of_a_line_is_read(read, between):
    problems = read(between.join(f"MIOpenDriver conv -n {batch}" for batch in (1, 2)), "a.sh")
    assert [shape[0] for shape in shapes(problems)] == ["1", "2"]


@pytest.mark.parametrize(
    "setting",
    [
        "M=1",
        "N=$1",
        "N=$(nproc)",
        "N=`nproc`",
        "N=${N:-4}",
        "N=1; for N in 2 4; do",
        "N=1; read -r N",
        "N=1; N+=6",
        "N=1; N=$((N * 2))",
        "N=1; [ -f big ] && N=9",
        "N=1; " + "N=$N$N; " * 40,
    ],
    ids=lambda setting: setting[:30],
)
@pytest.mark.parametrize(
    "command", ["MIOpenDriver conv -n ${N}", "MIOpenDriver conv${N} -n 1", "MIOpenDriver ${N}", "$D ${N} -n 1 -c 4"]
)
def test_a_value_that_only_a_shell_could_give_is_refused(read, setting, command):
    with pytest.raises(UkdError, match=r'a\.sh:3: error: the value of "\$\{N\}" is unknown'):
        read(f"MIOpenDriver conv\n{setting}\n{command}\n", "a.sh")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--batch_size 4", 'MIOpenDriver has no flag "--batch_size"; did you mean "--batchsize"?'),
        ("-n 1 `cat flags`", 'the value of "`cat flags`" is unknown; write it out, or set it above as NAME=value'),
        ("-n '1", "a quote is left open, or a backslash ends the command"),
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


def test_the_shipped_model_never_sees_a_layer_of_the_held_out_networks():
    graphs = [graph for _, graph in tuning_shapes.convolutions(1000, seed=0)]
    operands = [(*graph.inputs[:2], graph.nodes[0].attributes["stride"][0]) for graph in graphs]
    trained_on = {(*x.dims[1:], *w.dims, stride) for x, w, stride in operands}
    held_out = {
        (inputs, size, size, outputs, inputs // groups, taps, taps, stride)
        for size, inputs, outputs, taps, stride, groups in layers_of(HELD_OUT)
    }
    assert len(trained_on) > 700
    assert len(held_out) > 150
    assert not trained_on & held_out
    assert {x.rank for x, *_ in operands} == {3, 4, 5}
