"""What cannot be exported, each by its name and place."""

from collections.abc import Iterator

from ingestor.loading.engine import Engine
from ingestor.loading.pack import Pack
from umd.files.diagnostics import Diagnostic, quoted

# Why a heuristic with one of these adapters cannot be exported, and the member of its body that names it.
REFUSED_ADAPTERS = {
    "native": ("symbol", "the native symbol {} is Python, and cannot be exported; write a formula, or train a model"),
    "onnx": ("artifact", "the ONNX model {} cannot be exported; train a tree model with `ukd train`"),
    "custom_library": ("library", "the library {} is machine code, and cannot be exported; train a tree model"),
}
_NATIVE = "the native symbol {} is Python, and cannot be exported; state it as {}"


def refusals(engine: Engine) -> Iterator[Diagnostic]:
    for pack in engine.packs:
        yield from _of_pack(pack)
    for listed in engine.heuristics.values():
        for _, entry in listed:
            if (adapter := entry.descriptor.adapter) in REFUSED_ADAPTERS:
                key, cause = REFUSED_ADAPTERS[adapter]
                name = getattr(getattr(entry.descriptor, adapter), key)
                yield (entry.place / adapter / key).error(cause.format(quoted(name)))


def _of_pack(pack: Pack) -> Iterator[Diagnostic]:
    symbols = [
        (pack.native_graph_match, pack.engine.ued.place / "graph_match" / "native", "a pattern"),
        *((umd.descriptor.match_symbol, umd.place / "match_symbol", "criteria") for umd in pack.matchers),
        (pack.udd.descriptor.dispatch_symbol, pack.udd.place / "dispatch_symbol", "launch formulas"),
    ]
    yield from (place.error(_NATIVE.format(quoted(symbol), form)) for symbol, place, form in symbols if symbol)
    for kernel in {id(kernel.family): kernel for kernel in pack.kernels}.values():
        name, place = quoted(kernel.family.descriptor.name), kernel.family.place
        for code in kernel.code.values():
            if code.path is None:
                yield place.error(f"{name} cannot be exported: only hipDNN's build makes {code.kind} kernels")
            for flag in (each if isinstance(each, str) else each[1] for each in code.flags):
                if flag.lstrip("-").startswith("mllvm"):
                    cause = "LLVM would keep it for every later kernel in the host's process"
                    yield place.error(f"the flag {quoted(flag)} of {name} cannot be exported: {cause}")
