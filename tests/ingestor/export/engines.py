"""Engines that reach the corners of the plugin which the built-in ones do not."""

from ingestor.backends import find_target
from ingestor.backends.compiler import compile_source
from ingestor.recipe import Source
from tests.ingestor.authoring import NODE, SOURCE, Authored, pointer
from tests.ingestor.backends.test_hip import bundle, compressed
from umd import GraphBuilder

WORKSPACE = {"name": "scratch", "kind": "workspace"}
SCALAR_TYPES = {"i32": "int", "u32": "unsigned", "i64": "long long", "f32": "float"}


def write_engines(folder):
    for make in (_knobs, _scalars, _faulty):
        engine = make(folder / make.__name__)
        engine.ued["sdk_version"] = "1.4"
        engine.write()
    return folder


def scaling(dtype):
    builder = GraphBuilder()
    x, factor = builder.tensor("x", (8,)), builder.tensor("factor", (1,), dtype, is_runtime_pass_by_value=True)
    builder.output(builder.pointwise("MUL", x, factor), "y")
    return builder.build()


def _kernel(engine, name, entry="negate", **metadata):
    kernel = engine.kernel(name, **{"block": 64} | metadata)
    kernel["kernel_source"]["entry"] = entry
    return kernel


def _with_fields(engine, **types):
    engine.kmd["fields"] += [{"name": name, "type": kind, "optional": True} for name, kind in types.items()]
    engine.ued["knobs"] += list(types)


def _knobs(folder):
    """Negation, with a knob of every type, a workspace of `block` bytes, and kernels that need a relaxation."""
    engine = Authored(folder, "test:knobs")
    _with_fields(engine, wide="bool", tile="int_list", share="float", math="string", unroll="int")
    engine.ued["behavior_notes"] = ["requires_layout_transform", "Free text is for people."]
    engine.source = SOURCE.replace("int count", "int count, void* scratch")
    # HIPRTC has neither this header nor the type that the define names.
    engine.source += "#include <cstdint>\nstatic_assert(sizeof(NARROW) == sizeof(std::uint16_t));\n"
    engine.udd["args_signature"][1]["in_place"] = ["$x"]
    engine.udd["args_signature"].append(WORKSPACE)
    engine.udd["workspace_bytes"] = "$kernel.block"
    engine.kernels[:] = [
        _kernel(engine, "first", block=128, wide=True, tile=[2, 4], share=0.5) | {"priority": 2},
        _kernel(engine, "second", block=64, wide=False, tile=[8], share=0.25, unroll=-1) | {"priority": 1},
    ]
    engine.add_pack("rough", _kernel(engine, "rough", block=32, math="rough") | {"priority": 3}, relaxations=["rough"])
    for kernel in (*engine.kernels, *engine.extra["rough.kdp.json"]["kernelDescriptors"]):
        narrow = {"if": [{">": ["$kernel.block", 64]}, "__hip_bfloat16", "short"]}
        kernel["kernel_source"]["build"] = {"defines": {"NARROW": narrow}}
    return engine


def _scalars(folder):
    """A product with a pass-by-value tensor, which a kernel takes as the type that the knob names."""
    engine = Authored(folder, "test:scalars")
    _with_fields(engine, taken="string")
    engine.umd["nodes"] = [NODE | {"operands": {"in_0": "$x", "in_1": "$factor?"}}]
    engine.clauses[1] = {"==": ["$neg.operation", "MUL"]}
    engine.source = "".join(
        f'extern "C" __global__ void by_{name}(const float* x, float* y, {spelt} factor) {{}}\n'
        for name, spelt in SCALAR_TYPES.items()
    )
    for name in SCALAR_TYPES:
        factor = {"name": "factor", "kind": "scalar", "type": name, "source": {"from": "tensor", "ref": "$factor"}}
        udd = engine.add(
            "udd", name, grid={"x": 1}, block={"x": 8}, args_signature=[pointer("x"), pointer("y"), factor]
        )
        pack = engine.add_pack(name, _kernel(engine, name, f"by_{name}", taken=name), dispatch=udd["id"])
    # The last pack takes the place of the one that an engine starts with.
    engine.kdp = engine.extra.pop(f"{pack['name']}.kdp.json")
    return engine


def _faulty(folder):
    """ABS, with a code object, and with a kernel for each way in which a launch can fail to fit."""
    engine = Authored(folder, "test:faulty")
    _with_fields(engine, fault="string")
    engine.clauses[1] = {"==": ["$neg.operation", "ABS"]}
    parameters = {"fewer": "", "kind": ", float count", "size": ", long long count", "pointer": ", int* count"}
    for name, last in parameters.items():
        engine.source += f'extern "C" __global__ void {name}(const float* x, float* y{last}) {{}}\n'
    engine.source += "#if BROKEN\n#error this kernel is broken\n#endif\n"
    engine.kernels[:] = [_kernel(engine, name, name, fault=name) for name in parameters]
    engine.kernels.append(_kernel(engine, "syntax", fault="syntax"))
    engine.kernels[-1]["kernel_source"]["build"] = {"defines": {"BROKEN": 1}}
    for name, entry, file in ("object", "negate", "bundle.hsaco"), ("object_size", "size", "neg.hsaco"):
        source = {"kind": "hsaco", "file": file, "symbol": entry}
        engine.kernels.append(_kernel(engine, name, fault=name) | {"kernel_source": source})
    code = compile_source(Source(engine.write() / "neg.hip", "negate"), find_target("gfx942")).code
    (folder / "neg.hsaco").write_bytes(code)
    (folder / "bundle.hsaco").write_bytes(compressed(bundle(gfx942=code)))
    return engine
