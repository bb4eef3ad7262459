"""What makes the cpu back end pass for a named target. support/cpu_amd.h has AMD's builtins."""

import re

from ingestor.archs import without_features
from ingestor.backends.flags import flags_for
from ingestor.backends.targets import Target, named_target
from ingestor.recipe import Source

_HAS_BUILTIN = re.compile(r"\b__has_builtin(?=\s*\(\s*__builtin_(?:amdgcn|nontemporal)_)")
# GCC's words, then Clang's.
_UNDECLARED = re.compile(
    r"error: (?:'({0})' was not declared|there are no arguments to '({0})'|use of undeclared identifier '({0})'"
    r"|use of unknown builtin '({0})').*".format(r"__builtin_amdgcn_\w+|__nvvm_\w+|__\w+_sync|__syncwarp")
)
_ASSEMBLY = re.compile(r"Assembler messages|impossible constraint|in 'asm'|<inline asm>|constraint '.*' in asm")


def imitated(target: Target) -> Target | None:
    """The real target that this one imitates, if it is an imitation."""
    return named_target(target.arch) if target.backend == "cpu" else None


def predefined_macros(target: Target) -> list[str]:
    """The options that define what the real target's compiler does: HIPRTC 6.3, or NVRTC."""
    real, name = imitated(target), without_features(target.arch)
    if real is None:
        return []
    if real.backend == "cuda":
        macros = [f"__CUDA_ARCH__={name.removeprefix('sm_')}0", "__CUDACC__", "__CUDACC_RTC__"]
        macros += ["__CUDA_ARCH_FEAT_SM90_ALL"] if name == "sm_90" else []
    else:
        macros = [
            *(f"__{name}__", f"__{name[:-2].upper()}__", "__AMDGCN__", "__AMDGPU__"),
            *(f"__AMDGCN_WAVEFRONT_SIZE{end}={target.warp_size}" for end in ("", "__")),
            *("__HIP__", "__HIPCC__", "__HIPCC_RTC__", "__HIP_DEVICE_COMPILE__", "__HIP_PLATFORM_AMD__="),
            *("HIP_VERSION_MAJOR=6", "HIP_VERSION_MINOR=3"),
        ]
    return [f"-D{macro}" for macro in macros]


def real_defines(source: Source, target: Target) -> list[str]:
    """The source's -D and -U flags for the real target's back end. They choose the code that is to be imitated."""
    real = imitated(target)
    return [flag for flag in flags_for(source, real.backend) if flag.startswith(("-D", "-U"))] if real else []


def with_imitated_builtins(text: str) -> str:
    """The source, with `__has_builtin` asking for the macros that stand for AMD's builtins."""
    return _HAS_BUILTIN.sub("defined", text)


def explained(log: str, target: Target) -> str:
    """The compiler's log, which says so where the fault is something that the imitation lacks."""
    if imitated(target) is None:
        return log
    if _ASSEMBLY.search(log):
        return f"inline assembly is not imitated; give plain code under `#ifdef UKD_CPU`\n{log}"
    return _UNDECLARED.sub(
        lambda found: f"error: {found[found.lastindex or 0]} does not exist on {target.arch}, or is not imitated", log
    )
