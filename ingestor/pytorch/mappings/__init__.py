"""How PyTorch's operators are written in hipDNN's ops. Importing a family enters it in the table."""

from collections.abc import Sequence
from typing import Any

from ingestor.pytorch.draft import GraphDraft, Input, Squeezed, Translation, Unmapped
from ingestor.pytorch.forms import Form
from ingestor.pytorch.mappings import attention, norms, pointwise, products, reductions  # noqa: F401
from ingestor.pytorch.mappings.table import ELEMENTWISE, MAIN_OPS, MAPPERS
from ingestor.pytorch.program import AtenCall, AtenProgram

__all__ = ["ELEMENTWISE", "MAPPERS", "main_op", "main_ops", "translate"]


def main_op(node: Any) -> str | None:
    """An op of hipDNN's that a traced call's graph is sure to have. A cast has none."""
    op = MAIN_OPS[node.target]
    if op == "convolution_fwd" and node.args[6]:
        return "convolution_bwd_data"
    return "convolution_bwd_filter" if op == "convolution_bwd_data" and not node.args[-1][0] else op


def main_ops(nodes: Sequence[Any]) -> list[str]:
    return [*filter(None, map(main_op, nodes))]


def translate(program: AtenProgram, forms: Sequence[Form], channels_last: bool) -> Translation:
    """The graph of a program, for the forms of its inputs and then its outputs. Raises GraphError if it has none."""
    draft = GraphDraft(forms, channels_last)

    def apply(call: AtenCall, number: int) -> Any:
        if any(each is None or isinstance(each, Squeezed) for each in _operands(program.calls[number], call)):
            raise Unmapped("hipDNN does not give a result in the form in which it is used")
        draft.used = program.used_results(number)
        result = MAPPERS[call.op](draft, *call.args, **call.kwargs)
        return result if type(result) is tuple else (result,)

    return draft.finish(program.run([Input(*each) for each in enumerate(forms)], apply), forms)


def _operands(written: AtenCall, filled: AtenCall) -> list[Any]:
    """The arguments that were not None before the values were filled in."""
    pairs = zip((*written.args, *written.kwargs.values()), (*filled.args, *filled.kwargs.values()), strict=True)
    return [value for argument, value in pairs if argument is not None]
