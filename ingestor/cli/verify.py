import re
import shlex
import sys
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from ingestor.cli.common import (
    NO,
    PATH,
    above_zero,
    device_option,
    import_option,
    jobs_option,
    json_option,
    library_options,
    open_library,
    say,
    say_json,
    say_list,
    say_table,
    timeout_option,
)
from ingestor.cli.imitation import imitation_facts, real_compile_note
from umd.files.errors import UkdError

if TYPE_CHECKING:
    from ingestor.backends import Device
    from ingestor.cli.progress import Display
    from ingestor.verify import Counterexample, PackReport, VerifyReport

_PACK_KEYS = (
    "engine",
    "pack",
    "ok",
    "generated",
    "accepted",
    "verified",
    "runs",
    "unreached",
    "unverified",
    "relaxations",
    "not_held_to",
    "unchecked",
    "too_slow",
    "unexercised",
    "scratch_bytes",
)


@click.command()
@click.argument(
    "folder", required=False, type=PATH, metavar="[DIR]", help="Verify the packs here. Default: all that are loaded."
)
@click.option(
    "--output", "-o", default="ukd-failures", type=PATH, metavar="DIR", help="For the graphs that show failures."
)
@click.option("--pack", multiple=True, metavar="PATTERN", help="Only this engine, pack or engine/pack; * is wild.")
@click.option("--seed", default=0, type=click.IntRange(0), metavar="N", help="Of the graphs and their inputs.")
@click.option(
    "--effort",
    type=float,
    callback=above_zero,
    metavar="X",
    help="Scales the number of graphs and compiles. Default: 1.",
)
@click.option("--budget", type=float, callback=above_zero, metavar="SECONDS", help="Search until then.")
# What these two ask for is always done.
@click.option("--strict", "--special-values", is_flag=True, hidden=True, expose_value=False)
@click.option(
    "--far/--no-far", default=None, help="Try offsets past 32 bits, which takes up to 9 GiB. Default: on a GPU."
)
@timeout_option
@jobs_option
@import_option
@library_options
@device_option
@json_option
def command(
    folder: Path | None,
    output: Path,
    pack: Sequence[str],
    seed: int,
    effort: float | None,
    budget: float | None,
    far: bool | None,
    timeout: float | None,
    jobs: int | None,
    imports: Sequence[Path],
    roots: Sequence[Path],
    no_builtin: bool,
    device: str | None,
    as_json: bool,
) -> None:
    """Search for a graph that a pack accepts and its kernel gets wrong."""
    from ingestor.backends import find_device
    from ingestor.cli.progress import Display
    from ingestor.trial.imports import run_imports
    from ingestor.verify import Options, verify

    if output.exists() and not output.is_dir():
        raise UkdError(f"{output} is not a folder")
    run_imports(imports)
    roots = [*filter(None, [folder]), *roots]
    where = find_device(device)
    device = where.name
    library = open_library(roots, no_builtin, device)
    options = Options(seed, effort, budget, far)
    with Display() as display:
        show = partial(_show_progress, display)
        report = verify(library, options, folder=folder, packs=pack, jobs=jobs, timeout=timeout, progress=show)

    flags = ["--device", device, *(word for root in roots for word in ("-d", str(root)))]
    flags += [word for file in imports for word in ("--import", str(file))]
    if no_builtin:
        flags.append("--no-builtin")
    if seed:
        flags += ["--seed", str(seed)]
    if timeout:
        flags += ["--timeout", f"{timeout:g}"]
    failures = [_saved(pack, failure, output, flags) for pack in report.packs for failure in pack.failures]
    if as_json:
        say_json(_document(report, failures) | imitation_facts(where))
    else:
        _render(report, failures, where)
    if not report.ok:
        sys.exit(NO)


def _show_progress(display: "Display", packs: list["PackReport"]) -> None:
    accepted, failed = sum(pack.accepted for pack in packs), sum(len(pack.failures) for pack in packs)
    display.show(f"{display.seconds:.0f} s: {accepted:,} graphs accepted, {_runs(packs):,} runs, {failed} failed")


def _saved(pack: "PackReport", failure: "Counterexample", folder: Path, flags: list[str]) -> dict[str, Any]:
    from hashlib import sha256

    from umd.testing.summary import summary

    stem = re.sub(r"[^A-Za-z0-9_]+", "-", f"{pack.engine}-{pack.pack}").strip("-")[:80]
    path = folder / f"{stem}-{sha256(failure.graph.key).hexdigest()[:8]}.json"
    folder.mkdir(parents=True, exist_ok=True)
    failure.graph.save(path)
    words = ["ukd", "run", str(path), "--engine", pack.engine, "--kernel", failure.kernel, *flags]
    if failure.data != "ordinary":
        words += ["--data", failure.data]
    return {
        "engine": pack.engine,
        "pack": pack.pack,
        "kernel": failure.kernel,
        "also": failure.also,
        "status": failure.status,
        "problem": failure.problem,
        "data": failure.data,
        "graph": str(path),
        "summary": summary(failure.graph),
        "command": shlex.join(words),
    }


def _document(report: "VerifyReport", failures: list[dict[str, Any]]) -> dict[str, Any]:
    return {
        "ok": report.ok,
        "device": report.device,
        "interrupted": report.is_interrupted,
        "failures": failures,
        "warnings": [],
        "packs": [{key: getattr(pack, key) for key in _PACK_KEYS} for pack in report.packs],
        "undecided": report.undecided,
        "errors": [str(error) for error in report.errors],
    }


def _render(report: "VerifyReport", failures: list[dict[str, Any]], device: "Device") -> None:
    packs = report.for_device
    say_table(("pack", "generated", "accepted", "runs", "kernels", "result"), map(_row, report.packs))
    unverified = [
        f"{pack.name}: {kernel} {'ran, but was not fully compared' if pack.runs[kernel] else 'never ran'}"
        for pack in packs
        if not pack.failures
        for kernel in pack.unverified
    ]
    say_list("\nKernels that were not verified:", unverified)
    say_list("\nClauses that never alone declined a graph, so may be redundant:", report.undecided)
    reasons = [(pack, *reason) for pack in packs for reason in pack.unchecked.most_common(2)]
    say_list("\nNot compared with the reference:", [f"{pack.name}: {why} ({count:,})" for pack, why, count in reasons])
    relaxed = [
        f"{pack.name}: not held to {', '.join(pack.not_held_to)} data, as it states {', '.join(pack.relaxations)}"
        for pack in packs
        if pack.not_held_to
    ]
    say_list("\nPacks that their relaxations excuse from some data:", relaxed)
    spills = [
        f"{pack.name}: {kernel}: up to {nbytes:,} bytes a thread"
        for pack in packs
        for kernel, nbytes in pack.scratch_bytes.items()
    ]
    say_list(f"\nKernels with spills or local arrays in scratch memory on {device.name}:", spills)
    for each in failures:
        data = "" if each["data"] == "ordinary" else f" on {each['data']} data"
        say(f"\nFAILED ({each['status'].replace('_', ' ')}{data}): {each['engine']} / {each['kernel']}")
        also = [f"other kernels of the pack that fail on it: {len(each['also'])}"] if each["also"] else []
        for line in (*each["problem"].splitlines(), *also, *each["summary"], each["command"]):
            say(f"  {line}")
    for pack in packs:
        if pack.unexercised:
            say(f"\nNOT EXERCISED: {pack.name}\n  {pack.unexercised}")
    passed = sum(pack.ok for pack in packs)
    verdict = f"{passed} of {len(packs)} packs passed, in {_runs(packs):,} runs on {device.label}"
    if not packs:
        verdict = f"nothing was verified: there is no kernel for {report.device}"
    if report.errors:
        verdict += "; some descriptors did not load"
    if report.is_interrupted:
        verdict += "; interrupted"
    if device.is_imitation and _runs(packs):
        say(f"\nThe kernels were {real_compile_note(device)}.")
    say(f"\n{verdict}")


def _row(pack: "PackReport") -> tuple[str, ...]:
    judged = f"{len(pack.kernels) - len(pack.unverified)} of {len(pack.kernels)}"
    return pack.name, f"{pack.generated:,}", f"{pack.accepted:,}", f"{_runs([pack]):,}", judged, _result(pack)


def _result(pack: "PackReport") -> str:
    if not pack.kernels:
        return "for another device"
    if pack.failures:
        return "FAILED"
    if pack.ok:
        limits = {
            "relaxed": pack.not_held_to or "tf32" in pack.relaxations,
            f"{pack.too_slow:,} too slow to compare": pack.too_slow,
        }
        return ", ".join(["ok", *filter(limits.get, limits)])
    return "NOT EXERCISED" if pack.unexercised else "INCOMPLETE"


def _runs(packs: list["PackReport"]) -> int:
    return sum(sum(pack.runs.values()) for pack in packs)
