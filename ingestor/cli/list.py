from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click

from ingestor.cli.common import json_option, library_options, say, say_json
from ingestor.library import Library
from ingestor.loading.engine import Engine
from umd.files.diagnostics import counted, errors_in, folded


@click.command()
@click.option("--kernels", is_flag=True, help="Name every kernel.")
@library_options
@json_option
def command(kernels: bool, roots: Sequence[Path], no_builtin: bool, as_json: bool) -> None:
    """Show the engines, packs, kernels and knobs that are loaded, and what was quarantined."""
    library = Library(*roots, builtin=not no_builtin)
    errors = errors_in(library.diagnostics)
    if as_json:
        quarantined = [{"file": fault.file, "line": fault.line, "reason": fault.message} for fault in errors]
        say_json({"engines": [_as_json(engine) for engine in library.engines], "quarantined": quarantined})
        return
    if not library.engines:
        say("No engine is loaded.")
    for engine in library.engines:
        knobs = f"   knobs: {', '.join(engine.knob_names)}" if engine.knob_names else ""
        say(f"{engine.name}   id {engine.id % 2**64:#018x}{knobs}")
        for pack in engine.packs:
            arch = f" for {', '.join(pack.kdp.descriptor.arch)}" if pack.kdp.descriptor.arch else ""
            relaxations = f"   relaxations: {', '.join(sorted(pack.relaxations))}" if pack.relaxations else ""
            say(f"  {pack.name}   {counted(len(pack.kernels), 'kernel')}{arch}{relaxations}")
            for kernel in pack.kernels if kernels else ():
                say(f"    {kernel.name}{'' if kernel.code else '   (source missing)'}")
    if errors:
        say("\nQuarantined:")
    for fold in folded(errors):
        say(f"  {fold[0].file}:{fold[0].line}: {fold[0].message}\n{fold.others}".rstrip())


def _as_json(engine: Engine) -> dict[str, Any]:
    packs = [
        {
            "name": pack.name,
            "id": pack.kdp.descriptor.id,
            "arch": pack.kdp.descriptor.arch,
            "relaxations": sorted(pack.relaxations),
            "kernels": [{"name": each.name, "id": each.id, "metadata": each.metadata} for each in pack.kernels],
        }
        for pack in engine.packs
    ]
    return {"name": engine.name, "id": engine.id, "knobs": engine.knob_names, "packs": packs}
