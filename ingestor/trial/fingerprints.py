"""What a timing depends on, so that it is reused only while all of that stays the same."""

import hashlib
from pathlib import Path
from typing import Any, Self

from msgspec import Struct, msgpack
from msgspec.structs import asdict, replace

from ingestor.backends import Device, DeviceError, Target
from ingestor.backends.built_in import built_in_files
from ingestor.backends.code_object import MAX_CODE_OBJECT_BYTES
from ingestor.backends.compiler import source_key
from ingestor.backends.flags import flags_for
from ingestor.backends.program import assemble, read_bounded
from ingestor.recipe import CodeObject, Launch, Recipe, Source
from umd.graph import Graph


def graph_id(graph: Graph) -> str:
    """A digest that is equal for graphs that differ only in what they are called."""
    return hashlib.sha256(replace(graph, name="", id=None).key).hexdigest()[:20]


class DeviceKind(Struct, frozen=True):
    """A kind of device, and the compiler that serves it."""

    product: str
    target: Target
    toolchain: str

    @classmethod
    def of(cls, device: Device) -> Self:
        """Describes a device. Raises if its compiler is missing, or if its times would pass for another's."""
        if device.is_imitation:
            raise DeviceError(
                f"{device.name} is only imitated here, on the CPU, so its times say nothing about a real one; "
                "to time kernels, use cpu, hip[:n] or cuda[:n]"
            )
        return cls(device.product, device.target, source_key(Source(built_in_files()["ukd.h"], "any"), device.target))


class Fingerprints:
    """Digests of recipes: their code, defines, flags and launches, and the compiler. Each file is read once."""

    def __init__(self, device_kind: DeviceKind) -> None:
        self._device_kind = device_kind
        self._digests: dict[Path, str] = {}
        # For each source or code object, all the files that it is made of.
        self.files: dict[Path, list[Path]] = {}

    def __call__(self, recipe: Recipe) -> str:
        covered = (
            self._device_kind.toolchain,
            recipe.workspace_bytes,
            [(self._digest(launch.code), self._described(launch)) for launch in recipe.launches],
            *((recipe.preparing, recipe.prepared_bytes) if recipe.prepared_bytes else ()),
        )
        # Paths are left out. The letter keeps a spreadsheet from taking the digits for a number.
        return "k" + hashlib.sha256(msgpack.encode(covered, enc_hook=lambda path: None)).hexdigest()[:20]

    def _described(self, launch: Launch) -> dict[str, Any]:
        """The launch, with only this back end's flags. Stored fingerprints rely on there being no key for none."""
        code = asdict(launch.code)
        code.pop("flags", None)
        if isinstance(launch.code, Source) and (flags := flags_for(launch.code, self._device_kind.target.backend)):
            code["flags"] = flags
        described = asdict(launch) | {"code": code}
        # No launch starts early while it is timed.
        del described["starts_early"]
        return described

    def _digest(self, code: Source | CodeObject) -> str:
        if code.path not in self._digests:
            if isinstance(code, CodeObject):
                content, files = read_bounded(code.path, MAX_CODE_OBJECT_BYTES), [code.path.resolve()]
            else:
                program = assemble(Source(code.path, "any"), self._device_kind.target.backend)
                content, files = msgpack.encode(program.headers), list(program.paths.values())
            self._digests[code.path], self.files[code.path] = hashlib.sha256(content).hexdigest(), files
        return self._digests[code.path]
