"""`ukd coverage`"""

import json

import pytest

from tests.ingestor.authoring import Authored, negation
from umd import GraphBuilder


@pytest.fixture
def engine(tmp_path):
    return Authored(tmp_path / "engine")


@pytest.fixture
def cover(ukd, engine, tmp_path):
    """Runs the command on rows of a width, a type and an operation."""

    def cover(rows, *options):
        negation().save(tmp_path / "rows.json")
        (tmp_path / "rows.csv").write_text("\n".join(["x.dims[1],dtype,operation", *rows.split()]))
        status, printed = ukd("coverage", tmp_path / "rows.csv", "-d", engine.write(), "--no-builtin", *options)
        return status, json.loads(printed) if "--json" in options else printed

    return cover


def reasons(report):
    return [(each["reason"], each["count"]) for each in report["declined"]]


def test_declines_are_grouped_by_their_clause(cover, engine):
    engine.clauses.append({"<": ["$x.numel", 100]})
    rows = "1 2 30 40 50 1,half 2,double 1,,abs"
    status, report = cover(rows, "--json", "--device", "gfx942")
    assert (status, report["target"], report["problems"], report["served"]) == (1, "gfx942", 8, 2)
    assert reasons(report) == [
        ("$x.numel < 100 is false", 3),
        ("$x.dtype == $kernel.dtype is false", 2),
        ('$neg.operation == "NEG" is false', 1),
    ]
    assert report["never_chosen"] == [{"engine": "test:neg", "pack": "kdp", "kernel": "b256", "applies": True}]
    printed = cover(rows)[1]
    assert "2 (25.0%) of 8 problems" in printed and "such as rows/rows_x.dims[1]=30: $x.numel = 120" in printed


def test_a_limit_is_one_reason_whatever_the_values(cover):
    ((reason, count),) = reasons(cover(f"{2**30} {2**31}", "--json")[1])
    assert count == 2 and "..." in reason and "i32" in reason


def test_the_reason_is_that_of_the_nearest_pack(cover, engine):
    engine.clauses += [{"<": ["$x.numel", 10]}, {"<": ["$x.numel", 20]}]
    near = engine.add(
        "umd", "near", nodes=engine.umd["nodes"], criteria={"and": [{"<": ["$x.numel", 30]}, *engine.clauses[:3]]}
    )
    engine.add_pack("wide", engine.kernel("b32", block=32), matchers=[near["id"]])
    _, report = cover("1 6 9", "--json")
    assert [(each["reason"], each["pack"]) for each in report["declined"]] == [
        ("$x.numel < 30 is false", "test:neg / wide")
    ]
    shares = {each["name"]: (each["served"], each["chosen"]) for each in report["engines"][0]["packs"]}
    assert (shares, report["engines"][0]["served"]) == ({"kdp": (1, 1), "wide": (2, 1)}, 2)


@pytest.mark.parametrize(("priority", "tied"), [(0, 0), (1, 2), (2, 0)])
def test_packs_tie_where_only_an_id_decides(cover, engine, priority, tied):
    engine.add_pack("other", engine.kernel("b32", block=32) | {"priority": priority})
    status, report = cover("1 2", "--json")
    assert (status, sum(len(tie["problems"]) for tie in report["ties"])) == (0, tied)


def test_engines_of_one_root_tie(cover, engine):
    Authored(engine.folder / "second", "test:second").write()
    assert "test:neg / kdp and test:second / kdp, on 1 problem" in cover("1")[1]


def test_a_missing_op_is_named_with_a_file_to_start_from_and_no_idle_built_in_pack(ukd, tmp_path):
    builder = GraphBuilder()
    a, b, bias = (builder.tensor(name, (4, 4)) for name in ("a", "b", "bias"))
    builder.output(builder.add(builder.matmul(a, b), bias), "y")
    builder.build().save(tmp_path / "linear.json")
    status, printed = ukd("coverage", tmp_path, "MIOpenDriver conv -n 1", "--device", "gfx942")
    assert status == 1 and "ukd:conv_fwd" in printed
    assert printed.endswith(f"1 problem: no pack is for matmul\n    such as {tmp_path / 'linear.json'}\n")
    assert "0 (0.0%)   0 (0.0%)" not in printed and "ukd:relu" not in printed


def test_a_relaxation_serves_only_where_it_is_allowed(cover, engine):
    engine.kdp["relaxations"] = ["rough"]
    status, printed = cover("1")
    assert status == 1 and "--allow rough" in printed
    assert cover("1", "--allow", "rough")[0] == 0


@pytest.mark.parametrize(
    ("command", "status", "words"),
    [
        ("conv -n 1", 0, "1 (100.0%) of 1 problem."),
        ("conv -F 2", 1, "1 problem: no pack is for convolution_bwd_data"),
        ("conv -n 1; MIOpenDriver bnorm -n 1", 1, "and 1 more could not be read"),
    ],
)
def test_only_what_was_checked_counts_as_served(ukd, command, status, words):
    found, printed = ukd("coverage", f"MIOpenDriver {command}", "--device", "gfx942")
    assert found == status and words in printed
