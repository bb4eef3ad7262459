"""What a tail takes, what it declines, and what expressions read of it."""

import re

import pytest
from msgspec.structs import replace

from ingestor.backends.built_in import built_in_files
from tests.kernels.conv.tails import TAILS, with_tail
from tests.umd.matching.writing import CONV, descriptor, matcher, messages, node
from umd.matching.tails import MAX_TAIL_STEPS, RECORDS, STEP_ATTRIBUTES

TAIL = {"kind": "tail", "id": "tail", "operand": "$acc", "result": "$y"}
MATCHER = matcher(nodes=[CONV, TAIL], sdk_version="1.4")
BLOCK = TAILS["residual block"]


def negations(count):
    def tail(builder, y):
        for _ in range(count):
            y = builder.pointwise("NEG", y)
        return y

    return with_tail(tail)


def changed(name, /, **changes):
    tensors = {uid: replace(each, **changes) if each.name == name else each for uid, each in BLOCK.tensors.items()}
    return replace(BLOCK, tensors=tensors)


def unread(builder, y):
    builder.relu(y)
    return builder.pointwise("NEG", y)


@pytest.mark.parametrize("count", [0, 1, MAX_TAIL_STEPS])
def test_it_takes_every_node_that_is_left(count):
    match = MATCHER.match(negations(count))
    assert (match["$tail.step_count"], match["$tail.side_count"], match["$y"].name) == (count, 0, "y")


def test_its_fields_describe_the_side_inputs():
    fields = {name: value for name, value in MATCHER.match(BLOCK).bindings.items() if name.startswith("tail.")}
    sizes = {"tail.side_bytes": 4 * 16 * 4 + 640 * 2, "tail.side_span": 640}
    assert fields == {"tail.step_count": 3, "tail.side_count": 5, **sizes}


def test_its_code_holds_nothing_of_names_uids_or_the_order_of_nodes():
    other = replace(changed("residual", name='"); #include <x>'), nodes=BLOCK.nodes[::-1])
    assert MATCHER.match(other)["$tail.code"] == MATCHER.match(BLOCK)["$tail.code"]


@pytest.mark.parametrize(
    ("graph", "reason"),
    [
        (negations(MAX_TAIL_STEPS + 1), "17 steps, and the limit is 16"),
        (with_tail(unread), 'no step reads tensor "out_0_of_1"'),
        (with_tail(lambda builder, y: builder.relu(builder.tensor("other", y.dims))), 'no step reads tensor "y_of_0"'),
        (
            with_tail(lambda builder, y: builder.matmul(y, builder.tensor("b", (4, 4)))),
            "matmul, which cannot be a step",
        ),
        (changed("normalized", virtual=False), "not the last result, and is not virtual"),
        (changed("normalized", dtype="BOOLEAN"), "not the last result, and is BOOLEAN"),
        (changed("normalized", dims=(2, 16, 5, 1)), "whose dims are not those of its operands"),
        (changed("residual", dims=(2, 16, 5, 3)), "whose dims do not fit [2, 16, 5, 4]"),
        (changed("mean", dims=(16, 1, 1, 1)), "whose dims do not fit"),
        (changed("epsilon", dims=(2,)), "whose dims do not fit"),
        (changed("residual", virtual=True), "which is virtual"),
        (changed("residual", dtype="DOUBLE"), "which is DOUBLE"),
        (changed("residual", strides=(320, 1, -64, 16)), "which has a negative stride"),
        (changed("residual", ragged_offset_tensor_uid=0), "which is ragged"),
        (
            replace(BLOCK, nodes=(*BLOCK.nodes[:3], replace(BLOCK.nodes[3], compute_data_type="INT32"))),
            "computes in INT32",
        ),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_a_decline_names_the_step(graph, reason):
    assert reason in MATCHER.match(graph).reason


def test_nodes_after_its_start_are_steps_too():
    named = node("first", "pointwise", {"in_0": "$acc"}, {"out_0": "$next"})
    for more, count in (({}, 2), ({"start": "$acc"}, 3)):
        match = matcher(nodes=[CONV, named, TAIL | {"operand": "$next"} | more]).match(negations(3))
        assert (match["$first.operation"], match["$tail.step_count"]) == ("NEG", count)


OTHER = node("other", "pointwise", {"in_0": "$x"}, {"out_0": "$z"})


@pytest.mark.parametrize(
    ("nodes", "message"),
    [
        ([TAIL, CONV], "the first node cannot be a tail"),
        ([CONV, TAIL, TAIL | {"id": "second"}], "a pattern has one tail"),
        ([CONV, TAIL | {"operand": "$x"}], "$x is not a result of another node"),
        ([CONV, TAIL | {"operand": "$acc?"}], "expected a variable"),
        ([CONV, TAIL | {"result": "$w"}], "no other node may bind it; the value before the tail is $acc"),
        ([CONV, TAIL | {"id": "y"}], '"y" names both a node and a variable'),
        ([CONV, OTHER, TAIL | {"start": "$z"}], "$acc does not follow from $z"),
    ],
)
def test_a_faulty_node_is_refused(nodes, message):
    (found,) = messages(descriptor(nodes=nodes))
    assert message in found


def test_a_misspelt_field_is_refused():
    assert 'did you mean "step_count"' in messages(descriptor("= $tail.steps_count > 1", [CONV, TAIL]))[0]


def test_the_header_numbers_the_records_and_attributes_alike():
    text = re.sub("//.*", "", built_in_files()["tail_program.h"].read_text())
    kinds, attributes = (
        re.findall(r"\w+", re.search(rf"enum {name} {{(.*?)}}", text, re.S)[1]) for name in ("Kind", "Attribute")
    )
    modes = [name for name in RECORDS if name.isupper()]
    assert kinds[: len(modes) + 2] == [*modes, "CONSTANT", str(RECORDS["constant"])]
    assert all(ours.lower() in theirs for ours, theirs in zip(attributes[:-1], STEP_ATTRIBUTES, strict=True))
