"""`ukd compile`"""

import json
import re
from pathlib import Path

import pytest

from umd.graph import GraphBuilder

EXAMPLE = Path(__file__).parents[3] / "examples" / "conv_bias_relu.json"


def pointwise_graph(folder, operation, count):
    builder = GraphBuilder()
    builder.output(builder.pointwise(operation, builder.tensor("x", (count,))))
    builder.build().save(folder / "graph.json")
    return folder / "graph.json"


@pytest.mark.parametrize(("compiler", "arch"), [("hiprtc", "gfx942"), ("nvrtc", "sm_90")])
def test_writes_each_launch_s_binary_with_no_gpu(request, ukd, tmp_path, compiler, arch):
    request.getfixturevalue(compiler)
    output = tmp_path / "noyau compilé.bin"
    status, printed = ukd("compile", EXAMPLE, "--device", arch, "-o", output, "--json")
    report = json.loads(printed)
    assert (status, report["arch"], report["file"]) == (0, arch, str(output))
    for launch in report["launches"]:
        assert launch["registers"] > 0 and launch["entry"].encode() in Path(launch["file"]).read_bytes()


def test_shows_a_table_without_an_output(ukd, tmp_path):
    status, printed = ukd("compile", pointwise_graph(tmp_path, "RELU_FWD", 64))
    assert status == 0 and "ukd:relu" in printed and "shared_mem_bytes" in printed


@pytest.mark.parametrize(
    ("operation", "count", "status", "message"), [("RELU_FWD", 0, 0, "nothing to compile"), ("ERF", 8, 1, "no kernel")]
)
def test_writes_nothing_when_nothing_would_launch(ukd, tmp_path, operation, count, status, message):
    found, printed = ukd("compile", pointwise_graph(tmp_path, operation, count), "-o", tmp_path / "out")
    assert found == status and message in printed.lower() and not (tmp_path / "out").exists()


@pytest.mark.usefixtures("hiprtc")
def test_all_compiles_every_kernel_that_applies_for_the_real_target(ukd):
    options = [EXAMPLE, "--device", "gfx942", "--knob", "family=direct", "--json"]
    offered = [each["kernel"] for each in json.loads(ukd("select", *options)[1])["candidates"]]
    status, printed = ukd("compile", *options, "--all", "-j", 2)
    kernels = json.loads(printed)["kernels"]
    assert (status, [each["kernel"] for each in kernels]) == (0, offered) and len(offered) == 3
    for each in kernels:
        (launch,) = each["launches"]
        assert launch["occupancy"] == launch["blocks_per_cu"] * launch["block"][0] / 64 / 32 > 0
    one = json.loads(ukd("compile", *options, "--kernel", offered[-1])[1])
    assert (one["kernel"], one["launches"]) == (offered[-1], [launch | {"file": None}])


def test_all_goes_on_past_a_kernel_that_does_not_compile(ukd, tmp_path):
    assert ukd("new", tmp_path / "mul")[0] == 0
    (source,) = (tmp_path / "mul").glob("*.hip")
    source.write_text('#if BLOCK_SIZE == 64\n#error "too few"\n#endif\n' + source.read_text())
    status, printed = ukd("compile", tmp_path / "mul" / "graph.json", "-d", tmp_path / "mul", "--all", "-j", 1)
    assert status == 2 and re.search(r"(?s)limited_by\n.*=256.*error: \S*=64\S*: .*too few", printed), printed


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--all", "-o", "out"], "cannot go with --output"),
        (["--all", "--kernel", "k"], "cannot go with --kernel"),
        (["--kernel", "nothing"], 'no kernel "nothing" is loaded'),
    ],
)
def test_options_that_name_no_one_thing_to_do_are_refused(ukd, options, message):
    status, printed = ukd("compile", EXAMPLE, *options)
    assert status == 2 and message in printed
