"""One problem laid out on a device, where any number of kernels can be checked and timed."""

import math
import statistics
from collections.abc import Callable, Mapping
from functools import partial
from itertools import product

import numpy as np
from msgspec.structs import replace

from ingestor.backends import Device, DeviceError
from ingestor.backends.device import Memory
from ingestor.backends.errors import RaceError
from ingestor.backends.targets import CPU
from ingestor.recipe import Recipe
from ingestor.reference.evaluation import UNTOUCHED, Array
from ingestor.runtime.launches import compile_launch
from ingestor.runtime.operands import WORKSPACE_ALIGNMENT, may_coincide
from ingestor.runtime.plan import Plan
from ingestor.trial.guarded import INPUT_POISON, OUTPUT_POISON, WORKSPACE_POISON, GuardedBuffer
from ingestor.trial.outcome import Outcome, Timing
from ingestor.trial.probes import Expectation, Probes, Tally
from ingestor.trial.problem import TrialProblem, coordinates, label, logical
from umd.files.errors import UkdError
from umd.graph import Graph, Tensor
from umd.graph.tensor import DEFAULT_ALIGNMENT
from umd.lazy import lazy

# A kernel is hopeless when its first launch takes this many times the best, and a cold start's worth more.
_HOPELESS_RATIO = 10
_COLD_START_US = 100
_SAMPLE_US = 200
_MOST_REPEATS = 20
_SAMPLES = 5
_MOST_WARM_UPS = 3
_SLOW_LAUNCH_US = 500
# A launch this long is steady enough to be its own measurement.
_LONG_LAUNCH_US = 200_000
# What allocators give.
_USUAL_ALIGNMENT = 256


class Harness:
    """A problem's buffers on a device.

    A fault in a kernel raises `DeviceError` here, or ends the process; `ingestor.trial.worker` survives both.
    """

    def __init__(self, problem: TrialProblem, device: Device) -> None:
        self.problem, self.device = problem, device
        graph = problem.graph
        _check_fits(graph, device)
        self._probes = Probes(device, len(graph.inputs) + 2 * len(graph.outputs) + 2)
        self._inputs = {
            tensor.uid: GuardedBuffer(self._probes, tensor, INPUT_POISON)
            for tensor in graph.inputs
            if not tensor.is_runtime_pass_by_value
        }
        self._outputs = {tensor.uid: GuardedBuffer(self._probes, tensor, OUTPUT_POISON) for tensor in graph.outputs}
        # The problem as kernels are held to it, and its copy on the device, by whether they may use TF32.
        self._standards: dict[bool, tuple[TrialProblem, dict[int, Expectation]]] = {}
        self._held_to, self._expectations = self._standard(frozenset())
        # What `Plan.launch` takes: an address for each buffer, and a number for each pass-by-value tensor.
        self._arguments = {
            **{uid: flat.item(0) for uid, flat in problem.inputs.items() if flat.size},
            **{uid: buffer.address for uid, buffer in (self._inputs | self._outputs).items()},
        }
        self._workspace: GuardedBuffer | None = None
        self._plan: Plan | None = None
        self._first_launch_us: float | None = None
        self._input_digests = self._place_inputs()

    def plan(self, recipe: Recipe) -> Plan:
        """Compiles and loads the kernel, unless it is the one that was tried last."""
        if self._plan is None or self._plan.recipe != recipe:
            if recipe.graph.key != self.problem.graph.key:
                raise UkdError(f"{recipe.kernel} was selected for another graph than the one being tried")
            plan = Plan(recipe, self.device)
            self._held_to, self._expectations = self._standard(recipe.relaxations)
            nbytes = recipe.workspace_bytes
            if self._workspace is None or self._workspace.tensor != _workspace_tensor(nbytes):
                self._workspace = None
                if nbytes:
                    self._workspace = GuardedBuffer(self._probes, _workspace_tensor(nbytes), WORKSPACE_POISON)
            self._plan, self._first_launch_us = plan, None
        return self._plan

    def check(self, recipe: Recipe, *, in_place: bool = True) -> Outcome:
        """Launches once on poisoned outputs, then once for each input that an output may overwrite."""
        try:
            # The order of threads follows from the inputs, so that the same problem fails in the same way again.
            with self.device.finding_races(sum(self._input_digests)):
                return self._check(recipe, in_place)
        except RaceError as race:
            return Outcome("race", str(race))

    def _check(self, recipe: Recipe, in_place: bool) -> Outcome:
        self._poison_outputs(recipe)
        self._first_launch_us = self.device.time(self._enqueue(recipe), 1)
        outcome = self._judge()
        if outcome and recipe.preparing and not (apart := self._check_prepared_once(recipe)):
            return Outcome(apart.status, f"with its constants prepared once: {apart.message}")
        if not (outcome and in_place):
            return outcome
        for output, source in self._in_place_pairs(recipe):
            self._poison_outputs(recipe)
            self._probes.copy(output.elements, source.elements)
            with self.device.current():
                self._enqueue(recipe, {source.tensor.uid: output.address})(0)
            if not (outcome := self._judge()):
                return Outcome(outcome.status, f"in place on {label(source.tensor)}: {outcome.message}")
        return outcome

    def _check_prepared_once(self, recipe: Recipe) -> Outcome:
        """Runs the stages as `Plan.with_constants` does. Only the prepared memory may carry anything between them."""
        buffer = GuardedBuffer(self._probes, _workspace_tensor(recipe.prepared_bytes, "prepared"), WORKSPACE_POISON)
        memory = Memory(buffer.address, recipe.prepared_bytes, lambda: None)
        buffer.fill_with_poison()
        digests = []
        for stage in recipe.stages():
            self._poison_outputs(recipe)
            # The workspace keeps its end, where a write beyond the smaller size shows.
            workspace = self._workspace.address + recipe.prepared_bytes // 16 * 16 if self._workspace else 0
            with self.device.current():
                Plan(stage, self.device, prepared=memory).launch(self._arguments, workspace)
            for view in buffer.whole, buffer.elements:
                self._probes.inspect(view, buffer.poison)
            whole, inside = (tally.digest for tally in self._probes.collect())
            if whole != inside:
                return Outcome("out_of_bounds", buffer.describe_stray_write())
            digests.append(inside)
        if digests[0] != digests[1]:
            return Outcome("input_changed", 'a launch without "prepares" wrote to the prepared memory')
        return self._judge()

    def time(self, recipe: Recipe, *, best_us: float | None = None) -> Timing:
        """Times the kernel. Call `check` first: its launch shows a hopeless kernel, which is not launched again."""
        launch = self.plan(recipe).launch
        addresses = {uid: buffer.address for uid, buffer in self._as_allocated.items()}
        # A workspace holds nothing yet, so it may begin in its guard band.
        workspace = self._workspace.address // _USUAL_ALIGNMENT * _USUAL_ALIGNMENT if self._workspace else 0
        enqueue = partial(launch, self._arguments | addresses, workspace)
        latest = self._first_launch_us
        if not latest or self._is_slowed_by_checking(recipe):
            latest = self.device.time(enqueue, 1)
        hopeless = best_us is not None and latest > _HOPELESS_RATIO * best_us + _COLD_START_US
        if hopeless or latest > _LONG_LAUNCH_US:
            return Timing(latest, latest, cut_off=hopeless)
        for _ in range(_MOST_WARM_UPS):
            earlier, latest = latest, self.device.time(enqueue, _repeats(latest))
            if latest > 0.95 * earlier:
                break
        repeats = _repeats(latest)
        samples = [self.device.time(enqueue, repeats) for _ in range(_SAMPLES if repeats > 1 else 3)]
        return Timing(statistics.median(samples), min(samples), statistics.stdev(samples), len(samples) * repeats)

    def outputs(self) -> dict[int, Array]:
        """What the last launch left, by uid and in logical shape."""
        return {uid: logical(buffer.tensor, buffer.read()) for uid, buffer in self._outputs.items()}

    def _standard(self, relaxations: frozenset[str]) -> tuple[TrialProblem, dict[int, Expectation]]:
        if (key := "tf32" in relaxations) not in self._standards:
            problem = self.problem.relaxed(relaxations)
            expectations = {
                tensor.uid: Expectation(self.device, tensor.dtype, problem.expected.get(tensor.uid))
                for tensor in problem.graph.outputs
                if not (tensor.ragged and problem.uncovered)  # Only a reference knows which parts are to be written.
            }
            self._standards[key] = problem, expectations
        return self._standards[key]

    @lazy
    def _as_allocated(self) -> dict[int, GuardedBuffer]:
        """The buffers that kernels are timed on, where the device has room for them.

        Those that they are checked on straddle cache lines, which slows some kernels far more than others.
        A tensor that promises less than the default alignment is taken at its word.
        """
        if 4 * _bytes_spanned(self.problem.graph) > _memory_of(self.device):
            return {}
        copies = {}
        for uid, buffer in (self._inputs | self._outputs).items():
            if buffer.alignment >= DEFAULT_ALIGNMENT and buffer.address % _USUAL_ALIGNMENT:
                aligned = replace(buffer.tensor, alignment=math.lcm(buffer.alignment, _USUAL_ALIGNMENT))
                copies[uid] = GuardedBuffer(self._probes, aligned, buffer.poison)
                self._probes.copy(copies[uid].elements, buffer.elements)
        return copies

    def _is_slowed_by_checking(self, recipe: Recipe) -> bool:
        """Whether `check` watched the kernel's shared memory for races."""
        return self.device.host == "cpu" and any(
            launch.shared_mem_bytes or compile_launch(launch, self.device.target).shared_mem_bytes
            for launch in recipe.launches
        )

    def _enqueue(self, recipe: Recipe, moved: Mapping[int, int] | None = None) -> Callable[[int], None]:
        launch = self.plan(recipe).launch
        return partial(launch, {**self._arguments, **(moved or {})}, self._workspace.address if self._workspace else 0)

    def _in_place_pairs(self, recipe: Recipe) -> list[tuple[GuardedBuffer, GuardedBuffer]]:
        return [
            (output, source)
            for output, source in product(self._outputs.values(), self._inputs.values())
            if may_coincide(output.tensor, source.tensor, recipe) and output.address % source.alignment == 0
        ]

    def _written(self) -> list[GuardedBuffer]:
        outputs = list(self._outputs.values())
        return [*outputs, self._workspace] if self._workspace else outputs

    def _poison_outputs(self, recipe: Recipe) -> None:
        self.plan(recipe)
        for buffer in self._written():
            buffer.fill_with_poison()

    def _place_inputs(self) -> list[int]:
        for uid, buffer in self._inputs.items():
            buffer.fill_with_poison()
            buffer.write(self.problem.inputs[uid])
            self._probes.inspect(buffer.words, buffer.poison)
        return [tally.digest for tally in self._probes.collect()]

    def _judge(self) -> Outcome:
        self.device.synchronize()
        inputs, written = list(self._inputs.values()), self._written()
        for buffer in inputs:
            self._probes.inspect(buffer.words, buffer.poison)
        for buffer in written:
            expectation = None if buffer is self._workspace else self._expectations.get(buffer.tensor.uid)
            self._probes.inspect(buffer.whole, buffer.poison)
            self._probes.inspect(buffer.elements, buffer.poison, expectation)
        tallies = self._probes.collect()
        wholes, elements = tallies[len(inputs) :: 2], tallies[len(inputs) + 1 :: 2]

        for buffer, tally, digest in zip(inputs, tallies, self._input_digests, strict=False):
            if tally.digest != digest:
                outcome = self._changed_input(buffer)
                self._place_inputs()
                return outcome
        for buffer, whole, inside in zip(written, wholes, elements, strict=True):
            # Whatever is not poison must be one of the tensor's elements.
            if whole.digest != inside.digest:
                return Outcome("out_of_bounds", buffer.describe_stray_write())
        for buffer, inside in zip(written, elements, strict=True):
            if inside.unwritten or inside.wrong:
                return self._bad_output(buffer, inside)
        return Outcome("unverified", self._held_to.uncovered) if self._held_to.uncovered else Outcome("verified")

    def _changed_input(self, buffer: GuardedBuffer) -> Outcome:
        before, after = self.problem.inputs[buffer.tensor.uid], buffer.read()
        bits = f"u{before.itemsize}"
        changed = before.view(bits) != after.view(bits)
        if not changed.any():
            return Outcome("out_of_bounds", buffer.describe_stray_write())
        first = int(changed.argmax())
        where = _which(buffer.tensor, int(np.count_nonzero(changed)), "were changed", first)
        return Outcome("input_changed", f"{where} went from {float(before[first]):.8g} to {float(after[first]):.8g}")

    def _bad_output(self, buffer: GuardedBuffer, tally: Tally) -> Outcome:
        tensor = buffer.tensor
        if tally.unwritten:
            where = _which(tensor, tally.unwritten, "were never written", tally.first_unwritten)
            return Outcome("unwritten", f"{where} still holds poison")
        found, value, bound = (
            float(flat[tally.first_wrong]) for flat in (buffer.read(), *self._held_to.expected[tensor.uid])
        )
        where = _which(tensor, tally.wrong, "are wrong", tally.first_wrong)
        if bound == UNTOUCHED:
            return Outcome("out_of_bounds", f"{where} was written, though it lies outside the result")
        message = f"{where} is {found:.8g}, expected {value:.8g} within {bound:.2g}"
        if math.isnan(found):
            message += "; reading outside an input, or unwritten workspace or shared memory, gives NaN"
        return Outcome("wrong", message)


def _which(tensor: Tensor, count: int, verdict: str, first: int) -> str:
    return f"{count} of {tensor.numel} elements of {label(tensor)} {verdict}: {coordinates(tensor, first)}"


def _repeats(launch_us: float) -> int:
    """The launches in one sample. A lone launch is timed with its overhead, which only a slow kernel can ignore."""
    if launch_us > _SLOW_LAUNCH_US:
        return 1
    return min(1 + math.ceil(_SAMPLE_US / max(launch_us, 1)), _MOST_REPEATS)


def _workspace_tensor(nbytes: int, name: str = "workspace") -> Tensor:
    dtype, count = ("UINT8", nbytes) if nbytes % 4 else ("FLOAT", nbytes // 4)
    return Tensor(-1, name, dtype, (count,), (1,), alignment=WORKSPACE_ALIGNMENT)


def _bytes_spanned(graph: Graph) -> int:
    tensors = (*graph.inputs, *graph.outputs)
    return sum(tensor.span * (tensor.element_bytes or 1) + 2 * tensor.alignment for tensor in tensors)


def _memory_of(device: Device) -> float:
    return (CPU if device.is_imitation else device.target).total_global_mem or math.inf


def _check_fits(graph: Graph, device: Device) -> None:
    if (needed := _bytes_spanned(graph)) > (available := _memory_of(device)):
        raise DeviceError(f"the graph's tensors span {needed:,} bytes, and {device.host} has {available:,}")
