"""The back end's own options, apart from those that go to Inductor."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal, Self

import msgspec

from umd.files.errors import UkdError


class Settings(msgspec.Struct, frozen=True):
    descriptors: tuple[str, ...] = ()
    builtin: Literal["faster", "always", "never"] = "faster"
    allow: tuple[str, ...] = ()
    measure: int = 0
    dump: str | None = None
    trusted: bool = False

    @classmethod
    def split(cls, options: Mapping[str, Any]) -> tuple[Self, dict[str, Any]]:
        """The settings among the options, and the other options."""
        own = {
            name: _plain(value)
            for name, value in options.items()
            if name in cls.__struct_fields__ and value is not None
        }
        for name in ("descriptors", "allow"):
            if isinstance(own.get(name), str):
                own[name] = [own[name]]
        try:
            settings = msgspec.convert(own, cls)
        except msgspec.ValidationError as error:
            raise UkdError(f"the options of the ukd back end are wrong: {error}") from None
        if settings.measure < 0:
            raise UkdError(f"measure is how many kernels to time, and cannot be {settings.measure}")
        # A backward graph or a new shape may be compiled after the working folder has changed.
        descriptors = tuple(str(Path(each).absolute()) for each in settings.descriptors)
        rest = {name: value for name, value in options.items() if name not in cls.__struct_fields__}
        dump = None if settings.dump is None else str(Path(settings.dump).absolute())
        return msgspec.structs.replace(settings, descriptors=descriptors, dump=dump), rest


def _plain(value: Any) -> Any:
    if isinstance(value, list | tuple | set | frozenset):
        return [*map(_plain, value)]
    return os.fspath(value) if isinstance(value, os.PathLike) else value
