"""Text from a descriptor cannot forge a line of a command's output, or reorder one."""

import pytest

from tests.ingestor.authoring import negation

FORGED = "neg\nresult  verified \u202eevil\u2028\x1b[2J"
ESCAPED = r"neg\nresult  verified \u202eevil\u2028\x1b[2J"


def name_a_variant(engine):
    engine.kmd["fields"].append({"name": "note", "type": "string", "tuning": True, "optional": True})
    engine.kernels[0]["variants"] = {"note": [FORGED]}


def name_a_heuristic(engine):
    uhd = engine.add("uhd", "order", adapter="static_order", static_order={})
    uhd["name"], engine.ued["heuristic"] = FORGED, uhd["id"]


@pytest.mark.parametrize(
    ("bend", "command"),
    [
        (lambda engine: engine.kernels[0].update(name=FORGED), "run"),
        (lambda engine: engine.kernels[0].update(name=FORGED), "select"),
        (lambda engine: engine.kdp.update(name=FORGED), "list"),
        (name_a_variant, "list"),
        (name_a_heuristic, "select"),
    ],
)
def test_a_name_prints_on_one_line(engine, ukd, tmp_path, bend, command):
    bend(engine)
    graph = tmp_path / "graph.fb"
    graph.write_bytes(negation().to_bytes())
    status, printed = ukd(command, "--kernels" if command == "list" else graph, "-d", engine.write(), "--no-builtin")
    assert status == 0
    assert ESCAPED in printed
    assert all(line.isprintable() for line in printed.split("\n"))


def test_a_fault_prints_on_one_line(engine, ukd):
    engine.udd["args_signature"][0]["source"]["ref"] = "$" + FORGED
    (engine.write() / "neg.udd.json").rename(engine.folder / "a\nresult.udd.json")
    status, printed = ukd("check", engine.folder)
    assert status == 1
    assert r"a\nresult.udd.json" in printed
    assert not [line for line in printed.splitlines() if line.startswith("result")]
