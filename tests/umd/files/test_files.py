"""Files as people save them, the JSON Schema, and the commands."""

import codecs
import json
from pathlib import Path

import pytest
from jsonschema import Draft202012Validator

from tests.umd.matching.writing import CONV, HEADER, conv_relu, descriptor, faults, matcher
from umd import DescriptorError, Diagnostic, Matcher
from umd.files import jsonc

REPOSITORY = Path(__file__).parents[3]
ATTENTION, ATTENTION_GRAPH = (REPOSITORY / "examples" / f"attention_fwd{suffix}.json" for suffix in (".umd", ""))
KERNEL = ("--kernel", "head_dim=128", "--kernel", "block_kv=64")
TEXT = json.dumps(descriptor("$x.packed", name='Größe // /* not a comment */ "]'), indent=1, ensure_ascii=False)
EXTENDED = descriptor(
    {"!!": "$x.packed", "_why": "anywhere"},
    [CONV | {"x-note": 1}],
    **{"$schema": "umd.json", "provenance": {"by": []}, "x-team": None, "_comment": "text"},
)


@pytest.mark.parametrize(
    "data",
    [
        codecs.BOM_UTF8 + TEXT.encode(),
        TEXT.replace("\n", "\r\n").encode(),
        TEXT.encode("utf-16"),
        f"// before\n/* and\nmore */{TEXT}// after".encode(),
        TEXT.replace("\n }", ",\n }").replace("\n ]", ",\n ]").replace("\n}", ",\n}").encode(),
    ],
    ids=["BOM", "CRLF", "UTF-16", "comments", "trailing commas"],
)
def test_a_file_reads_the_same_however_it_was_saved(data, tmp_path):
    (file := tmp_path / "a.umd.json").write_bytes(data)
    assert Matcher.load(file).descriptor == Matcher.from_json(TEXT).descriptor


@pytest.mark.parametrize(
    ("data", "line", "message"),
    [
        (b"", 1, "not JSON: the document is empty"),
        (b"[1]", 1, "expected an object, found [1]"),
        ('{"é": "éééééééé"\n"b": 2}'.encode(), 2, "not JSON: missing a comma or '}' after an object member"),
        (b'{"a": 1,\n "b": {"a": 1, "c": 2,\n"\\u0063": 3}}', 3, 'the key "\\u0063" is repeated'),
        (b'{"a": 1, "a": "\\u003a"}', 1, 'the key "a" is repeated'),
        (b"{}\n{}", 2, "not JSON: the document root must not be followed by other values"),
        (b'{"a": 1}\n\0{', 2, "not JSON: it holds a NUL character"),
        (b'{\n"name": "Gr\xf6\xdfe"}', 2, "the text is not valid Unicode; save the file as UTF-8"),
        (b'{"a": ' + b"9" * 5000 + b"}", 1, "not JSON: invalid integer value"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_text_that_is_not_a_descriptor(data, line, message, tmp_path):
    (file := tmp_path / "a.umd.json").write_bytes(data)
    with pytest.raises(DescriptorError) as refusal:
        Matcher.load(file)
    assert str(refusal.value) == f"{file}:{line}: error: {message}"


def test_extension_keys_are_ignored_at_any_depth():
    assert Matcher.from_json(EXTENDED).descriptor == matcher({"!!": "$x.packed"}, [CONV]).descriptor


def test_the_error_folds_faults_of_one_kind_and_holds_all():
    with pytest.raises(DescriptorError, match=r"\n +and 29 more of this kind in 1 file: ") as refusal:
        matcher({"and": [*(f"$x.field{index}" for index in range(30)), {"nand": []}, {"nor": []}, {"xor": []}]})
    assert str(refusal.value).count(": error: ") == 1 + 3
    assert len(refusal.value.diagnostics) == 33


def test_the_error_shows_the_first_kinds_of_fault_and_counts_the_rest():
    faults = [Diagnostic("error", "a", 1, "", "x" * kind + f" {each}") for kind in range(23) for each in range(4)]
    assert str(DescriptorError(faults)).endswith("\nand 12 more")


def test_check_folds_across_files_and_can_list_each_fault(ukd, tmp_path):
    for index in range(5):
        (tmp_path / f"m{index}.umd.json").write_text(f'{{"key{index}": 1, "key{index}": 2}}')
    status, printed = ukd("check", tmp_path, "--no-builtin")
    assert (status, printed.count(": error: ")) == (1, 1)
    assert printed.splitlines()[-2:] == [
        "     and 4 more of this kind in 4 files: m1.umd.json:1, m2.umd.json:1, m3.umd.json:1, ...",
        "5 files checked: 5 errors",
    ]
    assert ukd("check", tmp_path, "--no-builtin", "--all")[1].count(": error: ") == 5
    assert len(json.loads(ukd("check", tmp_path, "--no-builtin", "--json")[1])["diagnostics"]) == 5


@pytest.fixture
def schema(ukd):
    status, printed = ukd("schema", "umd")
    assert status == 0
    Draft202012Validator.check_schema(json.loads(printed))
    return Draft202012Validator(json.loads(printed))


def test_the_schema_accepts_our_matchers_and_refuses_a_wrong_key(schema):
    for file in [ATTENTION, *(REPOSITORY / "descriptors").rglob("*.umd.json")]:
        schema.validate(jsonc.parse(file.read_bytes()))
    schema.validate(EXTENDED)
    assert faults(wrong := descriptor(nodes=[CONV | {"inputs": {}}])) and not schema.is_valid(wrong)


def test_hipdnn_s_own_matchers_load_and_fit_the_schema(schema, shared_data):
    files = list(shared_data.rglob("*.umd.json"))
    assert files
    for file in files:
        assert Matcher.load(file).diagnostics == []
        schema.validate(jsonc.parse(file.read_bytes()))


def test_match_prints_the_bindings(ukd):
    status, printed = ukd("match", ATTENTION, ATTENTION_GRAPH, *KERNEL)
    assert status == 0
    assert printed.startswith("flash attention forward, grouped-query, 16-bit   matched\n")
    for part in ("batch = 2, heads = 8, seq = 2048, dim = 128", "$bias   present = false", "causal = true"):
        assert part in printed


def test_match_prints_the_clause_that_declined(ukd):
    status, printed = ukd("match", ATTENTION, ATTENTION_GRAPH, *KERNEL, "--kernel", "block_kv=48")
    line = ATTENTION.read_text().partition("divisible($k.seq")[0].count("\n") + 1
    assert status == 1
    assert printed.splitlines() == [
        f"flash attention forward, grouped-query, 16-bit   declined at attention_fwd.umd.json:{line}:8",
        "  divisible($k.seq, $kernel.block_kv) is false   $k.seq = 2048, $kernel.block_kv = 48",
    ]


def test_match_as_json(ukd):
    status, printed = ukd("match", ATTENTION, ATTENTION_GRAPH, *KERNEL, "--json")
    answer = json.loads(printed)
    assert (status, answer["matched"], answer["reason"]) == (0, True, None)
    assert answer["bindings"]["let.scores"] == [2, 32, 2048, 2048]


def test_the_example_accepts_hipdnn_s_sample(ukd, shared_data):
    sample = shared_data / "graphs" / "sample_sdpa.json"
    assert ukd("match", ATTENTION, sample, *KERNEL, "--kernel", "block_kv=16")[0] == 0


@pytest.mark.parametrize(
    ("source", "options", "status", "part"),
    [
        (descriptor({"<": ["$kernel.a", "$kernel.b"]}), (), 1, "with --kernel a=VALUE --kernel b=VALUE"),
        (HEADER | {"criteria": "$x.packed"}, (), 1, "the matcher has no pattern"),
        (HEADER | {"match_symbol": "f"}, (), 2, "a native matcher runs only in its pack"),
        (descriptor("$x.paked"), (), 2, 'did you mean "packed"'),
        (descriptor({"==": ["$device.arch", "cpu"]}), (), 0, "matched"),
        (descriptor({"==": ["$device.warp_size", 64]}), ("--device", "gfx1100"), 1, "$device.warp_size = 32"),
        (descriptor({"==": ["$x.stride_order", [3, 0, 2, 1]]}), (), 1, "warning: [3, 0, 2, 1] is"),
        (descriptor(name="\x1b[2J"), (), 0, "\\x1b[2J   matched"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_match_says_what_to_do(source, options, status, part, ukd, tmp_path):
    (file := tmp_path / "a.umd.json").write_text(json.dumps(source))
    conv_relu().save(graph := tmp_path / "graph.bin")
    found_status, printed = ukd("match", file, graph, *options)
    assert (found_status, part in printed) == (status, True), printed


def test_a_missing_file_is_named(ukd, tmp_path):
    status, printed = ukd("match", tmp_path / "none.umd.json", ATTENTION_GRAPH)
    assert status == 2
    assert "none.umd.json:1: error: cannot be read: No such file or directory" in printed


@pytest.mark.parametrize(
    ("item", "count", "message"),
    [(b"1", jsonc.MAX_VALUES + 2, "8,000,000 values"), (b"{}", jsonc.MAX_CONTAINERS, "2,000,000 lists and objects")],
)
def test_a_dense_file_is_refused_before_it_is_parsed(item, count, message, monkeypatch):
    monkeypatch.setattr(jsonc, "_decode", None)
    with pytest.raises(jsonc.JsonError, match=f"more than the limit of {message}"):
        jsonc.parse(b"[" + (item + b",") * (count - 1) + item + b"]")


def test_a_fault_far_into_a_file_is_placed():
    padding = {"x-padding": list(range(10_000))}
    text = json.dumps(padding | descriptor("$x.pakced"), indent=1)
    (fault,) = faults(text)
    assert "pakced" in text.splitlines()[fault.line - 1]
