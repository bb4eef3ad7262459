"""A kernel's compiler flags, from its descriptor to each compiler."""

import hashlib

import numpy as np
import pytest
from msgspec import msgpack
from msgspec.structs import replace

from ingestor.backends import CompileError, find_target
from ingestor.backends.compiler import compile_source, source_key
from ingestor.backends.flags import flag_fault
from ingestor.recipe import Source
from ingestor.trial.fingerprints import DeviceKind, Fingerprints
from tests.ingestor.authoring import Authored, negation
from tests.ingestor.backends.launching import write_source

CPU = find_target("cpu")
SHARED = (
    'extern "C" __global__ void kernel(float* x) { __shared__ float s[COUNT]; s[threadIdx.x] = *x; __syncthreads();'
)
SHARED += " *x = s[int(*x)] / x[1]; }"


@pytest.fixture
def engine(tmp_path):
    return Authored(tmp_path / "neg")


def with_flags(engine, flags):
    engine.kernels[0]["kernel_source"]["build"] = {"flags": flags}
    return engine


def test_flags_reach_their_own_compiler_only(target, tmp_path):
    flags = ("-ffast-math", "-O3", ("cpu", "-DCOUNT=64"), ("cuda", "-DCOUNT=128"), ("hip", "-DCOUNT=(200 + 56)"))
    flags += (("cuda", "--maxrregcount=64"), ("hip", "-mllvm"), ("hip", "-amdgpu-early-inline-all=true"))
    binary = compile_source(replace(write_source(tmp_path, SHARED), flags=flags), target)
    assert binary.shared_mem_bytes == 4 * {"cpu": 64, "cuda": 128, "hip": 256}[target.backend]


@pytest.mark.parametrize("target", ["sm_90"], indirect=True)
def test_nvrtc_gets_fast_math_in_its_own_spelling(target, tmp_path):
    source = write_source(tmp_path, SHARED, COUNT=64)
    plain, ours, its = (
        compile_source(replace(source, flags=flags), target).code
        for flags in [(), ("-ffast-math",), ("--use_fast_math",)]
    )
    assert plain != ours == its


def test_a_flag_that_the_compiler_does_not_know_is_an_error(target, tmp_path):
    with pytest.raises(CompileError, match=r"(?s)no-such-thing.*Its flags: -fno-such-thing$"):
        compile_source(replace(write_source(tmp_path, SHARED, COUNT=1), flags=("-fno-such-thing",)), target)


def test_the_key_covers_the_flags_that_apply_and_their_order(tmp_path):
    source = write_source(tmp_path, SHARED)

    def key(*flags):
        return source_key(replace(source, flags=flags), CPU)

    assert len({key(), key("-O2"), key("-O2", "-O3"), key("-O3", "-O2")}) == 4
    assert (key(("cuda", "-O2")), key(("cpu", "-O2"))) == (key(), key("-O2"))


def test_a_fingerprint_changes_only_with_the_flags_that_apply(engine):
    fingerprints = Fingerprints(DeviceKind("any", CPU, "toolchain"))

    def recipe(flags):
        return with_flags(engine, flags).library().select(negation()).best.recipe()

    plain = fingerprints(recipe([]))
    assert fingerprints(recipe({"hip": ["-O2"]})) == plain != fingerprints(recipe(["-O2"]))
    # Stored tables hold digests of this form.
    (launch,) = recipe([]).launches
    stored = {"code": {"path": None, "entry": "negate", "defines": ()}}
    stored |= {name: getattr(launch, name) for name in ("grid", "block", "shared_mem_bytes", "arguments")}
    covered = ("toolchain", 0, [(fingerprints._digest(launch.code), stored)])
    assert plain == "k" + hashlib.sha256(msgpack.encode(covered)).hexdigest()[:20]


@pytest.mark.parametrize(
    "flag",
    [
        *["", "-", "file.o", "@options", "-O2 -g", "-O2;ls", "-f$HOME", "-O2\n", "-DA=1\n#x", '-DA="b"', "-DA=\0"],
        *["-I/usr", "-I..", "-Iinc", "-include", "-isystem", "-imacros", "-oout", "-E", "-MD", "-lm", "-Bbin", "-xc"],
        *["-Wl,-Map=map", "-Wp,-MD,deps", "-Xclang", "-Xlinker", "-specs=s", "-wrapper", "-save-temps", "--config=c"],
        *["-fplugin=p", "-fprofile-use", "-fdump-tree-all", "-fmodules", "-fuse-ld=gold", "-ftime-trace"],
        *["--pre-include=h", "--include-path=i", "--pch", "--ptxas-options=--options-file=f", "--rocm-path=r"],
        *["--offload-arch=gfx90a", "-arch=sm_80", "--gpu-architecture=sm_80", "-f" + "x" * 1000],
    ],
)
def test_a_flag_cannot_reach_other_files_or_archs(tmp_path, flag):
    with pytest.raises(CompileError, match=r"kernel\.hip: .*flag"):
        source_key(replace(write_source(tmp_path, SHARED), flags=(("hip", flag),)), CPU)


def test_the_usual_flags_are_allowed():
    usual = "-Ofast -g -std=c++20 -Wno-missing-include-dirs -UA -DB -DC=1/2 -fno-gpu-rdc -munsafe-fp-atomics -lineinfo"
    usual += " -fgpu-flush-denormals-to-zero -ffp-contract=off --ftz=true -Xptxas=-O2 --extra-device-vectorization"
    assert [flag for flag in usual.split() if flag_fault(flag)] == []


@pytest.mark.parametrize("flags", ["-O2", (("rocm", "-O2"),), (2,), (("cpu", "-O2", "-g"),), None])
def test_a_plan_builder_s_malformed_flags_are_an_error(tmp_path, flags):
    with pytest.raises(CompileError, match=r"kernel\.hip: .*flag"):
        source_key(Source(write_source(tmp_path, SHARED).path, "kernel", flags=flags), CPU)


@pytest.mark.parametrize("flags", [["-O2", "-Iinc"], {"all": ["-O2"], "cuda": ["-Iinc"]}])
def test_a_refused_flag_is_reported_at_its_own_line(engine, flags):
    library = with_flags(engine, flags).library()
    (fault,) = library.diagnostics
    assert '"-Iinc"' in (engine.folder / "neg.kdp.json").read_text().splitlines()[fault.line - 1]
    assert [candidate.kernel for candidate in library.select(negation()).candidates] == ["b256"]


@pytest.mark.parametrize(
    ("build", "message"),
    [
        ({"flagz": []}, 'unknown key "flagz"; did you mean "flags"?'),
        ({"flags": {"rocm": []}}, 'unknown key "rocm"'),
        ({"flags": {"cuda": "-O2"}}, 'expected a list, found "-O2"'),
        ({"flags": [2]}, "expected a string, found 2"),
        ({"defines": []}, "expected an object, found []"),
    ],
)
def test_a_fault_under_build_is_reported_at_its_own_key(engine, build, message):
    engine.kernels[0]["kernel_source"]["build"] = build
    (error,) = engine.errors()
    assert error.startswith(message)


def test_a_descriptor_s_flags_shape_the_kernel_that_runs(engine):
    engine.source = engine.source.replace("-x[i]", "A * x[i] + B")
    with_flags(engine, {"all": ["-DA=2"], "cpu": ["-DB=1"], "hip": ["-DB=5"]})
    x, y = np.ones((4, 6), np.float32), np.zeros((4, 6), np.float32)
    engine.library().plan(negation()).execute({"x": x, "y": y})
    assert (y == 3).all()
