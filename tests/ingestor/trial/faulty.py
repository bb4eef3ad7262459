"""A kernel that goes wrong in whichever way it is asked to."""

import re
from pathlib import Path

from ingestor.recipe import Launch, Pointer, Recipe, Scalar, Source, Workspace
from umd.graph import GraphBuilder

SOURCE = Path(__file__).with_name("faulty.hip")
FAULTS = re.findall(r"\w+", re.search(r"enum Fault \{(.*?)\}", SOURCE.read_text(), re.DOTALL)[1])
ROWS, COLUMNS, PITCH = 4, 5, 8


def copy_graph(operation="IDENTITY", alignment=16):
    builder = GraphBuilder("copy")
    x = builder.tensor("x", (ROWS, COLUMNS), strides=(PITCH, 1), alignment=alignment)
    builder.output(builder.pointwise(operation, x), "y", strides=(PITCH, 1), alignment=alignment)
    return builder.build()


def recipe(graph, fault="NONE", entry="copy_rows"):
    (x,), (y,) = graph.inputs, graph.outputs
    numbers = {"rows": ROWS, "columns": COLUMNS, "pitch": PITCH, "fault": FAULTS.index(fault)}
    arguments = (
        Pointer("x", x.uid),
        Pointer("y", y.uid),
        Workspace("scratch"),
        *(Scalar(name, "i32", value) for name, value in numbers.items()),
    )
    launch = Launch(Source(SOURCE, entry), (1, 1, 1), (1, 1, 1), 0, arguments)
    return Recipe("test:copy", fault, graph, (launch,), 4 * ROWS * COLUMNS, frozenset({(y.uid, x.uid)}))


# What a trial should say of each fault that leaves the device usable.
FINDINGS = [
    ("WRONG_VALUE", "wrong", '1 of 20 elements of "y" are wrong: [2, 1] is'),
    ("HALF_WRITTEN", "unwritten", '10 of 20 elements of "y" were never written: [2, 0]'),
    ("PAST_THE_END", "out_of_bounds", 'wrote past the end of "y", at offset 29'),
    ("BEFORE_THE_START", "out_of_bounds", 'wrote before the start of "y", at offset -3'),
    ("INTO_A_GAP", "out_of_bounds", 'wrote into a gap of "y", at offset 5'),
    ("CHANGES_INPUT", "input_changed", '1 of 20 elements of "x" were changed: [1, 2] went from'),
    ("PAST_THE_INPUT", "out_of_bounds", 'wrote past the end of "x", at offset 30'),
    ("READS_A_GAP", "wrong", "[1, 0] is nan"),
    ("PAST_THE_WORKSPACE", "out_of_bounds", 'wrote past the end of "workspace", at offset 20'),
    ("STALE_WORKSPACE", "wrong", "[0, 0] is nan"),
    ("CLEARS_FIRST", "wrong", 'in place on "x": 20 of 20'),
]
