"""What `run` and `verify` say about a device that is an imitation."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ingestor.backends import Device


def imitation_facts(device: "Device") -> dict[str, Any]:
    """The keys for `--json`. `not_compiled` is why the real target's compiler was not asked, if it was not."""
    from ingestor.backends import find_target
    from ingestor.backends.compiler import why_not_compilable

    reason = why_not_compilable(find_target(device.name)) if device.is_imitation else None
    return {"imitation": device.is_imitation, "not_compiled": reason}


def real_compile_note(device: "Device") -> str:
    if reason := imitation_facts(device)["not_compiled"]:
        return f"not compiled for a real {device.name}: {reason}"
    return f"also compiled for a real {device.name}"
