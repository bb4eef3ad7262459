"""`ukd compile`"""

import json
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
