"""AMD code objects from the real HIPRTC, and our driver over a stand-in for the HIP runtime."""

import hashlib
import os
import random
import re
import shutil
import struct
import subprocess
import sys
import zlib
from contextlib import suppress
from pathlib import Path

import pytest
from msgspec.structs import replace

from ingestor.backends import CompileError, find_target
from ingestor.backends.compiler import compile_source
from ingestor.recipe import CodeObject, Scalar
from ingestor.runtime.launches import LaunchError, compile_launch
from tests.ingestor.runtime.plans import scaling_recipe

pytestmark = pytest.mark.usefixtures("hiprtc")
STAGE = scaling_recipe().launches[0]


@pytest.fixture
def code():
    return compile_source(STAGE.code, find_target("gfx942")).code


@pytest.fixture
def load(tmp_path):
    def load(data, arch="gfx942:sramecc+:xnack-", entry="stage", **changes):
        (tmp_path / "k.hsaco").write_bytes(data)
        launch = replace(STAGE, code=CodeObject(tmp_path / "k.hsaco", entry), **changes)
        return compile_launch(launch, find_target(arch))

    return load


def bundle(triple="amdgcn-amd-amdhsa", **objects):
    """Laid out as clang-offload-bundler's documentation says."""
    names = {f"hipv4-{triple}--{arch}".encode(): code for arch, code in objects.items()}
    names = {b"host-x86_64-unknown-linux-gnu-": b""} | names
    header = b"__CLANG_OFFLOAD_BUNDLE__" + struct.pack("<Q", len(names))
    body = b""
    for name, code in names.items():
        header += struct.pack("<3Q", 4096 + len(body), len(code), len(name)) + name
        body += code
    return header.ljust(4096, b"\0") + body


def compressed(data, version=3, method=0, size=None):
    packed = pytest.importorskip("zstandard").compress(data) if method == 1 else zlib.compress(data)
    sizes = {1: "I", 2: "II", 3: "QQ"}[version]
    values = [16 + struct.calcsize(sizes) + len(packed), len(data) if size is None else size][-len(sizes) :]
    return b"CCOB" + struct.pack(f"<HH{sizes}", version, method, *values) + hashlib.md5(data).digest()[:8] + packed


def test_the_driver_over_a_stand_in_runtime():
    command = [sys.executable, "-m", "pytest", "-q", "--color=no", Path(__file__).with_name("hip_driver_cases.py")]
    child = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    assert child.returncode == 0, child.stdout
    # The status is 0 when cases skip, too.
    assert re.fullmatch(r"\d+ passed(, \d+ warnings?)? in .*", child.stdout.splitlines()[-1]), child.stdout


def test_hiprtc_works_where_comgr_has_no_versioned_name(tmp_path, monkeypatch):
    """PyTorch's wheels are laid out so. A flag has the source compiled by a new process."""
    real, libraries = Path(os.environ.get("ROCM_PATH", "/opt/rocm"), "lib"), tmp_path / "lib"
    libraries.mkdir()
    for path in real.glob("*.so*"):
        if not path.name.startswith(("libamd_comgr.so.", "libhiprtc.so")):
            (libraries / path.name).symlink_to(path)
    shutil.copy(real / "libhiprtc.so", libraries)
    monkeypatch.setenv("ROCM_PATH", str(tmp_path))
    monkeypatch.setenv("UKD_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr("ingestor.backends.child._spares", {})
    assert compile_source(replace(STAGE.code, flags=("-O1",)), find_target("gfx942")).registers


def test_a_code_object_s_notes_give_its_parameters(load, code):
    assert list(map(str, load(code).parameters)) == ["a pointer"] * 2 + ["a 32-bit value"] * 3
    with pytest.raises(LaunchError, match="takes a 32-bit value as parameter 5"):
        load(code, arguments=(*STAGE.arguments[:4], Scalar("scale", "i64", 1)))


def test_a_bundle_gives_the_code_for_the_device(load, code):
    other = compile_source(STAGE.code, find_target("gfx1100")).code
    assert load(bundle(gfx1100=other, gfx942=code)).code == code
    with pytest.raises(CompileError, match="compiled for gfx1100, gfx942, and cannot run on gfx90a"):
        load(bundle(gfx1100=other, gfx942=code), "gfx90a")


@pytest.mark.parametrize(("version", "method"), [(1, 0), (2, 0), (3, 0), (2, 1), (3, 1)])
def test_a_compressed_bundle_is_unpacked_and_its_damage_is_found(load, code, version, method):
    data = compressed(bundle(gfx942=code), version, method)
    assert load(data).code == code
    for damaged in (data[:12], data[:-100], data[:200] + bytes(8) + data[208:]):
        with pytest.raises(CompileError, match="a damaged bundle"):
            load(damaged)


def test_the_newest_clang_s_names_for_a_target_are_understood(load):
    """The note keeps its length, so its features give way to the longer triple."""
    old, new = b"amdgcn-amd-amdhsa--gfx942:sramecc+:xnack-", b"amdgpu9.42-amd-amdhsa-none-gfx9-4-generic"
    code = compile_source(STAGE.code, find_target("gfx942:sramecc+:xnack-")).code
    assert old in code and len(new) == len(old)
    data = bundle("amdgpu9.42-amd-amdhsa", gfx942=code.replace(old, new))
    assert load(data, "gfx950").entry == "stage"
    with pytest.raises(CompileError, match="compiled for gfx9-4-generic, and cannot run on gfx90a"):
        load(data, "gfx90a")


def test_a_code_object_that_cannot_serve_says_why(load, code):
    for data, options, message in [
        (code, {"arch": "sm_90"}, "is an AMD code object, and cannot run on sm_90"),
        (code, {"entry": "stag"}, "no kernel named 'stag'; did you mean \"stage\""),
        (b"", {}, "not a whole"),
        (code[:-1], {}, "not a whole"),
        (bundle(gfx942=code)[:40], {}, "a damaged bundle"),
        (compressed(bundle(gfx942=code), size=0), {}, "a damaged bundle"),
        (compressed(bundle(gfx942=code), method=7), {}, "a damaged bundle"),
        (compressed(code, size=1 << 40), {}, "larger than the limit of 256 MiB once it is unpacked"),
        (b"CCOB\x09\0", {}, "of version 9"),
    ]:
        with pytest.raises(CompileError, match=rf"k\.hsaco.*{message}"):
            load(data, **options)


def test_a_damaged_code_object_raises_only_our_errors(load, code):
    generator = random.Random(0)
    # The file's header and notes come first, and its section headers last.
    places = [*range(2000), *range(len(code) - 1000, len(code))]
    for _ in range(int(os.environ.get("UKD_FUZZ_ROUNDS", 100))):
        damaged = bytearray(code)
        for place in generator.sample(places, 8):
            damaged[place] = generator.choice([0, 255, generator.randrange(256)])
        with suppress(CompileError, LaunchError):
            assert load(bytes(damaged)).entry == "stage"
