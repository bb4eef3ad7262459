import json
import textwrap
from collections.abc import Iterable

import click

from ingestor.cli.common import json_option, say, say_json, say_table
from umd.graph import ENUMS, OPS
from umd.graph.registry import require_op
from umd.graph.spec import Attribute, Edge, Op


@click.command()
@click.argument("opcode", required=False, metavar="[OP]", help="Such as matmul.")
@json_option
def command(opcode: str | None, as_json: bool) -> None:
    """List the ops, or show the edges and attributes of one."""
    if opcode is None and as_json:
        say_json({"ops": [_describe(op) for op in OPS.values()]})
    elif opcode is None:
        say_table(("op", "required operands -> results"), ((name, _signature(OPS[name])) for name in sorted(OPS)))
    elif as_json:
        say_json(_describe(require_op(opcode)))
    else:
        _show(require_op(opcode))


def _signature(op: Op) -> str:
    def required(edges: Iterable[Edge]) -> str:
        return ", ".join(edge.name for edge in edges if not edge.optional) or "(a list)"

    return f"{required(op.inputs.values())} -> {required(op.outputs.values())}"


def _default(attribute: Attribute) -> object:
    return [] if isinstance(attribute.default, bytes) else attribute.default


def _describe(op: Op) -> dict[str, object]:
    def edges(items: Iterable[Edge]) -> list[dict[str, object]]:
        return [{"name": e.name, "field": e.field, "optional": e.optional, "vector": e.vector} for e in items]

    return {
        "opcode": op.opcode,
        "aliases": op.aliases,
        "type": op.table,
        "operands": edges(op.inputs.values()),
        "results": edges(op.outputs.values()),
        "attributes": [
            {
                "name": attribute.name,
                "kind": attribute.kind,
                "optional": attribute.optional,
                "default": _default(attribute),
                "values": ENUMS.get(attribute.enum or ""),
            }
            for attribute in op.attributes.values()
        ],
        "flops": op.flops,
        "flops_let": op.flops_let,
    }


def _attribute_row(attribute: Attribute) -> tuple[str, str, str]:
    default = "unset" if attribute.optional else json.dumps(_default(attribute))
    return attribute.name, attribute.enum or attribute.kind, default


def _variable(edge: Edge) -> str:
    if edge.vector:
        return "(a list)"
    return f"${edge.name}?" if edge.optional else f"${edge.name}"


def _show(op: Op) -> None:
    also = "".join(f", also {alias}" for alias in op.aliases)
    say(f'{op.opcode}{also} ("type": "{op.table}" in a graph)\n')
    say_table(
        ("edge", "role", "bind as", "graph field"),
        (
            (edge.name, role, _variable(edge), edge.field)
            for role, edges in (("operand", op.inputs), ("result", op.outputs))
            for edge in edges.values()
        ),
    )
    if op.attributes:
        say()
        say_table(("attribute", "type", "default"), map(_attribute_row, op.attributes.values()))
    for enum in dict.fromkeys(attribute.enum for attribute in op.attributes.values() if attribute.enum):
        say("\n" + textwrap.fill(f"{enum}: {', '.join(ENUMS[enum])}", 100, subsequent_indent="  "))
