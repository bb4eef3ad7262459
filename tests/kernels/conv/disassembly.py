"""The instructions of an AMD code object, as comgr prints them."""

import ctypes
import io
import os
from importlib import import_module

from elftools.elf.elffile import ELFFile

from ingestor.backends import hiprtc
from ingestor.backends.child import call_apart

_READ = ctypes.CFUNCTYPE(ctypes.c_uint64, ctypes.c_uint64, ctypes.c_void_p, ctypes.c_uint64, ctypes.c_void_p)
_PRINT = ctypes.CFUNCTYPE(None, ctypes.c_char_p, ctypes.c_void_p)
_BRANCH = ctypes.CFUNCTYPE(None, ctypes.c_uint64, ctypes.c_void_p)


def loops(code, arch):
    """The instructions from each backward branch's target to that branch."""
    text = ELFFile(io.BytesIO(code)).get_section_by_name(".text").data()
    # Like HIPRTC, comgr must be loaded before the libraries that this process already has.
    lines, branches = call_apart(60, _disassemble, text, arch, prologue=hiprtc.PROLOGUE)
    return [[line for at, line in lines.items() if to <= at <= end] for end, to in branches.items() if to <= end]


def _disassemble(text, arch):
    comgr = ctypes.CDLL(os.fsdecode(import_module("rocm.bindings.util.paths").get_library_path("amd_comgr")))
    lines, branches, address = {}, {}, 0

    def read(start, to, size, _):
        chunk = text[start : start + size]
        ctypes.memmove(to, chunk, len(chunk))
        return len(chunk)

    callbacks = (
        _READ(read),
        _PRINT(lambda line, _: lines.update({address: line.decode().strip()})),
        _BRANCH(lambda target, _: branches.update({address: target})),
    )
    info, size, isa = ctypes.c_uint64(), ctypes.c_uint64(), f"amdgcn-amd-amdhsa--{arch}".encode()
    assert comgr.amd_comgr_create_disassembly_info(isa, *callbacks, ctypes.byref(info)) == 0
    while address < len(text):
        failed = comgr.amd_comgr_disassemble_instruction(info, ctypes.c_uint64(address), None, ctypes.byref(size))
        address += 4 if failed else size.value
    return lines, branches
