"""The exported selection gives what Python's does."""

import itertools
import json
import shutil
from random import Random
from typing import get_args

import numpy as np
import pytest
from msgspec.structs import replace

from ingestor import Library
from ingestor.archs import ARCHS
from ingestor.backends import find_target
from ingestor.backends.targets import arch_runs
from ingestor.export.heuristics import MODELS
from ingestor.export.refusals import REFUSED_ADAPTERS
from ingestor.verify.rule import PackRule
from tests.conftest import EXHAUSTIVE
from tests.docs.pages import REPOSITORY
from tests.ingestor.authoring import negation
from tests.ingestor.export.samplers import BUILT_FOR, HOSTILE, RANKED, write_samplers
from tests.ingestor.export.twins import built_twins
from tests.kernels.conv.cases import CASES
from tests.kernels.conv.copy_engine import TMA_CASES
from tests.kernels.conv.tails import TAILS
from tests.umd.expr.generating import random_binding
from uhd.models import flatbuffer
from uhd.models.format import Adapter
from umd import Graph, GraphBuilder, Tensor
from umd.expr import Expr
from umd.expr.core import CORE
from umd.expr.tree import walk
from umd.files.diagnostics import has_errors
from umd.files.errors import GraphError
from umd.graph import OPS
from umd.graph.numbers import ARRAY_DTYPES, DTYPE_BITS
from umd.testing.explorer import Explorer

RELEASED = REPOSITORY / "tests" / "released" / "d27dde1" / "conv"
# A search takes seconds to find a graph for one of these packs, so they get the kernels' own cases.
HARD_TO_REACH = "band", "sliced", "streamed", "tma", "mma", "wgmma"


@pytest.fixture(scope="module")
def twins(tmp_path_factory):
    # The released model is moved to another arch, so that it does not hide the shipped one.
    released = shutil.copytree(RELEASED, tmp_path_factory.mktemp("released"), dirs_exist_ok=True)
    for file in released.glob("*.uhd.json"):
        file.write_text(file.read_text().replace('"arch": "sm_90"', '"arch": "sm_89"'))
    library = Library(write_samplers(tmp_path_factory.mktemp("engines")), released, cache_size=0)
    assert not has_errors(library.diagnostics), "\n".join(map(str, library.diagnostics))
    with built_twins(library, tmp_path_factory.mktemp("twins")) as twins:
        yield twins


def explored(pack, arch, count, misses):
    """Graphs that the pack accepts, graphs that one clause declines, and others near those."""
    rule = PackRule(pack, find_target(arch))
    if not rule.is_usable:
        return []
    explorer = Explorer(rule, rule.space, random := Random(0))
    cases = [explorer.accepted(3), *itertools.islice(explorer.afresh(), count)]
    if misses and explorer.pool:
        cases += [
            explorer.near_miss(clause, 1) for clause in random.sample(pack.clauses, min(misses, len(pack.clauses)))
        ]
        cases += itertools.islice(explorer.neighbours(), 2 * misses)
    return [case.graph for case in cases if case and case.graph]


def test_the_built_in_engines_and_the_tutorial_s_on_generated_graphs(twins):
    engines = [engine for engine in twins.library.engines if not engine.name.startswith("test:")]
    verdicts = set()
    for engine in engines:
        for pack in (pack for pack in engine.packs if EXHAUSTIVE or not pack.name.startswith(HARD_TO_REACH)):
            arch = "sm_90" if PackRule(pack, find_target("sm_90")).is_usable and len(engine.packs) > 3 else "gfx942"
            for graph in explored(pack, arch, 1, 2):
                verdicts.add((engine.name, bool(twins.agree(graph, arch, allow=sorted(pack.relaxations), every=9))))
    assert verdicts == {(engine.name, verdict) for engine in engines for verdict in (False, True)}
    assert "acme:linear" in dict(verdicts)


def test_the_packs_that_are_hard_to_reach(twins):
    packs = twins.library.engine("ukd:conv_fwd").packs
    unseen = {pack.name for pack in packs if pack.name.startswith(HARD_TO_REACH)}
    for case in (*CASES.values(), *TMA_CASES.values()):
        offered = twins.agree(graph := case.graph(), "sm_90", allow=["tf32"], every=0).candidates
        for family in unseen & {each.metadata["family"] for each in offered}:
            assert twins.agree(graph, "sm_90", knobs=[f"family={family}"], allow=["tf32"], every=2)
            unseen.remove(family)
    assert not unseen


@pytest.mark.parametrize("arch", ["sm_90", "gfx942:sramecc+:xnack-", "gfx1100", "cpu"])
def test_convolutions_with_the_shipped_model_and_without(twins, arch):
    for case in Random(arch).sample(list(CASES.values()), 6):
        assert twins.agree(case.graph(), arch, allow=["winograd"], every=9)
    graph = CASES["3x3"].graph()
    assert twins.agree(graph, arch, knobs=["family=winograd"], every=0).best.relaxations == {"winograd"}
    assert twins.agree(graph, arch, max_workspace=0, every=0).best.workspace_bytes == 0


def test_tails_that_are_sound_and_tails_with_one_fault(twins):
    pack = next(pack for pack in twins.library.engine("ukd:conv_fwd").packs if pack.name == "direct")
    space, random, verdicts = PackRule(pack, find_target("gfx942")).space, Random(0), []
    graphs = [*TAILS.values()]
    for _ in range(80):
        case = space.make({"tail_1.present": True, "tail_2.present": True, "graph.dtype": "HALF"}, random)
        if not case:
            continue
        choice = random.choice([each for each in case.choices.values() if each.name.startswith(("tail_", "y."))])
        changed = space.make(case.values | {choice.name: random.choice(space.constants.edges(choice))})
        graphs += [changed.graph] if changed else []
    for graph in graphs:
        verdicts.append(bool(twins.agree(graph, knobs=["family=direct", "block_size=64"])))
    assert all(verdicts[: len(TAILS)]) and 0.5 < np.mean(verdicts) < 0.9


def test_a_tail_follows_a_run_time_knob_and_is_skipped_by_a_pack_that_takes_none(twins):
    for count, kernels in ((1, 2), (2, 2), (3, 1), (17, 1), (18, 0)):
        graph = chain("NEG", *["ELU_FWD"] * (count - 1))
        for knobs in [()] + [["tail_alpha=0.5"]] * (count > 1):
            offered = twins.agree(graph, knobs=knobs, allow=["tails"]).candidates
            assert [each.engine for each in offered].count("test:tails") == kernels


def test_random_expressions(twins):
    random, counts = Random(0), set()
    for _ in range(20):
        node, x, b = random_binding(random)[-3:]
        tensors = {each.uid: each for each in (x, b, Tensor(2, "y", "FLOAT", (1,), (1,))) if each}
        tensors = {uid: each if each.value else replace(each, value_type=None) for uid, each in tensors.items()}
        attributes = negation().nodes[0].attributes | node.attributes
        node = replace(
            node, inputs={"in_0": 0} | ({"in_1": 1} if b else {}), outputs={"out_0": 2}, attributes=attributes
        )
        graph, arch = Graph("", tensors, (node,)), random.choice(["gfx942", "sm_70"])
        counts.add(len(twins.agree(graph, arch, allow=["expressions"]).candidates))
    assert len(counts) > 3


def test_arithmetic_at_its_limits(twins):
    assert len(twins.agree(negation(), allow=["arithmetic"]).candidates) == 150


def test_every_field_of_every_op(twins):
    served = set()
    for pack in twins.library.engine("test:fields").packs:
        for graph in explored(pack, "gfx942", 3, 0):
            served |= {each.kernel for each in twins.agree(graph, allow=["fields"], every=99).candidates}
    assert served >= {pack.kernels[0].name for pack in twins.library.engine("test:fields").packs}


def test_constants_ragged_tensors_and_the_work_of_attention(twins):
    graphs = []
    for dtype in ARRAY_DTYPES:
        builder = GraphBuilder()
        value = True if dtype == "BOOLEAN" else 0x7B if DTYPE_BITS[dtype] == 8 else 2**24 + 1 if "INT" in dtype else 0.1
        builder.output(builder.add(builder.tensor("x", (3, 2)), builder.constant("c", value, dtype)), "y")
        graphs.append(builder.build())
    x, *others = (graph := graphs[0]).tensors.values()
    ragged = replace(x, ragged_offset_tensor_uid=others[0].uid, ragged_offset_multiplier=8)
    graphs += [replace(graph, tensors=graph.tensors | {x.uid: ragged}), replace(graph, is_override_shape_enabled=True)]
    graphs.append(attention := Graph.load(REPOSITORY / "examples" / "attention_fwd.json"))
    changes = {"causal_mask": True, "causal_mask_bottom_right": True, "alibi_mask": True, "dropout_probability": 0.5}
    changes |= {"left_bound": 4, "right_bound": 2}
    graphs += [attention.with_attribute(0, *change) for change in changes.items()]
    assert all(twins.agree(graph, allow=["fields"]) for graph in graphs)


@pytest.mark.parametrize("arch", [*ARCHS, "gfx900", "gfx1250:xnack-", "sm_70", "sm_87", "sm_121", "cpu"])
def test_every_target(twins, arch):
    assert twins.agree(negation(), arch, allow=["fields"], knobs=[f"block={1000 + OPS['pointwise'].tag}"])
    twins.agree(negation(), arch, allow=["many"], knobs=["block=300"])


def test_no_operation_or_adapter_is_left_out(twins):
    packs = [pack for engine in twins.library.engines for pack in engine.packs]
    exprs = [expr for pack in packs for expr in (*pack.clauses, *pack.dispatch.limits.tests, *pack.defines.values())]
    assert {expr.op for expr in walk(each for each in exprs if isinstance(each, Expr))} == CORE - {"symbol"}
    listed = (each for engine in twins.library.engines for each in engine.heuristics.values())
    tested = {entry.descriptor.adapter for each in listed for _, entry in each}
    assert tested == {"static_order", "formula", *MODELS} == set(get_args(Adapter)) - set(REFUSED_ADAPTERS)


def test_patterns_with_nodes_that_commute_may_be_skipped_or_are_of_any_op(twins):
    kernels = set()
    for first, has_middle, last, constant in itertools.product(("ADD", "SUB"), (0, 1), (1, 2, 3), (None, 3.0, 0.5)):
        builder = GraphBuilder()
        x, other = builder.tensor("x", (4, 4)), builder.tensor("other", (4, 4))
        z = builder.tensor("z", (4,)) if constant is None else builder.constant("z", constant)
        value = builder.pointwise(first, *((x, z) if last == 1 else (z, x)))
        value = builder.pointwise("ELU_FWD", value) if has_middle else value
        builder.output(builder.relu(value) if last == 1 else builder.matmul(*(other, value)[:: 5 - 2 * last]), "y")
        for knobs in ((), ["alpha=0.1"]):
            kernels |= {
                each.kernel for each in twins.agree(builder.build(), knobs=knobs, allow=["patterns"]).candidates
            }
    assert kernels == {"b64", "b256", "by value"}


def chain(*operations):
    builder = GraphBuilder()
    value = builder.tensor("x", (4,))
    for operation in operations:
        value = builder.pointwise(operation, value)
    builder.output(value, "y")
    return builder.build()


def test_a_long_pattern(twins):
    assert [bool(twins.agree(chain(*["NEG"] * count), allow=["long"])) for count in (17, 18, 19)] == [
        False,
        True,
        False,
    ]


def test_the_search_stops_at_its_limit(twins):
    def fan(place):
        builder = GraphBuilder()
        x = builder.tensor("x", (4,))
        for index in range(9):
            builder.output(builder.pointwise("RELU_FWD" if index == place else "NEG", x), f"y{index}")
        return builder.build()

    assert twins.agree(fan(0), allow=["long"]) and not twins.agree(fan(1), allow=["long"])


def test_a_knob_sets_the_node_that_each_pattern_names(twins):
    assert len(twins.agree(chain("ELU_FWD", "ELU_FWD"), knobs=["slope=0.5"], allow=["renamed"]).candidates) == 3


@pytest.mark.parametrize(("arch", "dims"), [("gfx942", (4, 6)), ("sm_90", (4,))])
def test_a_program_has_the_headers_that_its_defines_call_for(twins, arch, dims):
    assert len(twins.agree(negation(dims), arch, allow=["dialect"]).candidates) == 5


def test_a_code_object_is_chosen_by_its_family_and_its_features(twins):
    pytest.importorskip("elftools")
    for arch in ("gfx942", "gfx942:xnack+", "gfx942:sramecc+:xnack-", "gfx1101", "gfx90a"):
        status, text = twins.ask(negation().to_bytes(), arch, "--allow=objects", "--launches")
        runs = any(arch_runs(built, arch) for built in BUILT_FOR)
        assert status == (0 if runs else 2) and (runs or f"cannot run on {arch}" in text)


def test_a_container_gives_its_graph(twins):
    def container(members):
        return bytes(flatbuffer.build(members, b"HDGP"))

    assert twins.agree(container({0: np.frombuffer(negation().to_bytes(), "u1")}), allow=["bare"])
    assert twins.ask(container({0: np.zeros(0, "u1")}), "gfx942")[0] == 2


def test_many_kernels_knobs_and_a_cap_on_the_workspace(twins):
    for dims in ((12, 5), (2, 4), (7, 1), (60, 11), (6, 0)):
        for options in ({}, {"max_workspace": 200}, {"knobs": ["block=2.0"]}, {"knobs": ["block=true"]}):
            twins.agree(negation(dims), allow=["many"], every=0, **options)


def test_a_kernel_with_no_metadata_applies_unless_it_has_no_source(twins):
    assert twins.agree(negation(), "gfx942", allow=["bare"]) and not twins.agree(negation(), "sm_90", allow=["bare"])


def test_text_stays_text(twins):
    assert twins.agree(negation(), allow=["hostile"]).best.metadata["text"] == HOSTILE


@pytest.mark.parametrize("name", [make.__name__[1:] for make in RANKED])
def test_each_kind_of_heuristic(twins, name):
    # NumPy adds in another order, and networks run in 32 bits.
    tolerance = {"linear": 1e-12, "networks": 1e-4}.get(name, 0)
    orders = set()
    for dims, arch in itertools.product([(4, 6), (5, 70), (9, 64), (3,), (8, 300)], ["gfx942", "sm_90"]):
        selection = twins.agree(negation(dims), arch, allow=[name], every=0, tolerance=tolerance)
        orders.add(tuple(each.kernel for each in selection.candidates))
    assert len(orders) > 1


def test_the_order_of_engines(twins):
    allow, leaders = ["trees", "merged", "unseen", "table"], set()
    for dims, options in itertools.product([(4, 6), (9000, 64)], [{}, {"order": "score"}, {"engine": "test:table"}]):
        leaders.add(twins.agree(negation(dims), allow=allow, every=0, **options).best.engine)
    graph = replace(negation(), preferred_engine_id=twins.library.engine("test:merged").id)
    assert leaders | {twins.agree(graph, allow=allow, every=0).best.engine} == {f"test:{name}" for name in allow}


def test_an_estimate_follows_the_relaxations_that_are_allowed(twins):
    for more, leader in ([], "test:unseen"), (["faster"], "test:relaxed"):
        assert twins.agree(negation(), allow=["unseen", "relaxed", *more], every=0).best.engine == leader


def test_a_released_model_among_later_kernels(twins):
    for name, allow in ("graph.json", ["tf32"]), ("half.json", []):
        selection = twins.agree(Graph.load(RELEASED / name), "sm_89", allow=allow, every=0)
        assert selection.catalogs[0].ranking.heuristic == "ukd_conv_fwd-sm_90, trained"
        assert any(each.score is None for each in selection.candidates) or not allow


def test_damaged_graphs_are_refused_or_read_as_python_reads_them(twins):
    random, statuses = Random(0), set()
    sound = [CASES["3x3"].graph(), *explored(twins.library.engine("test:fields").packs[-1], "gfx942", 1, 0)]
    for data in itertools.islice(itertools.cycle([graph.to_bytes() for graph in [*sound, negation()]]), 600):
        damaged = bytearray(data[: random.randrange(len(data))] if random.random() < 0.05 else data)
        for _ in range(random.choice([1, 1, 2, 4]) if damaged else 0):
            place = random.randrange(len(damaged))
            damaged[place] = random.choice([0, 1, 4, 0x7F, 0x80, 0xFF, damaged[place] ^ 1 << random.randrange(8)])
        try:
            Graph.from_bytes(damaged)
        except GraphError:
            status, text = twins.ask(damaged, "gfx942")
            assert status == 2 and text.startswith("error: "), damaged.hex()
        else:
            status = not twins.agree(bytes(damaged), allow=["fields"], every=99)
        statuses.add(status)
    assert statuses == {0, 1, 2}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["gfx94g"], '"gfx94g" is not cpu or an arch'),
        (["sm_9"], '"sm_9" is not cpu or an arch'),
        (["gfx942:xnack"], "is not cpu or an arch"),
        (["gfx942", "--knob", "tiles=1"], 'no engine has a knob "tiles"'),
        (["gfx942", "--knob", "alpha=3"], 'the knob "alpha" takes a number from 0 to 2'),
        (["--knob=tiles=1", "gfx942"], 'no engine has a knob "tiles"'),
        (["gfx942", "--launches=0"], 'there is no option "--launches=0"'),
        (["gfx942", "--allow", "all"], 'no pack has a relaxation "all"'),
        (["gfx942", "--engine", "none"], 'no engine "none" was exported'),
        (["gfx942", "--max-workspace"], "--max-workspace needs a value"),
        (["gfx942", "--explain"], 'there is no option "--explain"'),
        ([], "Usage: ukd-select GRAPH.fb TARGET"),
    ],
)
def test_bad_input_is_named(twins, arguments, message):
    status, text = twins.ask(negation().to_bytes(), *arguments)
    assert status == 2 and message in text


def test_it_prints_the_candidates_of_ukd_select(twins, ukd, tmp_path):
    CASES["3x3"].graph().save(path := tmp_path / "graph.fb")
    ours, theirs = ukd("select", path, "--device", "sm_90", "--json"), twins.ask(path.read_bytes(), "sm_90")
    assert json.loads(theirs[1])["candidates"] == json.loads(ours[1])["candidates"] != []
    assert "`ukd convert` writes the binary form" in twins.ask(negation().to_json().encode(), "sm_90")[1]
