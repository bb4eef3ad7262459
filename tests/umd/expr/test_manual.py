"""docs/matchers.md against the code. `python -m tests.umd.expr.test_manual` rewrites its operator table."""

import re
from pathlib import Path

from umd.expr.operators import MANY, OPERATORS
from umd.expr.types import ANY, type_name
from umd.graph.fields import TENSOR_FIELDS
from umd.graph.layout import LAYOUTS
from umd.matching.scope import DEVICE_FIELDS, GRAPH_FIELDS

REPOSITORY = Path(__file__).parents[3]
PAGE = REPOSITORY / "docs" / "matchers.md"


def operator_row(name, operator):
    counts = sorted({operator.fewest, operator.most})
    count = f"{operator.fewest} or more" if operator.most == MANY else " or ".join(map(str, counts))
    types = operator.usage or ", ".join(map(type_name, operator.parameters))
    result = {None: "a number", ANY: "that type"}.get(operator.result) or type_name(operator.result)
    return f"| `{name}` | {count} | {types} | {result} | {operator.help} |\n"


def with_fresh_table(text):
    rows = "".join(operator_row(name, operator) for name, operator in OPERATORS.items())
    table = f"| Operator | Arguments | Each is | Gives | Meaning |\n|---|---|---|---|---|\n{rows}"
    before, _, after = re.split(r"<!-- /?operators -->\n", text)
    return f"{before}<!-- operators -->\n{table}<!-- /operators -->\n{after}"


def test_the_operator_table_is_fresh():
    assert PAGE.read_text() == with_fresh_table(PAGE.read_text()), "run python -m tests.umd.expr.test_manual"


def test_every_field_and_alias_is_listed():
    text = PAGE.read_text()
    assert [name for name in (*TENSOR_FIELDS, *GRAPH_FIELDS, *DEVICE_FIELDS, *LAYOUTS) if f"`{name}`" not in text] == []


if __name__ == "__main__":
    PAGE.write_text(with_fresh_table(PAGE.read_text()))
