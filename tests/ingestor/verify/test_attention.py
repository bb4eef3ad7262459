"""`ukd run` and verify work on ragged, variable-length and paged attention."""

import json

import pytest

from tests.ingestor.authoring import pointer, scalar
from tests.ingestor.reference.checking import one_node
from tests.ingestor.verify.engines import engine_of, verified

SOURCE = """
extern "C" __global__ void negate(const float* q, const float* k, const float* v, float* o, const int* seq_len_q,
        const int* seq_len_kv, const int* page_table_k, const int* page_table_v, const int* q_at, const int* o_at,
        int q_unit, int o_unit, int page, int width, float scale) {
    const int b = blockIdx.y, i = blockIdx.x;
    if (i >= seq_len_q[b]) return;
    float top = -3e38f, total = 0, sum = 0;
    for (int j = 0; j < seq_len_kv[b]; ++j) {
        const int slot = b * width + j / page;
        const float score = scale * q[q_at[b] * q_unit + i] * k[page_table_k[slot] * page + j % page];
        const float kept = expf(top - fmaxf(top, score)), p = expf(score - (top = fmaxf(top, score)));
        total = total * kept + p;
        sum = sum * kept + p * v[page_table_v[slot] * page + j % page];
    }
    o[o_at[b] * o_unit + i] = total ? sum / total : 0;
}
"""
LENGTHS, TABLES = ("seq_len_q", "seq_len_kv"), ("page_table_k", "page_table_v")
UNUSED = "alibi_mask causal_mask causal_mask_bottom_right"


def paged(folder, old="", new=""):
    """An engine for one head of depth 1, with ragged queries and paged keys."""
    assert old in SOURCE
    clauses = [
        *(f"present(${edge})" for edge in (*LENGTHS, *TABLES)),
        "$q.ragged and $o.ragged and $q.strides[2] == 1 and $o.strides[2] == 1",
        "$q.dims == [$q.dims[0], 1, $q.dims[2], 1] and $o.dims == $q.dims",
        "$k.dims == [$k.dims[0], 1, $k.dims[2], 1] and $v.dims == $k.dims and $k.numel > 0",
        "$page_table_k.dims == [$q.dims[0], 1, $page_table_k.dims[2], 1] and $page_table_v.dims == $page_table_k.dims",
        *(f"${edge}.dims == [$q.dims[0], 1, 1, 1]" for edge in LENGTHS),
        *(f"${edge}.dtype == 'INT32'" for edge in (*LENGTHS, *TABLES, "q.ragged_offset", "o.ragged_offset")),
        *(f"has_layout(${edge}, 'contiguous')" for edge in ("k", "v", *LENGTHS, *TABLES)),
        *(f"not $node.{flag}" for flag in UNUSED.split()),
        *(f"not_present($node.{name})" for name in ("left_bound", "right_bound", "max_seq_len_kv")),
        "not_present($node.dropout_probability)",
    ]
    operands = {edge: f"${edge}" for edge in "qkv"}
    engine = engine_of(
        folder, "sdpa_fwd", operands, {"o": "$o"}, [f"= {each}" for each in clauses], SOURCE.replace(old, new)
    )
    operands |= {edge: f"${edge}?" for edge in (*LENGTHS, *TABLES)}
    engine.umd["sdk_version"] = engine.ued["sdk_version"] = "1.4"
    engine.udd |= {"grid": {"x": "$q.dims[2]", "y": "$q.dims[0]"}, "block": {"x": 1}}
    engine.udd["args_signature"] += [
        *map(pointer, (*LENGTHS, *TABLES)),
        *(pointer(f"{edge}.ragged_offset") | {"name": f"{edge}_at"} for edge in "qo"),
        *(scalar(f"{edge}_unit", "i32", f"${edge}.ragged_offset_multiplier") for edge in "qo"),
        scalar("page", "i32", "$k.dims[2]"),
        scalar("width", "i32", "$page_table_k.dims[2]"),
        scalar("scale", "f32", "= value_or_default($node.attn_scale_value, 1.0)"),
    ]
    return engine.write()


def test_verify_finds_such_graphs_and_passes_a_sound_kernel(tmp_path):
    report = verified(paged(tmp_path), effort=0.02)
    assert not report.failures
    assert len(report.passed) == 1


@pytest.mark.parametrize(
    ("old", "new", "status", "message"),
    [
        ("", "", "verified", ""),
        ("o[o_at[b] * o_unit + i]", "o[b * gridDim.x + i]", "unwritten", "still holds poison"),
        ("return;", "{ o[gridDim.x * gridDim.y - 1] = 0; return; }", "out_of_bounds", "lies outside the result"),
        ("+ p * v", "+ 0 * v[(page_table_v[slot] + 1) * page - 1] + p * v", "wrong", "nan"),
    ],
    ids=["sound", "ignores the offsets", "writes past the last sequence", "reads padding"],
)
def test_run_judges_a_kernel(tmp_path, ukd, old, new, status, message):
    dims = dict.fromkeys("qo", (4, 1, 9, 1)) | dict.fromkeys("kv", (13, 1, 4, 1))
    dims |= dict.fromkeys(LENGTHS, (4, 1, 1, 1)) | dict.fromkeys(TABLES, (4, 1, 3, 1))
    one_node("sdpa_fwd", dims, ragged=("q", "o")).save(tmp_path / "graph.json")
    folder = paged(tmp_path / "engine", old, new)
    # Reading padding shows only where the padding is NaN.
    data = ["--data", "special"] if status == "wrong" else []
    _, printed = ukd("run", tmp_path / "graph.json", "-d", folder, "--no-builtin", "--device", "cpu", "--json", *data)
    report = json.loads(printed)
    assert (report["status"], message in report.get("message", "")) == (status, True), report
