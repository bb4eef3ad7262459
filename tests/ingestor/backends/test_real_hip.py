"""HIP as people write it compiles unedited everywhere. dialect.py runs real_hip.hip on each device."""

import numpy as np
import pytest

from ingestor import Library
from ingestor.backends import CompileError, DeviceError, find_device, find_target
from ingestor.backends.built_in import built_in_files
from ingestor.backends.compiler import compile_source
from ingestor.backends.program import SUPPORT, assemble
from ingestor.recipe import Source
from tests.conftest import REPOSITORY
from tests.ingestor.authoring import Authored
from tests.ingestor.backends.dialect import OWN_NAMES, REAL_HIP, failed_checks
from tests.ingestor.backends.launching import run, write_source
from tests.ingestor.export.building import export

KERNEL = 'extern "C" __global__ void kernel(int* out) {{ {} }}'


def test_real_hip_compiles(target):
    assert [len(compile_source(source, target).parameters) for source in (REAL_HIP, OWN_NAMES)] == [2, 1]


def test_real_hip_runs_on_an_imitation():
    assert failed_checks(find_device("gfx942")) == set()


@pytest.mark.parametrize("backend", ["cpu", "cuda", "hip"])
def test_a_source_gets_only_what_it_mentions(backend, tmp_path):
    def supplied(source, *later):
        return assemble(source, backend, later).main.count("#include") - 2

    quiet = write_source(tmp_path, '// std::exp\n#include <hip/hip_fp16.h>\nauto halfway = "INFINITY"; /* int8_t */')
    assert supplied(quiet) == supplied(Source(REPOSITORY / "ingestor/starter/starter.hip", "any")) == 0
    assert supplied(Source(built_in_files()["conv_winograd.hip"], "any")) == 0
    assert supplied(Source(quiet.path, "any", (("T", "int8_t"),))) == supplied(quiet, "INFINITY") == 1
    assert supplied(Source(quiet.path, "any", flags=("-DT=__hip_bfloat16",))) > 0


def test_an_exported_plugin_carries_the_headers_that_its_kernels_need(tmp_path):
    engine = Authored(tmp_path / "engine", "test:real")
    engine.source = f"#include <cstdint>\nstd::uint8_t* bytes;\n{engine.source}"
    project = export(Library(engine.write(), builtin=False), tmp_path / "out")
    (carried,) = project.rglob("*_std_integers.h")
    assert carried.read_text().strip() == (SUPPORT / "std_integers.h").read_text().strip()
    assert not list(project.rglob("*_hip_bf16.h"))


@pytest.mark.parametrize(
    "text",
    [
        "#include <vector>\n" + KERNEL.format(""),
        KERNEL.format("hip_bfloat16 brain = 1.0f;"),
        KERNEL.format("*out = half(*out) * 2.0f;"),
    ],
)
def test_an_imitation_refuses_what_hiprtc_does(hiprtc, tmp_path, text):
    for target in find_target("gfx942"), find_device("gfx942").target:
        with pytest.raises(CompileError, match=r"kernel\.hip:1:|/vector:"):
            compile_source(write_source(tmp_path, text), target)


@pytest.mark.parametrize("name", ["cpu", "sm_90"])
def test_a_vector_that_a_macro_hides_is_whole_or_an_error(request, tmp_path, name):
    if name == "sm_90":
        request.getfixturevalue("nvrtc")
    hidden = "#define WIDE __attribute__((vector_size(16)))\ntemplate <class T> using Four = T WIDE;\n"
    try:
        compile_source(
            write_source(tmp_path, hidden + KERNEL.format("static_assert(sizeof(Four<int>) == 16);")), find_target(name)
        )
    except CompileError as error:
        assert "plain typedef" in str(error).replace("_", " ")


def test_a_failed_assertion_names_its_line(tmp_path):
    text = "typedef unsigned short ushort;\n#include <cassert>\n" + KERNEL.format("assert(*out);")
    with pytest.raises(DeviceError, match=r"kernel.hip:3: assertion failed: \*out"):
        run(find_device("cpu"), write_source(tmp_path, text), np.zeros(1, np.int32))
