"""A cache key covers all that shapes a binary, and no state of the folder can do harm."""

import errno
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from msgspec.structs import replace

from ingestor.backends import cpu, find_target
from ingestor.backends.cache import DiskCache, cache_folder
from ingestor.backends.compiler import compile_source, source_key
from tests.ingestor.backends.launching import write_source

CPU = find_target("cpu")
TEXT = '#include "value.h"\nextern "C" __global__ void kernel(int* out) { *out = value + A; }'


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("UKD_CACHE", str(tmp_path / "mon caché"))
    return tmp_path / "mon caché"


@pytest.fixture
def source(tmp_path):
    (tmp_path / "value.h").write_text("const int value = 1;")
    return write_source(tmp_path, TEXT, A=1, B=2)


def entries(folder):
    return [path for path in folder.rglob("*") if path.is_file()]


def test_the_key_changes_with_all_that_matters(source, monkeypatch):
    keys = [source_key(source, CPU), source_key(replace(source, entry="other"), CPU)]
    keys += [source_key(replace(source, defines=(("A", value), ("B", 2))), CPU) for value in (2, 1.0, (1, 1))]
    source.path.with_name("value.h").write_text("const int value = 2;")
    keys.append(source_key(source, CPU))
    source.path.write_text(TEXT.replace("+", "-"))
    keys.append(source_key(source, CPU))
    monkeypatch.setenv("CXX", os.environ.get("CXX", "c++") + " -DNEWER")
    keys.append(source_key(source, CPU))
    monkeypatch.setattr(cpu, "options", lambda target: ["-O0"])
    keys.append(source_key(source, CPU))
    assert len(set(keys)) == len(keys)


def test_the_key_changes_with_the_arch(source, nvrtc, hiprtc):
    assert len({source_key(source, find_target(arch)) for arch in ("sm_80", "sm_90", "gfx90a", "gfx942")}) == 4


def test_the_key_survives_a_move_and_another_order_of_defines(source, tmp_path_factory):
    key, elsewhere = source_key(source, CPU), tmp_path_factory.mktemp("elsewhere")
    source.path.with_name("value.h").rename(elsewhere / "value.h")
    assert source_key(write_source(elsewhere, TEXT, B=2, A=1), CPU) == key


def test_a_torn_entry_is_a_miss_and_is_written_again(folder, source, monkeypatch):
    binary = compile_source(source, CPU)
    builds = []
    monkeypatch.setattr(cpu, "build", lambda *_: builds.append(1) or binary)
    (entry,) = entries(folder)
    whole = entry.read_bytes()
    for torn in [b"", whole[:10], whole[:-1], whole * 2, whole[:-9] + b"\0" * 9]:
        entry.write_bytes(torn)
        assert compile_source(source, CPU) == binary == compile_source(source, CPU)
        assert entry.read_bytes() == whole
    assert len(builds) == 5


def test_a_folder_that_cannot_be_made_only_costs_a_compile(folder, source):
    folder.write_text("a file is in the way")
    assert compile_source(source, CPU).key == source_key(source, CPU)


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EROFS])
def test_a_full_or_read_only_folder_still_serves_what_it_has(folder, monkeypatch, code):
    cache = DiskCache("test", 1 << 20)
    cache.put("old", b"kept")

    def refuse(path, *_):
        if code == errno.ENOSPC:
            os.close(os.open(path, os.O_CREAT))
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(Path, "write_bytes", refuse)
    monkeypatch.setattr(os, "utime", refuse)
    cache.put("new", b"lost")
    assert (cache.get("old"), cache.get("new"), len(entries(folder))) == (b"kept", None, 1)


def test_the_cache_is_bounded_and_drops_what_was_used_longest_ago(folder, monkeypatch):
    monkeypatch.setattr("ingestor.backends.cache._SHARDS", 1)
    cache = DiskCache("test", 3500)
    for key in "abc":
        cache.put(key, bytes(1000))
    for entry in entries(folder):
        os.utime(entry, (0, 0))
    assert cache.get("a") and cache.get("c")
    cache.put("d", bytes(1000))
    assert [key for key in "abcd" if cache.get(key)] == ["a", "c", "d"]


def test_readers_never_see_a_mixture_of_writers(folder):
    cache = DiskCache("test", 1 << 30)

    def write_and_read(writer):
        cache.put("key", bytes([writer]) * 200_000)
        return set(cache.get("key"))

    with ThreadPoolExecutor(8) as pool:
        assert {len(seen) for seen in pool.map(write_and_read, range(64))} == {1}
    assert len(entries(folder)) == 1


def test_the_default_folder_is_the_platform_s(monkeypatch):
    monkeypatch.delenv("UKD_CACHE")
    assert cache_folder().name == "ukd" and "cache" in str(cache_folder()).lower()
