import json

import pytest

from tests.umd.graph.samples import conv_bias_relu
from umd.graph import OPS, Graph


def test_ops_lists_every_op(ukd):
    status, printed = ukd("ops")
    assert (status, [line.split()[0] for line in printed.splitlines()[1:]]) == (0, sorted(OPS))
    assert [op["opcode"] for op in json.loads(ukd("ops", "--json")[1])["ops"]] == list(OPS)


def test_ops_shows_how_to_bind_an_op(ukd):
    status, printed = ukd("ops", "sdpa")
    assert status == 0
    assert all(part in printed for part in ("sdpa_fwd, also sdpa", "$q ", "$attn_mask?", "TOP_LEFT, BOTTOM_RIGHT"))
    described = json.loads(ukd("ops", "convolution", "--json")[1])
    assert [edge["name"] for edge in described["operands"] + described["results"]] == ["x", "w", "y"]


def test_ops_suggests_a_near_miss(ukd):
    assert ukd("ops", "matmult") == (2, 'error: "matmult" is not an op; did you mean "matmul"?\n')


def test_convert_goes_both_ways(ukd, tmp_path):
    first, binary, last = (tmp_path / name for name in ("a.json", "b é.fb", "c.json"))
    conv_bias_relu().save(first)
    assert ukd("convert", first, binary)[0] == 0
    assert json.loads(ukd("convert", binary, last, "--json")[1])["format"] == "json"
    assert binary.read_bytes() == conv_bias_relu().to_bytes()
    assert last.read_text() == first.read_text()


@pytest.mark.parametrize(
    ("source", "target", "message"),
    [
        ("good.fb", "out.txt", "out.txt: the name must end in .json"),
        ("good.fb", "no/out.json", "out.json: cannot be written"),
        ("missing.json", "good.fb", "missing.json: cannot be read"),
        ("cut.fb", "good.fb", "cut.fb: the buffer is truncated"),
    ],
)
def test_convert_loses_nothing_when_it_fails(ukd, tmp_path, source, target, message):
    conv_bias_relu().save(tmp_path / "good.fb")
    (tmp_path / "cut.fb").write_bytes(conv_bias_relu().to_bytes()[:200])
    status, printed = ukd("convert", tmp_path / source, tmp_path / target)
    assert (status, message in printed) == (2, True)
    assert sorted(file.name for file in tmp_path.iterdir()) == ["cut.fb", "good.fb"]
    assert Graph.load(tmp_path / "good.fb") == conv_bias_relu()
