"""The checks that a UDD's formulas get, made on the launches that a native plan builder returns."""

from numbers import Integral, Real

from msgspec.structs import replace

from ingestor.loading.kernel import Kernel
from ingestor.loading.limits import Limits, as_whole
from ingestor.loading.pack import Pack
from ingestor.loading.tensors import TensorUse, tensor_conditions, tensor_with
from ingestor.recipe import Launch, Pointer, RuntimeScalar, Scalar
from ingestor.selection.natives import Launches
from ingestor.selection.specialising import built_natively
from umd.expr import Binding, Expr
from umd.expr.tree import GRAPH_SLOT, SYMBOLS_SLOT, constant
from umd.files.errors import UkdError
from umd.graph import Graph, Tensor


def unfit_launches(pack: Pack, binding: Binding, kernel: Kernel) -> str | None:
    """Why the kernel's launches cannot run on the bound graph and device, if they cannot."""
    if not all(code.path for code in kernel.code.values()):
        # Only hipDNN can launch it, so there are no sources to give the builder.
        return None
    built = built_natively(pack, binding, kernel)
    if not all(isinstance(each, Launch) and len(each.grid) == len(each.block) == 3 for each in built.launches):
        symbol = pack.udd.descriptor.dispatch_symbol
        raise UkdError(f'the plan builder "{symbol}" must make each launch a Launch whose grid and block have 3 sizes')
    graph: Graph = binding[GRAPH_SLOT]
    bound = {name: binding[variable.slot] for name, variable in pack.scope.tensors.items()}
    labels = {each.uid: f"${name}" for name, each in {**binding[SYMBOLS_SLOT], **bound}.items() if type(each) is Tensor}
    uses = []
    for argument in (argument for launch in built.launches for argument in launch.arguments):
        if not isinstance(argument, Pointer | RuntimeScalar) or argument.uid is None:
            continue
        if not (tensor := graph.tensors.get(argument.uid)):
            return f'the argument "{argument.name}" is uid {argument.uid}, which no tensor has'
        scalar_type = argument.type if isinstance(argument, RuntimeScalar) else None
        if scalar_type and not tensor.is_runtime_pass_by_value:
            return f'the argument "{argument.name}" is a RuntimeScalar, but {tensor.label} is not passed by value'
        uses.append(TensorUse(replace(tensor_with(constant(tensor.uid)), label=labels.get(tensor.uid)), scalar_type))
    decline = tensor_conditions(uses, pack.criteria_read, pack.dispatch.place).first_unmet(binding)
    decline = decline or _limits(pack, built).first_unmet(binding)
    return decline.cause if decline else None


def _limits(pack: Pack, built: Launches) -> Limits:
    limits, place = Limits(pack.scope), pack.dispatch.place
    limits.add_workspace(_whole(built.workspace_bytes), place)
    for launch in built.launches:
        grid, block = list(map(_whole, launch.grid)), list(map(_whole, launch.block))
        limits.add_launch(grid, block, _whole(launch.shared_mem_bytes), place)
        for scalar in (argument for argument in launch.arguments if isinstance(argument, Scalar)):
            for value in scalar.value if isinstance(scalar.value, tuple) else [scalar.value]:
                limits.add_scalar(scalar.name, scalar.type, (_number if scalar.type == "f32" else _whole)(value), place)
    return limits


def _number(value: object) -> Expr:
    """A constant for a number of Python's or NumPy's. Anything else is unknown."""
    if isinstance(value, Integral):
        return constant(int(value))
    return constant(float(value) if isinstance(value, Real) else None)


def _whole(value: object) -> Expr:
    return as_whole(_number(value))
