"""Every private name of PyTorch's compiler that the back end uses. They are the same in versions 2.11 to 2.13."""

import hashlib
import warnings
from collections.abc import Callable, Collection, Sequence
from functools import reduce
from operator import attrgetter, getitem
from typing import Any, NamedTuple

import torch
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.source import AttrSource, ImportSource
from torch._functorch import config as autograd_config
from torch._guards import TracingContext, detect_fake_mode
from torch._inductor import config, ir, lowering
from torch._inductor.compile_fx import compile_fx, compile_fx_inner
from torch._inductor.custom_graph_pass import CustomGraphPass
from torch._inductor.decomposition import select_decomp_table
from torch._inductor.graph import GraphLowering
from torch._inductor.virtualized import V
from torch._subclasses import FakeTensorMode
from torch.fx import Graph, GraphModule, Node
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_flatten, tree_unflatten

from ingestor.pytorch.forms import Form
from umd.graph.layout import Ints, channels_last

# Inside it, tensors are real again.
outside_tracing = _disable_current_modes
# Regions are found by a pass, and launched from Inductor's Python code.
_NEEDED_OPTIONS = {"use_joint_graph_passes": True, "cpp_wrapper": False, "fx_wrapper": False}


class Placement(NamedTuple):
    """What Inductor must know of a region: the order of each operand's axes, inputs first, and the outputs' types."""

    orders: Sequence[Ints | None]
    dtypes: Sequence[Any]


def inductor_options(mode: str | None, options: dict[str, Any]) -> dict[str, Any]:
    """The settings that backend="inductor" would make of these, checked as it checks them."""
    return dict(torch._TorchCompileInductorWrapper(mode, options, None).config)


def inductor_option(options: dict[str, Any], name: str) -> Any:
    return options[name] if name in options else getattr(config, name)


def reset_inductor() -> None:
    torch._TorchCompileInductorWrapper("reduce-overhead", None, None).reset()


def compile_with_inductor(
    module: GraphModule,
    inputs: Sequence[Any],
    options: dict[str, Any],
    kept: Collection[Any],
    opened: dict[Any, Any],
    rewrite: Any,
) -> Any:
    """Compiles as Inductor does, but first calls `rewrite` on the ATen graph, with the `kept` operators still whole.

    In training that graph holds the forward and the backward pass. `rewrite` says if it has put channels last.
    `opened` has decompositions beyond Inductor's own.
    """
    for name, needed in _NEEDED_OPTIONS.items():
        if inductor_option(options, name) != needed:
            warnings.warn(f"ukd takes no region, because Inductor's option {name} is {not needed}", stacklevel=1)
            return compile_fx(module, inputs, config_patches=options)
    table = {op: function for op, function in select_decomp_table().items() if op not in kept}
    held_back = select_decomp_table().keys() - table.keys()
    step = _Rewriting(rewrite, held_back, inductor_option(options, "joint_custom_pre_pass"))
    # The pass may change the layout setting, so it is patched, to be put back afterwards.
    forces_layout = inductor_option(options, "force_layout_optimization")
    weights = [*module.named_parameters(remove_duplicate=False), *module.named_buffers(remove_duplicate=False)]
    # A hit in this cache would skip the pass. Inductor's own cache, which comes after the pass, still serves.
    with autograd_config.patch(enable_autograd_cache=False), config.patch(force_layout_optimization=forces_layout):
        compiled = compile_fx(module, inputs, _generate, options | {"joint_custom_pre_pass": step}, table | opened)
    _guard_frozen(module, weights)
    return compiled


def _guard_frozen(module: GraphModule, weights: Sequence[tuple[str, Any]]) -> None:
    """Makes a call compile again if it finds that a frozen weight has been written, which Inductor does not."""
    context = TracingContext.try_get()
    # Freezing leaves None in the place of each weight that it has made a constant.
    for (name, weight), left in zip(weights, (context and context.params_flat) or (), strict=False):
        if left is None and not weight.is_inference():
            _guard(AttrSource(module._param_name_to_source[name], "_version"))


def _guard(source: Any) -> None:
    install_guard(source.make_guard(GuardBuilder.EQUALS_MATCH))


def _generate(*args: Any, get_decomp_fn: Any = None, **kwargs: Any) -> Any:
    """Inductor's last stage, with its own decompositions. With ours it would not use its cache."""
    return compile_fx_inner(*args, **kwargs)


class _Rewriting(CustomGraphPass):  # type: ignore[misc]
    def __init__(self, rewrite: Callable[[Graph], bool], held_back: Collection[Any], users_own: Any) -> None:
        self._rewrite, self._held_back = rewrite, held_back
        self._users_own = [*users_own] if isinstance(users_own, list | tuple) else [*filter(None, [users_own])]

    def __call__(self, graph: Graph) -> None:
        # The bodies of control flow and of flex attention come here too. Only the whole graph describes its outputs.
        if "desc" in graph.output_node().meta and self._rewrite(graph):
            # Inductor decides this by the convolutions that it sees, and some of them have gone.
            config.force_layout_optimization = True
        whole = select_decomp_table()
        for node in [node for node in graph.nodes if node.op == "call_function" and node.target in self._held_back]:
            _decompose(node, whole)
        for each in self._users_own:
            each(graph)

    def uuid(self) -> Any:
        """The pass leaves all its decisions in the graph, by which Inductor's cache is keyed."""
        others = [each.uuid() if isinstance(each, CustomGraphPass) else None for each in self._users_own]
        return repr(("ukd", _CALLING_CONVENTION, others)) if all(others) else None

    def __deepcopy__(self, memo: object) -> "_Rewriting":
        return self


def _decompose(node: Node, table: dict[Any, Any]) -> None:
    """Puts in a node's place what tracing would have, had its operator not been kept whole."""
    leaves, structure = tree_flatten((node.args, node.kwargs))
    operands = node.all_input_nodes

    def call(*values: Any) -> Any:
        given = dict(zip(operands, values, strict=True))
        args, kwargs = tree_unflatten([given[each] if isinstance(each, Node) else each for each in leaves], structure)
        return node.target(*args, **kwargs)

    values = [operand.meta["val"] for operand in operands]
    with detect_fake_mode(values), torch.no_grad(), torch._C._DisableAutocast():
        traced = make_fx(call, table)(*values).graph
    calls = [each.target for each in traced.nodes if each.op == "call_function" and each.target is not getitem]
    if calls == [node.target]:
        return
    traced.eliminate_dead_code()
    graph, copies = node.graph, dict(zip(traced.find_nodes(op="placeholder"), operands, strict=True))
    notes = {key: value for key, value in node.meta.items() if key not in ("val", "tensor_meta", "eager_input_vals")}
    with graph.inserting_before(node):
        result = graph.graph_copy(traced, copies)
    for original, copy in copies.items():
        if original.op != "placeholder":
            copy.meta.update(notes)
        if original.op == "get_attr":
            copy.target = f"_{copy.name}_of_{node.name}"
            graph.owning_module.register_buffer(copy.target, getattr(traced.owning_module, original.target))
    pairs = [(node, result)] if isinstance(result, Node) else [(item, result[item.args[1]]) for item in node.users]
    for old, new in pairs:
        old.replace_all_uses_with(new)
        graph.erase_node(old)
    if not isinstance(result, Node):
        graph.erase_node(node)
        for copy in reversed(copies.values()):
            if not copy.users and copy not in operands:
                graph.erase_node(copy)


def on_fakes(function: Callable[[Sequence[Any]], Any], tensors: Sequence[Any]) -> Any:
    """What a function gives for tensors like these that have no data."""
    with FakeTensorMode() as mode:
        return function([*map(mode.from_tensor, tensors)])


def is_mutation(node: Node) -> bool:
    return isinstance(node.target, torch._ops.OpOverload) and bool(node.target._schema.is_mutable)


def example_size(size: Any, free_size: int | None = None) -> int | None:
    """The value that a size has in the call that is being compiled, unless it depends on data.

    With `free_size`, it is the value for a call in which every free size is that.
    """
    if free_size and not isinstance(size, int):
        return int(size.node.expr.subs(dict.fromkeys(size.node.expr.free_symbols, free_size)))
    return size if isinstance(size, int) else size.node.hint


def inductor_puts_channels_last(graph: Graph, is_training: bool) -> bool:
    """Whether channels may go last. In training that is for Inductor to say, as its kernels do the backward pass."""
    if is_training:
        return bool(GraphLowering.decide_layout_opt(graph.owning_module, is_inference=False))
    return bool(config.layout_optimization)


def is_freezing() -> bool:
    """Whether Inductor will make constants of the weights. Dynamo hands them over only if it saw the setting too."""
    context = TracingContext.try_get()
    return bool(config.freezing and context and context.params_flat)


def guarded_setting(path: str) -> Any:
    """A setting such as "backends.cudnn.enabled". A call that finds it changed compiles again."""
    if TracingContext.try_get():
        _guard(reduce(AttrSource, path.split("."), ImportSource("torch")))
    return reduce(getattr, path.split("."), torch)


def register_lowering(op: Any, placement_of: Callable[[str], Placement]) -> None:
    """Makes Inductor allocate the outputs of `op(inputs, key)`, and call the region's launcher directly."""

    def lower(inputs: Sequence[Any], key: str) -> Any:
        (orders, dtypes), node = placement_of(key), V.graph.current_node
        operands = [*map(_in_order, map(_in_memory, inputs, node.args[0]), orders)]
        layouts = [
            _layout(fake, dtype, order, _goes_only_to_cat(node) and len(dtypes) == 1)
            for fake, dtype, order in zip(node.meta["val"], dtypes, orders[len(inputs) :], strict=True)
        ]
        others = [_allocated(layout) for layout in layouts[1:]]
        return [ir.TensorBox.create(_RegionCall(key, layouts[0], operands, others)), *others]

    lowering.add_needs_realized_inputs(op)
    lowering.register_lowering(op, type_promotion_kind=None)(lower)


# Generated code is cached on disk. Change this whenever what `_RegionCall` writes, or how it is read, changes.
_CALLING_CONVENTION = 1


class _RegionCall(ir.ExternKernelOut):  # type: ignore[misc]
    """A call in the generated code. It takes the inputs and then the outputs, the first of which is its own buffer."""

    def __init__(self, key: str, layout: Any, inputs: Sequence[Any], others: Sequence[Any]) -> None:
        super().__init__(layout, [*inputs, *map(self.realize_input, others)], python_kernel_name="ukd")
        self._key, self._count = key, len(inputs)
        for other in self.inputs[self._count :]:
            V.graph.mark_buffer_mutated(other.get_name())
            self.mutation_outputs.append(ir.MutationOutput(ir.NoneLayout(device=layout.device), other, self))

    def codegen(self, wrapper: Any) -> None:
        inputs = self.inputs[: self._count]
        operands = [*inputs, self, *self.inputs[self._count :]]
        frozen = {place: each.get_name() for place, each in enumerate(inputs) if _is_frozen(each)}
        binding = f"ukd_launcher({self._key!r}, {_forms(operands)!r}, {[*frozen]})"
        name = "ukd_" + hashlib.sha256(f"{binding}{frozen}".encode()).hexdigest()[:12]
        wrapper.add_import_once("from ingestor.pytorch.launching import Launcher as ukd_launcher")
        wrapper.add_import_once(f"{name} = {binding}.launch")
        self.codegen_comment(wrapper)
        wrapper.writeline(f"{name}({', '.join(each.codegen_reference() for each in operands)})")


class _MovableLayout(ir.FixedLayout, ir.FlexibleLayout):  # type: ignore[misc]
    """Inductor puts a concatenation's channels last only for a fixed input, and moves only a flexible one into it."""

    def should_pad_strides(self) -> bool:
        return False


def _layout(fake: Any, dtype: Any, order: Ints | None, is_movable: bool) -> Any:
    sizes, strides, step = [_expression(size) for size in fake.shape], [0] * fake.ndim, 1
    for axis in reversed(order or range(fake.ndim)):
        strides[axis], step = step, step * sizes[axis]
    layout = ir.FixedLayout(fake.device, dtype, sizes, [*map(_expression, strides)])
    if is_movable and order in (tuple(range(fake.ndim)), channels_last(4)):
        layout.__class__ = _MovableLayout
    return layout


def _expression(size: Any) -> Any:
    return size.node.expr if isinstance(size, torch.SymInt) else ir.sympy.sympify(size)


def _goes_only_to_cat(node: Node) -> bool:
    users = [user for item in node.users for user in item.users]
    return len(users) == 1 and users[0].target is torch.ops.aten.cat.default


def _allocated(layout: Any) -> Any:
    return lowering.empty_strided(layout.size, layout.stride, dtype=layout.dtype, device=layout.device)


def _in_memory(operand: Any, node: Node) -> Any:
    """Inductor writes a short constant into its kernels, and would launch one at each call to fill a buffer with it."""
    if node.op == "get_attr" and V.graph.can_inline_constant(node.meta["val"]):
        return V.graph.add_tensor_constant(attrgetter(node.target)(V.graph.module), node.target)
    return operand


def _in_order(operand: Any, order: Ints | None) -> Any:
    operand = ir.ExternKernel.realize_input(operand) if order is None else operand
    if order:
        ranks = [len(order) - 1 - order.index(axis) for axis in range(len(order))]
        operand = ir.ExternKernel.require_stride_order(operand, ranks)
    return ir.ExternKernel.realize_input(operand)


def _is_frozen(operand: Any) -> bool:
    return operand.get_name() in V.graph.constants and operand.get_name().startswith("_frozen_param")


def _forms(operands: Sequence[Any]) -> list[tuple[Any, ...]] | None:
    """The fields of each operand's Form, or None if they depend on the call."""
    forms = []
    for operand in operands:
        layout = operand.get_layout()
        offset = layout.view.get_layout().offset if isinstance(layout, ir.NonOwningLayout) else layout.offset
        if not all(_expression(each).is_number for each in (*layout.size, *layout.stride, offset)):
            return None
        dims, strides = [*map(int, layout.size)], [*map(int, layout.stride)]
        forms.append(tuple(Form.make(layout.dtype, dims, strides, int(offset) * layout.dtype.itemsize)))
    return forms
