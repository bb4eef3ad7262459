"""Reads what an AMD code object says about its kernels."""

from __future__ import annotations

import hashlib
import io
import re
import struct
import zlib
from contextlib import suppress
from importlib import import_module
from typing import TYPE_CHECKING

import msgspec

from ingestor.backends.binary import Binary, Parameter, recorded_parameters
from ingestor.backends.errors import CompileError
from ingestor.backends.program import read_bounded
from ingestor.backends.targets import Target, arch_runs
from umd.files.errors import did_you_mean, install_hint

if TYPE_CHECKING:
    from ingestor.recipe import CodeObject

MAX_CODE_OBJECT_BYTES = 256 << 20

_METADATA_NOTE = "32"
_BUNDLE = b"__CLANG_OFFLOAD_BUNDLE__"
_COMPRESSED = b"CCOB"
# For each version: the magic, the version, the method, the sizes and a hash. The last size is the unpacked one.
_COMPRESSED_HEADERS = {1: struct.Struct("<6xHI8s"), 2: struct.Struct("<6xH4xI8s"), 3: struct.Struct("<6xH8xQ8s")}
_ZLIB, _ZSTD = 0, 1


class _ArgumentNote(msgspec.Struct, rename=lambda name: f".{name}"):
    size: int
    value_kind: str


class _KernelNote(msgspec.Struct, rename=lambda name: f".{name}"):
    name: str
    group_segment_fixed_size: int
    private_segment_fixed_size: int
    vgpr_count: int
    max_flat_workgroup_size: int
    args: tuple[_ArgumentNote, ...] = ()


class _Metadata(msgspec.Struct, rename=lambda name: f"amdhsa.{name}"):
    kernels: list[_KernelNote]
    target: str = ""

    @property
    def arch(self) -> str:
        """The end of `amdgcn-amd-amdhsa--gfx942` or of `amdgpu9.50-amd-amdhsa-unknown-gfx950`."""
        return self.target.split("-", 4)[-1]


def read_code_object(source: CodeObject, target: Target) -> Binary:
    """Reads one code object, or a bundle of them as `hipcc --genco` writes, compressed or not."""
    data = read_bounded(source.path, MAX_CODE_OBJECT_BYTES)
    try:
        objects = objects_in(data)
        for code, metadata in objects:
            # Version 3 does not name its arch, so the driver is left to judge.
            if not metadata.arch or arch_runs(metadata.arch, target.arch):
                key = hashlib.sha256(code + source.entry.encode()).hexdigest()
                return msgspec.structs.replace(describe_kernel(code, metadata, source.entry), key=key)
        archs = ", ".join(metadata.arch for _, metadata in objects) or "no GPU"
        raise CompileError(f"compiled for {archs}, and cannot run on {target.arch}")
    except CompileError as error:
        raise CompileError(f"{source.path}: {error}") from None


def objects_in(data: bytes) -> list[tuple[bytes, _Metadata]]:
    return [(code, _metadata(code)) for code in _unbundle(_decompressed(data))]


def describe_code(code: bytes, entry: str) -> Binary:
    """Describes a kernel that ukd compiled, whose parameters are recorded in more detail than the notes have."""
    binary = describe_kernel(code, _metadata(code), entry)
    return msgspec.structs.replace(binary, parameters=recorded_parameters(code) or binary.parameters)


def describe_kernel(code: bytes, metadata: _Metadata, entry: str) -> Binary:
    kernels = {kernel.name: kernel for kernel in metadata.kernels}
    if entry not in kernels:
        raise CompileError(f"has no kernel named {entry!r}{did_you_mean(entry, kernels)}")
    kernel = kernels[entry]
    return Binary(
        entry=entry,
        code=code,
        parameters=tuple(
            Parameter("pointer" if argument.value_kind == "global_buffer" else "value", argument.size)
            for argument in kernel.args
            if not argument.value_kind.startswith("hidden_")
        ),
        shared_mem_bytes=kernel.group_segment_fixed_size,
        registers=kernel.vgpr_count,
        scratch_bytes=kernel.private_segment_fixed_size,
        max_threads_per_block=kernel.max_flat_workgroup_size,
    )


def _decompressed(data: bytes) -> bytes:
    if not data.startswith(_COMPRESSED):
        return data
    header = _COMPRESSED_HEADERS.get(version := int.from_bytes(data[4:6], "little"))
    if header is None:
        raise CompileError(f"a compressed bundle of version {version}, and ukd reads versions 1 to 3")
    if len(data) >= header.size:
        method, size, digest = header.unpack_from(data)
        if size > MAX_CODE_OBJECT_BYTES:
            raise CompileError(f"larger than the limit of {MAX_CODE_OBJECT_BYTES >> 20} MiB once it is unpacked")
        bundle = _unpacked(method, data[header.size :], size)
        if hashlib.md5(bundle, usedforsecurity=False).digest()[:8] == digest:
            return bundle
    raise CompileError("a damaged bundle of code objects")


def _unpacked(method: int, packed: bytes, size: int) -> bytes:
    """The first `size` bytes, or none if the data is damaged."""
    # To zlib, a limit of 0 is no limit.
    if method == _ZLIB and size:
        with suppress(zlib.error):
            return zlib.decompressobj().decompress(packed, size)
    elif method == _ZSTD:
        try:
            zstandard = import_module("zstandard")
        except ImportError:
            raise CompileError(f"reading a bundle in zstd needs zstandard; {install_hint('hip')}") from None
        with suppress(zstandard.ZstdError):
            return bytes(zstandard.ZstdDecompressor().stream_reader(packed).read(size))
    return b""


def _unbundle(data: bytes) -> list[bytes]:
    if not data.startswith(_BUNDLE):
        return [data]
    objects, position, bytes_left = [], len(_BUNDLE) + 8, len(data)
    try:
        for _ in range(struct.unpack_from("<Q", data, len(_BUNDLE))[0]):
            offset, size, name_bytes = struct.unpack_from("<3Q", data, position)
            position += 24 + name_bytes
            if (bytes_left := bytes_left - size) < 0:
                raise CompileError("a damaged bundle of code objects")
            if re.search(rb"-amd(gcn|gpu)", data[position - name_bytes : position]):
                objects.append(data[offset : offset + size])
    except (struct.error, OverflowError):
        raise CompileError("a damaged bundle of code objects") from None
    return objects


def _metadata(code: bytes) -> _Metadata:
    try:
        from elftools.common.exceptions import ELFError
        from elftools.construct import ConstructError
        from elftools.elf.elffile import ELFFile
        from elftools.elf.sections import NoteSection
    except ImportError:
        raise CompileError(f"reading code objects needs pyelftools; {install_hint('hip')}") from None
    try:
        elf = ELFFile(io.BytesIO(code))
        # The driver is given no length, and would read past the end of a file that was cut short.
        if elf["e_shoff"] + elf["e_shnum"] * elf["e_shentsize"] <= len(code):
            for section in elf.iter_sections():
                for note in section.iter_notes() if isinstance(section, NoteSection) else ():
                    if note["n_name"] == "AMDGPU" and str(note["n_type"]) == _METADATA_NOTE:
                        return msgspec.msgpack.decode(note["n_descdata"], type=_Metadata)
    except (ELFError, ConstructError, msgspec.DecodeError, OverflowError, ValueError, zlib.error):
        pass
    raise CompileError("not a whole AMD code object of version 3 or later")
