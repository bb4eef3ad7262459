"""A region at run time: the operator `torch.ops.ukd.region`, and the launcher that Inductor's code calls instead."""

import hashlib
from collections.abc import Callable, Sequence
from functools import partial
from math import gcd
from typing import Any, NamedTuple
from uuid import UUID

import torch

from ingestor.bounded import remember
from ingestor.pytorch.choosing import KernelChooser
from ingestor.pytorch.forms import Form
from ingestor.pytorch.internals import Placement, on_fakes, register_lowering
from ingestor.pytorch.mappings import translate
from ingestor.pytorch.program import AtenProgram
from ingestor.runtime.plan import Plan
from ingestor.runtime.pytorch import allocator, stream_getter
from ingestor.selection.catalog import Candidate
from umd.files.errors import GraphError, UkdError
from umd.graph.layout import Ints
from umd.graph.tensor import DEFAULT_ALIGNMENT

MAX_SHAPES = 256

# Takes the inputs and then the outputs, and their addresses.
Run = Callable[[Sequence[Any], Sequence[int]], None]

_address = torch.Tensor.data_ptr


class Taken(NamedTuple):
    """A region that left Inductor. `orders` are those of its operands' axes in the layout that a pack accepted.

    `results` has the shape and strides that PyTorch gives each output, unless they are symbolic.
    `winner` has the operands' dims and the id of the fastest kernel, if kernels were timed.
    `choices` notes for the report which kernel ran for each set of input shapes.
    """

    program: AtenProgram
    chooser: KernelChooser
    channels_last: bool
    orders: tuple[Ints | None, ...]
    dtypes: tuple[Any, ...]
    results: tuple[tuple[Ints, Ints], ...] | None
    winner: tuple[list[Ints], UUID] | None
    choices: dict[tuple[Ints, ...], str | None]

    def find(self, forms: Sequence[Form]) -> tuple[Candidate, dict[int, int]] | None:
        """The kernel for operands of these forms, and each uid's place among the operands."""
        try:
            graph, places = translate(self.program, forms, self.channels_last)
        except GraphError:
            return None
        if not (catalog := self.chooser.usable(graph)) or not (kernel := catalog.best):
            return None
        if self.winner and self.winner[0] == [form.dims for form in forms]:
            kernel = next((each for each in catalog.candidates if each.id == self.winner[1]), kernel)
        return kernel, places


# Compiled code names its regions by key. Like Inductor's own modules, they stay until the process ends.
_taken: dict[str, Taken] = {}
_launchers: dict[str, "Launcher"] = {}


def register(region: Taken, inputs: Sequence[Any]) -> tuple[str, Taken]:
    """The region's key, which is the same in any process that has the same descriptors, and its equal in use."""
    fields = region._asdict() | {"chooser": region.chooser.identity}
    key = hashlib.sha256(repr((fields, [(each.dtype, each.shape) for each in inputs])).encode()).hexdigest()[:24]
    return key, _taken.setdefault(key, region)


class Launcher:
    """One call of a region in compiled code. With `forms` None, each call may bring other shapes.

    `frozen` has the places of the inputs that Inductor holds as constants.
    """

    def __init__(self, key: str, forms: Sequence[tuple[Any, ...]] | None = None, frozen: Sequence[int] = ()) -> None:
        if key not in _taken:
            raise UkdError("this code has a ukd region, and runs only in a process where torch.compile has built it")
        self._region, self._frozen, self._is_static = _taken[key], frozen, forms is not None
        self._runs: dict[Any, Run] = {}
        self._usual: Run | None = None
        if forms and (found := self._region.find([Form(*each) for each in forms])):
            self._region.chooser.start_compiling(found[0].recipe())

    def launch(self, *tensors: Any) -> None:
        addresses = [*map(_address, tensors)]
        is_aligned = not gcd(*addresses) % DEFAULT_ALIGNMENT
        if is_aligned and self._usual:
            return self._usual(tensors, addresses)
        shapes = self._is_static or tuple([(each.shape, each.stride()) for each in tensors])
        key = shapes, is_aligned or tuple([address % DEFAULT_ALIGNMENT for address in addresses])
        run = self._runs.get(key) or remember(self._runs, key, self._choose(tensors), MAX_SHAPES)
        if is_aligned and self._is_static:
            self._usual = run
        return run(tensors, addresses)

    def _choose(self, tensors: Sequence[Any]) -> Run:
        region, forms = self._region, [*map(Form.of, tensors)]
        dense = [form.dense(order) if order else form for form, order in zip(forms, region.orders, strict=True)]
        direct = region.find(forms)
        kernel, places = direct or region.find(dense) or (None, {})
        shapes = tuple(form.dims for form in forms[: -len(region.dtypes)])
        remember(region.choices, shapes, f"{kernel.engine} / {kernel.kernel}" if kernel else None, MAX_SHAPES)
        if kernel is None:
            return self._run_pytorch
        run = self._run_plan(region.chooser.plan(kernel), places, tensors, self._frozen if direct else ())
        return run if direct else self._staged(run, {i: form for i, form in enumerate(dense) if form != forms[i]})

    def _run_plan(self, plan: Plan, places: dict[int, int], tensors: Sequence[Any], frozen: Sequence[int]) -> Run:
        if constants := {uid: tensors[place] for uid, place in places.items() if place in frozen}:
            plan = plan.with_constants(constants)
        order, ordinal = [places[uid] for uid in plan.operands.uids], tensors[0].get_device()
        enqueue, stream_of, scalars = plan.enqueue, stream_getter(ordinal), {}  # type: ignore[var-annotated]
        if not plan.workspace_bytes:
            return lambda tensors, addresses: enqueue([addresses[i] for i in order], scalars, 0, stream_of(ordinal))
        # PyTorch's allocator knows about streams and about CUDA graphs.
        allocate = allocator(tensors[0].new_empty(plan.workspace_bytes, dtype=torch.uint8))

        def run(tensors: Sequence[Any], addresses: Sequence[int]) -> None:
            workspace = allocate()
            enqueue([addresses[i] for i in order], scalars, _address(workspace), stream_of(ordinal))

        return run

    def _staged(self, run: Run, changed: dict[int, Form]) -> Run:
        """Runs on dense copies of some operands, for a pack that takes no slice or unaligned tensor."""
        count = len(self._region.orders) - len(self._region.dtypes)

        def staged(tensors: Sequence[Any], addresses: Sequence[int]) -> None:
            copies = list(tensors)
            for place, form in changed.items():
                copies[place] = tensors[place].new_empty_strided(form.dims, form.full_strides(False))
                if place < count:
                    copies[place].copy_(tensors[place].detach())
            run(copies, [*map(_address, copies)])
            for place in changed.keys() - range(count):
                tensors[place].copy_(copies[place])

        return staged

    def _run_pytorch(self, tensors: Sequence[Any], addresses: Sequence[int]) -> None:
        program = self._region.program
        with torch.no_grad(), torch.autocast(tensors[0].device.type, enabled=False):
            for output, result in zip(tensors[-len(program.outputs) :], program.run(tensors), strict=True):
                output.copy_(result)


def _empty_results(inputs: Sequence[Any], key: str) -> list[Any]:
    """Outputs with PyTorch's own strides, on which the rest of the traced graph relies."""
    region = _taken[key]
    results = region.results or [(each.shape, each.stride()) for each in region.program.run(inputs)]
    return [inputs[0].new_empty_strided(*form, dtype=dtype) for form, dtype in zip(results, region.dtypes, strict=True)]


def _run(inputs: Sequence[Any], key: str) -> list[Any]:
    """The operator's own kernel, which runs where Inductor folds constants."""
    with torch.autocast(inputs[0].device.type, enabled=False):
        fakes = on_fakes(partial(_empty_results, key=key), inputs) if _taken[key].results is None else None
    if fakes is None:
        outputs = _empty_results(inputs, key)
    else:
        outputs = [inputs[0].new_empty_strided(each.shape, each.stride(), dtype=each.dtype) for each in fakes]
    (_launchers.get(key) or _launchers.setdefault(key, Launcher(key))).launch(*inputs, *outputs)
    return outputs


_operator = torch.library.custom_op(
    "ukd::region", _run, mutates_args=(), schema="(Tensor[] inputs, str key) -> Tensor[]"
)
_operator.register_fake(_empty_results)
REGION = torch.ops.ukd.region.default
register_lowering(REGION, lambda key: Placement(_taken[key].orders, _taken[key].dtypes))
