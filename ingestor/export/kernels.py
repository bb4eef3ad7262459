"""An engine's kernels as data: their names, metadata, sources and defines."""

from collections.abc import Iterable, Sequence
from functools import cache
from itertools import accumulate
from pathlib import Path
from typing import Any

from ingestor.archs import GENERICS
from ingestor.backends import CompileError, code_object
from ingestor.backends.dialect import headers_for
from ingestor.backends.program import assemble, define_line, read_bounded
from ingestor.export.files import Unit
from ingestor.export.targets import GPU_BACKENDS
from ingestor.loading.engine import Engine
from ingestor.loading.kernel import Kernel
from ingestor.loading.pack import Pack
from ingestor.loading.sources import Code as KernelCode
from ingestor.recipe import Source
from umd.expr import ANY, STRING, Expr, Interpreter, Metadata
from umd.expr.cpp_text import Code, braced, c_string, encoded, string_view
from umd.expr.tree import walk

# A define whose line marks the place of the real ones in an assembled program.
_MARK = "UKD_DEFINES_GO_HERE", 1


def places(keys: Sequence[Any]) -> list[int]:
    """The place of each key among the distinct ones, in ascending order."""
    place_of = {key: place for place, key in enumerate(sorted(set(keys)))}
    return [place_of[key] for key in keys]


class KernelTables:
    """The last members of an `Engine::Impl`. Add each pack while the unit is bound to its pattern."""

    def __init__(self, unit: Unit, engine: Engine) -> None:
        self._unit, self._engine = unit, engine
        self._kernels = [kernel for pack in engine.packs for kernel in pack.kernels]
        self._sources: dict[tuple[Any, ...], int] = {}
        self._source_rows: list[Code] = []
        self._defines: dict[str, int] = {}
        self._headers_for = cache(lambda texts: tuple(tuple(headers_for(texts, each)) for each in GPU_BACKENDS))
        # The numbers that describe a kernel's launches, and where they start. Many kernels have the same ones.
        self._code: dict[tuple[int, ...], int] = {}
        self._code_size = 0
        self._code_starts: list[int] = []

    def add(self, pack: Pack) -> None:
        known: dict[tuple[str, str], int] = {}

        def define(path: Path, name: str, value: Any) -> int:
            key = name, value.key if isinstance(value, Expr) else repr(value)
            if key not in known:
                known[key] = self._defines.setdefault(self._define_row(path, name, value), len(self._defines))
            return known[key]

        for kernel in pack.kernels:
            numbers = []
            for code in (kernel.code[name] for name in pack.dispatch.launch_names if kernel.code):
                assert code.path
                defines = sorted({**pack.defines, **code.defines}.items()) if code.kind != "hsaco" else []
                texts = frozenset(text for _, value in defines for text in _texts(value, kernel.metadata))
                numbers += [
                    self._source(code, code.path, texts),
                    len(defines),
                    *(define(code.path, *each) for each in defines),
                ]
            if (key := tuple(numbers)) not in self._code:
                self._code[key], self._code_size = self._code_size, self._code_size + len(key)
            self._code_starts.append(self._code[key])

    def members(self) -> list[Code]:
        unit, kernels = self._unit, self._kernels
        values, cells = _metadata(kernels, self._engine.schema.fields)
        names = [encoded(f"{kernel.id}{kernel.name}") for kernel in kernels]
        return [
            unit.array("Any", "metadata", "values", (unit.literal(value, ANY) for value in values)),
            unit.numbers("uint32_t", "metadata", "cells", cells),
            unit.numbers("uint32_t", "kernel", "standings", places([kernel.static_order_key for kernel in kernels])),
            unit.generated.embed("char", f"names {self._engine.name}", b"".join(names)),
            unit.numbers("uint32_t", "name", "starts", [0, *accumulate(map(len, names))]),
            unit.numbers("uint32_t", "code", "starts", self._code_starts),
            unit.numbers("uint32_t", "code", "", [number for numbers in self._code for number in numbers]),
            unit.array("Source", "all", "sources", self._source_rows),
            unit.array("Define", "all", "defines", self._defines),
        ]

    def _define_row(self, path: Path, name: str, value: Any) -> str:
        if not isinstance(value, Expr):
            return str(braced(string_view(define_line(path, name, value) + "\n")))
        define_line(path, name, 0)
        return str(braced(string_view(name), self._unit.formula("define", name, value, ANY)))

    def _source(self, code: KernelCode, path: Path, texts: frozenset[str]) -> int:
        """`texts` are those of its defines. One that names a type such as `half` adds a header to the program."""
        key = code.kind == "hsaco", path, code.entry, code.flags, self._headers_for(texts)
        if key not in self._sources:
            self._sources[key] = len(self._source_rows)
            programs, objects = "{}", "{}"
            if code.kind == "hsaco":
                objects = self._unit.array("BuiltObject", "objects", code.entry, self._objects(path, code.entry))
            else:
                source = Source(path, code.entry, (_MARK,), code.flags)
                rows = [self._program(source, backend, texts) for backend in GPU_BACKENDS]
                programs = self._unit.array("Assembled", "programs", code.entry, rows)
            self._source_rows.append(braced(c_string(code.entry), programs, objects))
        return self._sources[key]

    def _program(self, source: Source, backend: str, texts: Iterable[str]) -> Code:
        program, unit = assemble(source, backend, texts), self._unit
        head, tail = program.main.split(define_line(source.path, *_MARK) + "\n")
        headers = [
            braced(c_string(alias), unit.generated.embed("char", alias.partition("_")[2] or alias, encoded(text)))
            for alias, text in program.headers.items()
        ]
        about = f"{source.path.stem} {backend}"
        listed, flags = unit.array("Header", "headers", about, headers), unit.strings("flags", about, program.flags)
        return braced(string_view(head), string_view(tail), listed, flags)

    def _objects(self, path: Path, entry: str) -> Iterable[Code]:
        bundle = read_bounded(path, code_object.MAX_CODE_OBJECT_BYTES)
        try:
            notes = code_object.objects_in(bundle)
            binaries = [(metadata.arch, code_object.describe_kernel(code, metadata, entry)) for code, metadata in notes]
        except CompileError as error:
            raise CompileError(f"{path}: {error}") from None
        if not binaries:
            raise CompileError(f"{path}: compiled for no GPU")
        for arch, binary in binaries:
            data = braced(self._unit.generated.embed("char", path.name, binary.code), str(len(binary.code)))
            signature = "".join(f"{each.kind[0]}{each.nbytes:05}" for each in binary.parameters or ())
            family, *features = arch.split(":")
            archs = self._unit.strings("archs", family, GENERICS.get(family, [family]) if family else ())
            opposites = (feature[:-1] + "+-"[feature.endswith("+")] for feature in features)
            yield braced(
                string_view(arch),
                archs,
                self._unit.strings("clashes", "", opposites),
                braced(data, string_view(signature)),
            )


def _texts(define: Any, metadata: Metadata) -> list[str]:
    """The texts that a define may have for a kernel. Where the graph decides, they are all that it chooses from."""
    values = [define]
    if isinstance(define, Expr) and define.type >= STRING:
        parts = walk([define]) if define.reads_problem else [define]
        values = [Interpreter([], metadata)(part) for part in parts if _is_kernel_text(part)]
    return [value for value in values if isinstance(value, str)]


def _is_kernel_text(expr: Expr) -> bool:
    return expr.type >= STRING and not (expr.reads_problem or expr.reads_item)


def _metadata(kernels: Sequence[Kernel], fields: Iterable[str]) -> tuple[list[Any], list[tuple[int, ...]]]:
    """Unknown and then each field's distinct values in order, and a row of indices into those for each kernel."""
    values: list[Any] = [None]
    columns = []
    for field in fields:
        # A float's text tells 0.0 from -0.0.
        keys = [(value, repr(value)) for value in (kernel.metadata.get(field) for kernel in kernels)]
        distinct = sorted({key for key in keys if key[0] is not None})
        index_of = {key: index for index, key in enumerate(distinct, len(values))}
        columns.append([index_of.get(key, 0) for key in keys])
        values += [value for value, _ in distinct]
    return values, list(zip(*columns, strict=True))
