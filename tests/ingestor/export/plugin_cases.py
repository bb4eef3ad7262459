"""A built plugin under a host that calls it as hipDNN does. This shows nothing about AMD hardware or a real hipDNN.

HIPRTC is loaded into the process, so test_plugin.py runs this file in a process of its own.
"""

import ctypes
import math
import os
import random
import re
import struct
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from ctypes import byref, c_char_p, c_int, c_int64, c_size_t, c_uint32, c_void_p
from importlib.metadata import version
from typing import NamedTuple

import numpy as np
import pytest
from rocm.bindings import hip

from ingestor import Library
from ingestor.backends import find_target
from ingestor.recipe import Pointer, Prepared, Scalar, Sides
from ingestor.runtime.arrays import numpy_dtype
from ingestor.runtime.launches import pack_scalar
from tests.ingestor.authoring import negation
from tests.ingestor.export.building import build_plugin, build_stand_in, export, run
from tests.ingestor.export.engines import scaling, write_engines
from tests.ingestor.export.hipdnn import ERROR, INFO, Data, Plugin, PluginError, config, lent
from tests.kernels.conv.cases import CASES
from tests.kernels.conv.tails import TAILS
from umd import GraphBuilder
from umd.graph.numbers import ARRAY_DTYPES

ARCH = "gfx942:sramecc+:xnack-"
CACHED_KERNELS = 2
X, Y, SCRATCH = 0x100_0000, 0x200_0000, 0x300_0000
NEGATION = negation()
ON_LAUNCH = ctypes.CFUNCTYPE(c_int, c_char_p, ctypes.POINTER(ctypes.c_uint), c_size_t, ctypes.POINTER(c_void_p))


class Launched(NamedTuple):
    entry: str
    shape: tuple[int, ...]
    stream: int
    arguments: list[bytes]


class Runtime:
    """The stand-in. `sizes` says how many bytes to record of each argument of an entry point."""

    def __init__(self, folder):
        self.path = build_stand_in("hip_runtime", folder)
        self.library, self.launches = ctypes.CDLL(self.path), []
        self.sizes = {"negate": [8, 8, 4], "by_i64": [8, 8, 8]}
        self._on_launch = ON_LAUNCH(self._record)
        c_void_p.in_dll(self.library, "on_launch").value = ctypes.cast(self._on_launch, c_void_p).value
        target = find_target(ARCH)
        properties = hip.hipDeviceProp_t(
            multiProcessorCount=target.cu_count,
            warpSize=target.warp_size,
            sharedMemPerBlock=target.lds_size,
            totalGlobalMem=target.total_global_mem,
            memoryBusWidth=target.memory_bus_width,
            memoryClockRate=target.memory_clock_rate,
        )
        data = bytearray(ctypes.string_at(int(properties), properties.c_sizeof()))
        # The bindings cannot set text, but they can read it back.
        data[1160 : 1160 + len(ARCH)] = ARCH.encode()
        ctypes.memmove(int(properties), bytes(data), len(data))
        assert properties.gcnArchName == ARCH
        (ctypes.c_char * len(data)).in_dll(self.library, "properties").raw = data
        c_size_t.in_dll(self.library, "properties_bytes").value = len(data)

    def _record(self, entry, shape, stream, arguments):
        sizes = self.sizes.get(entry.decode(), [8, 8, 4])
        values = [ctypes.string_at(arguments[place], size) for place, size in enumerate(sizes)]
        self.launches.append(Launched(entry.decode(), tuple(shape[:7]), stream, values))
        return 0

    def device(self):
        device = c_int()
        self.library.hipGetDevice(byref(device))
        return device.value

    @contextmanager
    def stream(self, device=0):
        stream = c_void_p()
        self.library.hipSetDevice(device), self.library.hipStreamCreateWithFlags(byref(stream), 0)
        self.library.hipSetDevice(0)
        yield stream.value
        self.library.hipStreamDestroy(stream)

    @contextmanager
    def failing(self, call):
        name = (ctypes.c_char * 64).in_dll(self.library, "failing_call")
        name.value = call.encode()
        try:
            yield
        finally:
            name.value = b""


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    library = Library(write_engines(tmp_path_factory.mktemp("engines")))
    assert not library.diagnostics
    return library


@pytest.fixture(scope="module")
def runtime(tmp_path_factory):
    return Runtime(tmp_path_factory.mktemp("runtime"))


@pytest.fixture(scope="module")
def plugin(library, runtime, tmp_path_factory):
    project = export(library, tmp_path_factory.mktemp("plugin") / "out")
    # Any warning fails the build. It is not optimised, which would take several times as long.
    flags = f"-Wall -Wextra -Werror -D_GLIBCXX_ASSERTIONS {os.environ.get('CXXFLAGS', '')}"
    settings = {"CMAKE_BUILD_TYPE": "None", "CMAKE_CXX_FLAGS": flags, "UKD_CACHED_KERNELS": CACHED_KERNELS}
    return Plugin(build_plugin(project, UKD_HIP_LIBRARY=runtime.path, **settings))


@pytest.fixture
def handle(plugin, runtime):
    """No test may leave a failure for the next library to find, or another device current."""
    runtime.launches.clear(), plugin.logged.clear()
    with plugin.handle() as handle:
        yield handle
    assert (runtime.library.hipGetLastError(), runtime.device()) == (0, 0)


def words(*addresses):
    return [struct.pack("Q", address) for address in addresses]


def logged(plugin, verb):
    prefix = f"[ukd_engines] {verb} ".encode()
    return [text.removeprefix(prefix).decode() for _, text in plugin.logged if text.startswith(prefix)]


def relu(**attributes):
    builder = GraphBuilder()
    builder.output(builder.relu(builder.tensor("x", (64,)), **attributes), "y")
    return builder.build()


def test_it_exports_only_the_abi_and_links_only_hip(plugin):
    exported = run("nm", "--dynamic", "--defined-only", "--format=just-symbols", plugin.path).split()
    assert len(exported) == 20 and all(re.fullmatch(r"hipdnn(Engine)?Plugin\w+", name) for name in exported)
    dynamic = run("readelf", "--dynamic", plugin.path)
    assert all(folder.startswith(("/", "$ORIGIN")) for folder in re.search(r"PATH.*\[(.*)\]", dynamic)[1].split(":"))
    needed = set(re.findall(r"NEEDED.*\[(.*?)\.so", dynamic))
    assert needed - {"libstdc++", "libgcc_s", "libm", "libc", "ld-linux-x86-64"} == {"libhiprtc", "libhip_runtime"}


def test_it_names_itself_and_its_engines(plugin, library):
    assert (plugin.name, plugin.type, plugin.version, plugin.api_version) == ("ukd_engines", 1, version("ukd"), "1.4.0")
    assert plugin.engines == {engine.name: engine.id for engine in library.engines}
    with pytest.raises(PluginError, match="NOT_APPLICABLE: no engine has the id -7"):
        plugin.ask(c_char_p, "EnginePluginGetEngineName", c_int64(-7))


def test_lists_of_ids_keep_to_the_room_given(plugin, handle):
    ids = (c_int64 * 2)()
    assert plugin.ask(c_uint32, "EnginePluginGetAllEngineIds", ids, 1).value == 1
    assert ids[0] in plugin.engines.values() and ids[1] == 0
    with lent(NEGATION) as graph:
        assert handle.ask(c_uint32, "GetApplicableEngineIds", graph, None, 0).value == 1


def test_it_offers_the_engines_that_apply_and_declines_the_rest(handle, runtime, plugin):
    with runtime.failing("hipGetDevicePropertiesR0600"):
        assert handle.applicable(NEGATION) == []
    assert handle.applicable(NEGATION.to_bytes()[:40]) == []
    causes = [text.decode() for severity, text in plugin.logged if severity == ERROR]
    assert "hipGetDevicePropertiesR0600 failed" in causes[0] and "the graph cannot be read" in causes[1]
    assert handle.applicable(NEGATION) == ["test:knobs"]
    assert handle.applicable(CASES["3x3"].graph()) == ["ukd:conv_fwd"]
    assert handle.applicable(negation(operation="EXP")) == []
    for refused in (handle.details, lambda *wanted: handle.context(*wanted).__enter__()):
        with pytest.raises(PluginError, match="NOT_APPLICABLE: ukd:relu does not apply"):
            refused("ukd:relu", NEGATION)


def test_a_null_argument_is_a_bad_parameter(plugin, handle):
    place = byref(Data())
    with (
        lent(NEGATION) as graph,
        lent(config(plugin.engines["test:knobs"])) as settings,
        handle.context("test:knobs", NEGATION) as context,
    ):
        # Each pointer that may not be null is in a list of its own.
        own, plan = [handle.pointer], [context.pointer]
        calls = {
            "GetAllEngineIds": ([place], 1, [place]),
            "GetEngineName": (c_int64(plugin.engines["test:knobs"]), [place]),
            "Create": ([place],),
            "Destroy": (own,),
            "SetStream": (own, None),
            "GetApplicableEngineIds": (own, [graph], [place], 1, [place]),
            "GetEngineDetails": (own, c_int64(plugin.engines["test:knobs"]), [graph], [place]),
            "DestroyEngineDetails": (*own, [place]),
            "GetWorkspaceSize": (own, [settings], [graph], [place]),
            "CreateExecutionContext": (own, [settings], [graph], [place]),
            "GetWorkspaceSizeFromExecutionContext": (*own, plan, [place]),
            "ExecuteOpGraph": (own, plan, None, [place], 1),
            "DestroyExecutionContext": (*own, plan),
        }
        for name, arguments in calls.items():
            plain = [each[0] if isinstance(each, list) else each for each in arguments]
            for null in (index for index, each in enumerate(arguments) if isinstance(each, list)):
                with pytest.raises(PluginError, match=r"BAD_PARAM: .* is null"):
                    plugin.call(f"EnginePlugin{name}", *plain[:null], None, *plain[null + 1 :])


def test_details_give_every_kind_of_knob_in_hipdnn_s_types(handle, plugin):
    details = handle.details("test:knobs", NEGATION)
    assert (details["engine_id"], details["name"]) == (plugin.engines["test:knobs"], "test:knobs")
    assert details["behavior_notes"] == [0, 1, 2]

    def ints(*values):
        return {"min_value": min(values), "max_value": max(values), "step": 1, "valid_values": list(values)}

    assert {name: (knob["default_value"]["value"], knob["constraint"]) for name, knob in details["knobs"].items()} == {
        "block": (128, ints(32, 64, 128)),
        "wide": (1, ints(0, 1)),
        "tile": ("[2,4]", {"max_length": 5, "valid_values": ["[2,4]", "[8]"]}),
        "share": (0.5, {"min_value": 0.25, "max_value": 0.5}),
        "math": ("*", {"max_length": 5, "valid_values": ["*", "rough"]}),
        "unroll": (-2, ints(-2, -1)),
        "allow.rough": (0, ints(0, 1)),
        "global.workspace_size_limit": (2**63 - 1, ints(0, 2**63 - 1) | {"valid_values": []}),
    }


def test_knobs_choose_the_kernel(handle, plugin):
    defaults = {
        name: knob["default_value"]["value"] for name, knob in handle.details("test:knobs", NEGATION)["knobs"].items()
    }
    for knobs, kernel, workspace in [
        ({}, "first", 128),
        (defaults, "first", 128),
        ({"global.benchmarking": 1}, "first", 128),
        *(
            ({name: value}, "second", 64)
            for name, value in [("block", 64), ("wide", 0), ("tile", "[8]"), ("share", 0.25), ("unroll", -1)]
        ),
        ({"global.workspace_size_limit": 127}, "second", 64),
        ({"allow.rough": 1}, "rough", 32),
        ({"math": "rough"}, "rough", 32),
    ]:
        with handle.context("test:knobs", NEGATION, knobs) as context:
            assert (logged(plugin, "selected")[-1], context.workspace_bytes) == (f"test:knobs / {kernel}", workspace)


@pytest.mark.parametrize(
    ("knobs", "message"),
    [
        ({"blocks": 64}, 'test:knobs has no knob "blocks"'),
        ({"block": 65}, 'the knob "block" takes one of 32, 64, 128 for this graph, not 65'),
        ({"block": "64"}, 'the knob "block" takes one of .*, not "64"'),
        ({"block": 32}, "no kernel of test:knobs applies to the graph with block = 32"),
        ({"block": 64, "wide": 1}, "no kernel .* with block = 64, wide = 1"),
        ({"global.workspace_size_limit": 0}, "no kernel .* with global.workspace_size_limit = 0"),
        ({"global.workspace_size_limit": -1}, "the knob .* takes a number of bytes, not -1"),
        ([("block", 64), ("block", 64)], 'the knob "block" is set twice'),
        ([("global.x", 1)] * 1025, "the engine config cannot be read: it has more than 1024 settings"),
    ],
)
def test_a_bad_setting_says_why(handle, plugin, knobs, message):
    with pytest.raises(PluginError, match=f"INVALID_VALUE: {message}"):
        handle.workspace_bytes(config(plugin.engines["test:knobs"], knobs), NEGATION)


def test_a_damaged_config_only_fails(handle, plugin):
    whole = config(plugin.engines["test:knobs"], {"tile": "[8]", "share": 0.25, "global.workspace_size_limit": 64})
    for size in range(len(whole) - 4):
        with pytest.raises(PluginError, match="INVALID_VALUE: the engine config cannot be read"):
            handle.workspace_bytes(whole[:size], NEGATION)
    generator = random.Random(0)
    for _ in range(300):
        damaged = bytearray(whole)
        for place in generator.sample(range(len(whole)), 2):
            damaged[place] = generator.choice([0, 127, 255, generator.randrange(256)])
        with suppress(PluginError):
            assert handle.workspace_bytes(bytes(damaged), NEGATION) in (64, 128)


def launched(recipe, addresses, stream):
    """What Python's plan would give the runtime."""

    def value(argument):
        if isinstance(argument, Sides):
            return b"".join(map(value, argument.parts)) or bytes(8)
        if isinstance(argument, Scalar):
            return pack_scalar(argument.type, np.atleast_1d(argument.value).tolist(), argument.name)
        if isinstance(argument, Prepared):
            return words(SCRATCH + recipe.workspace_bytes - recipe.prepared_bytes)[0]
        return words(addresses.get(argument.uid, 0) if isinstance(argument, Pointer) else SCRATCH)[0]

    return [
        Launched(
            each.code.entry, (*each.grid, *each.block, each.shared_mem_bytes), stream, [*map(value, each.arguments)]
        )
        for each in recipe.launches
    ]


def assert_launches_as_python_does(handle, runtime, library, graph, knobs, python_knobs=None):
    recipe = library.select(graph, ARCH, knobs if python_knobs is None else python_knobs).best.recipe()
    addresses = {tensor.uid: (tensor.uid + 1) << 32 for tensor in (*graph.outputs, *graph.inputs)}
    with runtime.stream() as stream, handle.context(recipe.engine, graph, knobs) as context:
        expected = launched(recipe, addresses, 0) + launched(recipe, addresses, stream)
        runtime.sizes |= {each.entry: list(map(len, each.arguments)) for each in expected}
        runtime.launches.clear()
        for each in (stream, None):
            context.execute(addresses | {999: 1}, SCRATCH)
            handle.set_stream(each)
    assert (runtime.launches, context.workspace_bytes) == (expected, recipe.workspace_bytes)
    return recipe


def test_a_fused_convolution_is_launched_as_python_launches_it(handle, runtime, library):
    recipe = assert_launches_as_python_does(handle, runtime, library, CASES["3x3"].graph(), {"family": "winograd"})
    assert len(recipe.launches) > 1 and recipe.workspace_bytes >= recipe.prepared_bytes > 0


def test_the_side_inputs_of_a_tail_arrive_as_one_argument(handle, runtime, library):
    assert_launches_as_python_does(handle, runtime, library, TAILS["residual block"], {"family": "direct"})
    graph, number = TAILS["odd sides"], np.array(0.5, np.float32)
    (launch,) = library.select(graph, ARCH, {"family": "direct"}).best.recipe().launches
    addresses = {tensor.uid: (tensor.uid + 1) << 32 for tensor in (*graph.outputs, *graph.inputs)}
    parts = launch.arguments[2].parts
    runtime.sizes[launch.code.entry] = [8, 8, 8 * len(parts), 8]
    with handle.context("ukd:conv_fwd", graph, {"family": "direct"}) as context:
        context.execute(addresses | {parts[1].uid: number.ctypes.data})
    wanted = [
        words(addresses[part.uid])[0] if isinstance(part, Pointer) else number.tobytes() + bytes(4) for part in parts
    ]
    assert runtime.launches[-1].arguments[2] == b"".join(wanted)


def test_a_run_time_knob_replaces_an_attribute(handle, runtime, library, plugin):
    steep = relu(slope=2.0)
    knob = handle.details("ukd:relu", steep)["knobs"]["negative_slope"]
    assert (knob["default_value"], knob["constraint"]) == ({"value": 2}, {"min_value": 0, "max_value": 2})
    assert_launches_as_python_does(handle, runtime, library, steep, {"negative_slope": 0.25})
    assert_launches_as_python_does(handle, runtime, library, steep, {"negative_slope": 2.0}, {})
    unset = math.nextafter(0, -1)
    assert struct.pack("d", unset) in handle.details_bytes("ukd:relu", relu())
    assert_launches_as_python_does(handle, runtime, library, relu(), {"negative_slope": unset}, {})
    for value in (1.5, -0.5, math.nan, "1"):
        with pytest.raises(PluginError, match='INVALID_VALUE: the knob "negative_slope" takes a number from 0 to 1'):
            handle.workspace_bytes(config(plugin.engines["ukd:relu"], {"negative_slope": value}), steep)


def test_an_empty_graph_needs_no_memory_and_launches_nothing(handle, runtime):
    with handle.context("test:knobs", negation((0, 4))) as context:
        context.execute({0: None})
    assert (context.workspace_bytes, runtime.launches) == (0, [])


def test_pointers_are_checked_before_anything_is_launched(handle, runtime):
    with handle.context("test:knobs", NEGATION) as context:
        for addresses, workspace, message in [
            ({1: Y}, SCRATCH, r'tensor "x" \(uid 0\) has no memory'),
            ({0: X, 1: None}, SCRATCH, r'tensor "y" \(uid 1\) has no memory'),
            ({0: X + 8, 1: Y}, SCRATCH, 'tensor "x" .* is aligned to 8 bytes; the plan needs 16'),
            ({0: X, 1: X + 16}, SCRATCH, 'tensor "y" .* overlaps tensor "x"'),
            ({0: X, 1: Y}, None, "the workspace has no memory"),
            ({0: X, 1: Y}, SCRATCH + 4, "the workspace is aligned to 4 bytes"),
            ({0: X, 1: Y}, X - 112, 'the workspace overlaps tensor "x"'),
            ({0: X, 1: Y}, Y + 80, 'the workspace overlaps tensor "y"'),
        ]:
            with pytest.raises(PluginError, match=f"INVALID_VALUE: {message}"):
                context.execute(addresses, workspace)
        assert not runtime.launches
        context.execute({0: X, 1: X + 96}, X - 128)
        context.execute({0: X, 1: X}, SCRATCH)
    assert [each.arguments[:2] for each in runtime.launches] == [words(X, X + 96), words(X, X)]
    with (
        handle.context("test:faulty", negation(operation="ABS"), {"fault": "object"}) as context,
        pytest.raises(PluginError, match="overlaps"),
    ):
        context.execute({0: X, 1: X})


def test_views_overlap_only_if_they_share_an_element(handle):
    """They are tried at every distance at which they could meet. The same address needs the same layout."""
    generator, verdicts = random.Random(0), set()
    for _ in range(12):
        dims = generator.randint(2, 4), generator.randint(2, 3)
        steps = generator.randint(1, 3), generator.randint(1, 3)
        x_strides, y_strides = ((step * dims[1] + generator.randint(0, 6), step) for step in steps)
        builder = GraphBuilder()
        x = builder.tensor("x", dims, strides=x_strides, alignment=4)
        builder.output(builder.pointwise("NEG", x), "y", strides=y_strides, alignment=4)
        xs, ys = ({int(np.dot(index, strides)) for index in np.ndindex(dims)} for strides in (x_strides, y_strides))
        with handle.context("test:knobs", builder.build()) as context:
            for distance in range(-max(ys) - 1, max(xs) + 2):
                shared = bool(xs & {each + distance for each in ys}) and (distance, x_strides) != (0, y_strides)
                verdicts.add((shared, -max(ys) <= distance <= max(xs)))
                with pytest.raises(PluginError, match="overlaps") if shared else ExitStack():
                    context.execute({0: X, 1: X + 4 * distance}, SCRATCH)
    assert verdicts == {(True, True), (False, True), (False, False)}


def test_a_pass_by_value_tensor_is_read_in_its_own_type(handle, runtime):
    generator = np.random.default_rng(0)
    for dtype in ARRAY_DTYPES:
        kind = numpy_dtype(dtype)
        if kind.itemsize == 1:
            values = np.arange(2 if dtype == "BOOLEAN" else 256, dtype=np.uint8).view(kind)
        else:
            with np.errstate(invalid="ignore"):
                values = np.array([0, 1e-7, 1e-39, -1.5, math.inf, math.nan, *generator.normal(0, 1e3, 40)]).astype(
                    kind
                )
        runtime.launches.clear()
        with handle.context("test:scalars", scaling(dtype), {"taken": "f32"}) as context:
            for index in range(len(values)):
                context.execute({0: X, 1: values[index:].ctypes.data, 2: Y})
        passed = np.frombuffer(b"".join(each.arguments[2] for each in runtime.launches), np.float32)
        np.testing.assert_array_equal(passed, values.astype(np.float32), dtype)


def test_a_pass_by_value_tensor_must_fit_its_parameter(handle, runtime):
    for taken, dtype, code, fitting, unfit in [
        ("i32", "DOUBLE", "i", [-(2**31), 2**31 - 1], [2**31, 0.5, math.nan]),
        ("u32", "INT64", "I", [0, 2**32 - 1], [-1, 2**32]),
        ("i64", "INT64", "q", [-(2**63), 2**63 - 1], []),
        ("i64", "DOUBLE", "q", [-(2**63)], [2.0**63, math.inf]),
        ("f32", "DOUBLE", "f", [0.1, -math.inf], [1e39]),
    ]:
        with handle.context("test:scalars", scaling(dtype), {"taken": taken}) as context:
            for value in fitting + unfit:
                host = np.array(value, numpy_dtype(dtype))
                refused = pytest.raises(PluginError, match=f'INVALID_VALUE: tensor "factor" .* fits {taken}, not')
                with ExitStack() if value in fitting else refused:
                    context.execute({0: X, 1: host.ctypes.data, 2: Y})
                    assert runtime.launches[-1].arguments[2] == struct.pack(code, value)
            with pytest.raises(PluginError, match=r"INVALID_VALUE: .* has no pointer to its value"):
                context.execute({0: X, 2: Y})


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("fewer", "fewer takes 2 parameters, but args_signature lists 3"),
        ("kind", "kind takes a 32-bit float as parameter 3, but args_signature passes count, a 32-bit integer"),
        ("size", "size takes a 64-bit integer as parameter 3"),
        ("pointer", "pointer takes a pointer as parameter 3"),
        ("object_size", "size takes a 64-bit value as parameter 3"),
        ("syntax", r"negate does not compile(.|\n)*neg.hip:\d+:\d+: error: this kernel is broken"),
    ],
)
def test_a_kernel_that_does_not_fit_its_launch_is_refused(handle, fault, message):
    with pytest.raises(PluginError, match=f"INTERNAL_ERROR: test:faulty / {fault}: {message}"):
        handle.context("test:faulty", negation(operation="ABS"), {"fault": fault}).__enter__()


@pytest.mark.parametrize(
    ("attributes", "message"),
    [
        ((64, 0), "is launched with 128 threads in a block, and can have 64"),
        ((1024, 65537), "needs 65537 bytes of shared"),
    ],
)
def test_a_kernel_that_needs_too_much_is_refused(handle, runtime, attributes, message):
    reported = (c_int * 2).in_dll(runtime.library, "function_attributes")
    reported[:] = attributes
    try:
        with pytest.raises(PluginError, match=message):
            handle.context("test:knobs", NEGATION).__enter__()
    finally:
        reported[:] = 1024, 0


def test_a_failure_of_hip_is_reported_cleared_and_leaks_nothing(handle, runtime, plugin):
    before = runtime.library.live_objects()
    for call in ("hipModuleLoadData", "hipModuleGetFunction", "hipFuncGetAttribute", "hipModuleLaunchKernel"):
        assert runtime.library.live_objects() == before
        with (
            runtime.failing(call),
            pytest.raises(PluginError, match=f"INTERNAL_ERROR: .*{call} failed: it went wrong"),
            handle.context("test:knobs", NEGATION) as context,
        ):
            context.execute({0: X, 1: Y}, SCRATCH)
        assert runtime.library.hipGetLastError() == 0
    assert logged(plugin, "compiling") == ["negate"]


def test_a_context_runs_on_the_device_of_its_stream(handle, runtime):
    with runtime.stream(0) as near, runtime.stream(1) as far:
        handle.set_stream(far)
        with handle.context("test:knobs", NEGATION) as context:
            for stream in (far, None):
                handle.set_stream(stream)
                context.execute({0: X, 1: Y}, SCRATCH)
                assert (runtime.launches[-1].stream, runtime.device()) == (stream or 0, 0)
            handle.set_stream(near)
            with pytest.raises(PluginError, match="the stream is on device 0; the plan runs on device 1"):
                context.execute({0: X, 1: Y}, SCRATCH)
        with handle.context("test:knobs", NEGATION) as context:
            context.execute({0: X, 1: Y}, SCRATCH)


def scale_by(handle, taken):
    with handle.context("test:scalars", scaling("INT32"), {"taken": taken}) as context:
        factor = c_int(3)
        context.execute({0: X, 1: ctypes.addressof(factor), 2: Y})


def test_the_cache_is_bounded_and_unloads_nothing_in_use(plugin, runtime):
    live, before = runtime.library.live_objects, runtime.library.live_objects()
    plugin.logged.clear()
    with plugin.handle() as handle, plugin.handle() as other, handle.context("test:knobs", NEGATION) as held:
        for taken in ("i32", "u32", "i32", "f32"):
            scale_by(handle, taken)
        scale_by(other, "i32")
        assert logged(plugin, "compiling") == ["negate", "by_i32", "by_u32", "by_f32"]
        assert live() == before + CACHED_KERNELS + 1
        held.execute({0: X, 1: Y}, SCRATCH)
    assert live() == before


def test_a_captured_kernel_stays_loaded_and_loading_ends_no_capture(plugin, runtime):
    before, graph = runtime.library.live_objects(), c_void_p()
    with runtime.stream() as stream, plugin.handle() as handle:
        handle.set_stream(stream)
        runtime.library.hipStreamBeginCapture(c_void_p(stream), 0)
        scale_by(handle, "i32")
        runtime.library.hipStreamEndCapture(c_void_p(stream), byref(graph))
        runtime.library.hipGraphDestroy(graph)
    assert runtime.library.live_objects() == before + 1


def test_threads_share_kernels_and_contexts_but_not_errors(handle, plugin, runtime):
    def work(thread):
        with plugin.handle() as own, own.context("test:knobs", NEGATION) as context:
            for turn in range(50):
                offset = (thread * 50 + turn) * 256
                (shared if turn % 2 else context).execute({0: X + offset, 1: Y + offset}, SCRATCH, own)
                with pytest.raises(PluginError, match=f"no engine has the id {thread}$"):
                    plugin.ask(c_char_p, "EnginePluginGetEngineName", c_int64(thread))

    with (
        handle.context("test:faulty", negation(operation="ABS"), {"fault": "object"}) as shared,
        ThreadPoolExecutor(4) as pool,
    ):
        list(pool.map(work, range(4)))
    assert logged(plugin, "compiling") == ["negate"]
    expected = [words(X + offset, Y + offset) for offset in range(0, 200 * 256, 256)]
    assert sorted(each.arguments[:2] for each in runtime.launches) == sorted(expected)


def test_the_log_keeps_to_its_level(handle, plugin):
    plugin.call("PluginSetLogLevel", ERROR)
    with (
        handle.context("test:faulty", negation(operation="ABS"), {"fault": "object"}) as context,
        suppress(PluginError),
    ):
        context.execute({})
    plugin.call("PluginSetLogLevel", INFO)
    assert plugin.logged == [(ERROR, b'[ukd_engines] tensor "y" (uid 1) has no memory')]
