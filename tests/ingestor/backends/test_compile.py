"""Compiling for each back end, with no device, and what users are told when it fails."""

import codecs
import os
import re
import signal
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import numpy as np
import pytest

from ingestor.backends import CompileError, find_device, find_target
from ingestor.backends.built_in import built_in_files
from ingestor.backends.child import call_apart
from ingestor.backends.compiler import compile_source, source_key
from ingestor.recipe import Source
from ingestor.runtime.launches import compile_launch
from tests.ingestor.backends.dialect import DIALECT
from tests.ingestor.backends.launching import run, write_source
from tests.ingestor.runtime.plans import scaling_recipe

CPU = find_target("cpu")
STORE = 'extern "C" __global__ void kernel(int* out) { *out = VALUE; }'


def stored(source):
    return run(find_device("cpu"), source, np.zeros(1, np.int32))[0][0]


def test_a_binary_reports_its_parameters_and_shared_memory(target):
    binary = compile_launch(scaling_recipe().launches[1], target)
    assert [str(parameter) for parameter in binary.parameters] == [
        *["a pointer"] * 3,
        *["a 96-bit value", "a 32-bit integer", "a 64-bit integer"],
    ]
    assert binary.shared_mem_bytes == 0
    assert compile_source(Source(DIALECT, "sums"), target).shared_mem_bytes == 4096


@pytest.mark.parametrize("arch", ["gfx90a", "gfx942:sramecc+:xnack-", "gfx1100", "gfx1201", "sm_75", "sm_120"])
def test_the_dialect_compiles_for_gpus(request, arch):
    request.getfixturevalue("hiprtc" if "gfx" in arch else "nvrtc")
    binary = compile_source(Source(DIALECT, "convert_BFLOAT16"), find_target(arch))
    assert binary.code.startswith(b"\x7fELF") and binary.registers > 0 and binary.scratch_bytes == 0
    assert arch.partition(":")[0].encode() in binary.code


def test_an_error_shows_the_user_s_own_file_line_and_defines(target, tmp_path, monkeypatch):
    folder = tmp_path / 'mes "noyaux" à moi'
    folder.mkdir()
    monkeypatch.setenv("TMPDIR", str(folder))
    monkeypatch.setattr("tempfile.tempdir", None)
    (folder / "en-tête 1.h").write_text("// one\n// two\n__device__ int f() { return undeclared; }\n")
    source = write_source(folder, f'#include "en-tête 1.h"\n{STORE}', VALUE=1, N=2, C=3)
    with pytest.raises(CompileError) as raised:
        compile_source(source, target)
    assert re.search("\n" + re.escape(str(folder / "en-tête 1.h")) + r"[:(]3\b.*undeclared", str(raised.value))
    assert not re.search(r"ukd_main|ukd\d_", str(raised.value))
    assert str(raised.value).endswith("\nIts defines: C=3; N=2; VALUE=1")


def test_hip_s_usual_includes_are_passed_over(target, tmp_path):
    includes = '#include <hip/hip_runtime.h>\n#include "hip/hip_fp16.h"\n# include<hip/hip_bfloat16.h> // 16\n'
    source = write_source(tmp_path, includes + STORE, VALUE="sizeof(__half) + sizeof(hip_bfloat16)")
    assert len(compile_source(source, target).parameters) == 1


@pytest.mark.parametrize("text", ['extern "C" __global__ void other() {}', "__global__ void kernel() {}"])
def test_a_missing_entry_point_is_named(target, tmp_path, text):
    with pytest.raises(CompileError, match=r'defines no `extern "C" __global__ void kernel\(\.\.\.\)`'):
        compile_source(write_source(tmp_path, text), target)


def test_a_very_long_line_of_the_log_is_cut_short(tmp_path):
    with pytest.raises(CompileError, match="#error aaa") as raised:
        compile_source(write_source(tmp_path, f"#error {'a' * 20_000}\n{STORE}", VALUE=1), CPU)
    assert len(str(raised.value)) < 5000


def test_a_crash_of_nvrtc_is_an_error_and_the_next_compile_works(nvrtc, tmp_path, monkeypatch):
    monkeypatch.setenv("UKD_CACHE", str(tmp_path / "cache"))
    source, target = write_source(tmp_path, STORE.replace("VALUE", "1")), find_target("sm_90")
    os.kill(call_apart(60, os.getpid), signal.SIGSEGV)
    with pytest.raises(CompileError, match="does not compile for sm_90:\nNVRTC crashed"):
        compile_source(source, target)
    assert compile_source(source, target).registers


def test_a_function_with_no_body_is_a_compile_error(tmp_path):
    with pytest.raises(CompileError, match="absent"):
        compile_source(write_source(tmp_path, f"int absent();\n{STORE}", VALUE="absent()"), CPU)


@pytest.mark.parametrize(
    ("compiler", "arch", "message"),
    [
        ("hiprtc", "gfx999", "does not know gfx999; it knows .*gfx942"),
        ("hiprtc", "gfx1100:xnack+", r"for gfx1100:xnack\+"),
        ("nvrtc", "sm_30", "does not know sm_30; it knows .*sm_90"),
    ],
)
def test_an_unknown_arch_is_an_error_and_no_crash(request, compiler, arch, message):
    request.getfixturevalue(compiler)
    with pytest.raises(CompileError, match=message):
        compile_source(Source(DIALECT, "sums"), find_target(arch))


@pytest.mark.parametrize(("command", "message"), [("no-such-compiler", "needs a C"), ("false", "does not compile C")])
def test_a_missing_cxx_is_one_line_that_says_what_to_install(monkeypatch, command, message):
    monkeypatch.setenv("CXX", command)
    with pytest.raises(CompileError, match=rf"^.*{message}.*install g\+\+.*$"):
        compile_source(Source(DIALECT, "sums"), CPU)


@pytest.mark.parametrize(
    ("arch", "hidden", "message"), [("gfx942", "rocm", r'".[hip]"'), ("sm_90", "cuda", r'".[cuda]"')]
)
def test_a_missing_extra_is_one_line_that_says_what_to_install(tmp_path, arch, hidden, message):
    (tmp_path / f"{hidden}.py").write_text("raise ImportError")
    script = f"""
import pathlib, sys
sys.modules.pop({hidden!r}, None)
from ingestor.backends import CompileError, find_target
from ingestor.backends.compiler import compile_source
from ingestor.recipe import Source
try:
    compile_source(Source(pathlib.Path({str(DIALECT)!r}), "sums"), find_target({arch!r}))
except CompileError as error:
    print(error)
"""
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(tmp_path), *sys.path])}
    printed = subprocess.check_output([sys.executable, "-c", script], env=environment, text=True)
    assert f"pip install {message}" in printed and printed.count("\n") == 1


@pytest.mark.parametrize(
    "defines",
    [
        *(
            {"VALUE": text}
            for text in ["1\n#define X", "1\r#", "1 \\", "1 /*", "1 //", "1; }", '"1"', "??/", "é", "\0"]
        ),
        {"VALUE": "_Pragma(P)"},
        *({name: 1} for name in ["A B", "A=1", "-O0", "A\n", "F(x)", ""]),
    ],
)
def test_a_define_cannot_reach_past_its_own_line(tmp_path, defines):
    with pytest.raises(CompileError, match=r"kernel\.hip: the define"):
        source_key(write_source(tmp_path, STORE, **defines), CPU)


def test_a_define_that_looks_like_an_option_stays_a_value(tmp_path):
    assert stored(write_source(tmp_path, f"constexpr int o = 1, O0 = 2;\n{STORE}", VALUE="-o -O0")) == -3


def test_sources_that_cannot_be_used(tmp_path):
    (tmp_path / "binary").write_bytes(b"\x7fELF\0")
    with (tmp_path / "huge").open("wb") as huge:
        huge.truncate(17 << 20)
    for number in range(300):
        (tmp_path / f"{number}.h").write_text(f'#include "{number + 1}.h"')
    for name, entry, message in [
        ("absent", "kernel", "absent: no such file"),
        (".", "kernel", "no such file"),
        ("binary", "kernel", "not a text file"),
        ("huge", "kernel", "larger than the limit of 16 MiB"),
        ("0.h", "kernel", "at most 256 files"),
        ("299.h", "k)\n#error", "not a C identifier"),
    ]:
        with pytest.raises(CompileError, match=message):
            source_key(Source(tmp_path / name, entry), CPU)


def test_a_source_reads_the_same_however_it_was_saved(tmp_path):
    text = f"// café\n#define VALUE \\\n 7\n{STORE}"
    source = write_source(tmp_path, text)
    key = source_key(source, CPU)
    for saved in [codecs.BOM_UTF8 + text.encode(), text.replace("\n", "\r\n").encode(), text.encode("utf-16")]:
        source.path.write_bytes(saved)
        assert source_key(source, CPU) == key
    source.path.write_bytes(text.encode("latin-1"))
    assert stored(source) == 7


def test_headers_are_found_beside_the_file_that_includes_them(tmp_path):
    for name, value in ("a", 1), ("b", 20):
        (tmp_path / name).mkdir()
        (tmp_path / name / "outer.h").write_text('#pragma once\n#include "inner.h"')
        (tmp_path / name / "inner.h").write_text(f'#pragma once\n#include "outer.h"\nconst int {name} = {value};')
    includes = '#include "a/outer.h"\n  # include "b/outer.h"\n#if 0\n#include "absent.h"\n#endif\n'
    assert stored(write_source(tmp_path, includes + STORE, VALUE="a + b")) == 21


def test_a_header_in_the_current_folder_is_not_found(target, tmp_path, monkeypatch):
    """The cache key would not cover it."""
    (tmp_path / "current").mkdir()
    (tmp_path / "current" / "stray.h").write_text("#define VALUE 1")
    monkeypatch.chdir(tmp_path / "current")
    monkeypatch.setattr("ingestor.backends.child._spares", {})
    with pytest.raises(CompileError, match=r"stray\.h"):
        compile_source(write_source(tmp_path, f'#include "stray.h"\n{STORE}'), target)


def built_in(name):
    return built_in_files()[name].read_text()


def test_an_exact_copy_of_a_built_in_header_is_that_header(target, tmp_path):
    for name in ("ukd.h", "activation.h"):
        (tmp_path / name).write_text(built_in(name))
    includes = '#include "ukd.h"\n#include "activation.h"\n#include "ukd.h"\n'
    source = write_source(tmp_path, includes + STORE, VALUE="sizeof(ukd::HALF)")
    assert len(compile_source(source, target).parameters) == 1


def test_a_changed_copy_of_a_built_in_header_is_named_in_one_line(target, tmp_path):
    (tmp_path / "ukd.h").write_text("// Mine.\n" + built_in("ukd.h"))
    with pytest.raises(CompileError, match=rf"\A.* {tmp_path}/ukd.h is a changed copy of ukd's own ukd.h.*\Z"):
        compile_source(write_source(tmp_path, f'#include "ukd.h"\n{STORE}', VALUE=1), target)


def test_a_header_that_only_shares_a_built_in_name_is_the_user_s_own(tmp_path):
    (tmp_path / "ukd.h").write_text("const int mine = 4;")
    source = write_source(tmp_path, f'#include "ukd.h"\n{STORE}', VALUE="mine")
    assert stored(source) == 4
    (tmp_path / "ukd.h").write_text("const int mine = 4;\nconst int mine = 5;")
    with pytest.raises(CompileError, match=r"ukd\.h:2.*redefinition"):
        stored(source)


def test_a_process_pool_compiles_with_only_a_target(tmp_path, monkeypatch):
    """Both write the same entry of one empty cache."""
    monkeypatch.setenv("UKD_CACHE", str(tmp_path / "cache"))
    source = write_source(tmp_path, STORE, VALUE=5)
    with ProcessPoolExecutor(2, get_context("spawn")) as pool:
        binaries = list(pool.map(compile_source, [source] * 2, [CPU] * 2))
    monkeypatch.setattr("ingestor.backends.cpu.build", None)
    assert compile_source(source, CPU) in binaries
