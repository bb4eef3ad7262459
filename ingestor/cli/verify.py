"""`ukd verify`"""

import re
import shlex
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from ingestor.cli.common import NO, DeviceName, Json, NoBuiltin, Roots, open_library, say, say_json, say_table
from umd.errors import UkdError
from umd.testing.summary import summary

if TYPE_CHECKING:
    from ingestor.verify import Failure, PackReport, Report

_LOG_SECONDS = 10
_MOST_LISTED = 8


def command(
    folder: Annotated[
        Path | None, typer.Argument(metavar="[DIR]", help="Verify the packs here. Default: all that are loaded.")
    ] = None,
    output: Annotated[
        Path, typer.Option("--output", "-o", metavar="DIR", help="For the graphs that show failures.")
    ] = Path("ukd-failures"),
    pack: Annotated[
        list[str] | None, typer.Option(metavar="PATTERN", help="Only this engine, pack or engine/pack; * is wild.")
    ] = None,
    seed: Annotated[int, typer.Option(min=0, help="Of the graphs and their inputs.")] = 0,
    effort: Annotated[float | None, typer.Option(help="Scales the number of graphs and compiles. Default: 1.")] = None,
    budget: Annotated[float | None, typer.Option(metavar="SECONDS", help="Search until then.")] = None,
    strict: Annotated[bool, typer.Option("--strict", help="Fail a pack that accepts a malformed graph.")] = False,
    special_values: Annotated[
        bool, typer.Option("--special-values", help="Put NaN and infinities among pointwise operands.")
    ] = False,
    far: Annotated[
        bool | None, typer.Option(help="Try offsets past 32 bits, which takes up to 9 GiB. Default: on a GPU.")
    ] = None,
    timeout: Annotated[
        float | None,
        typer.Option(metavar="SECONDS", help="When a kernel counts as hung. Default: 10, more for a large graph."),
    ] = None,
    jobs: Annotated[
        int | None, typer.Option("--jobs", "-j", min=1, max=1024, help="Processes that compile. Default: every core.")
    ] = None,
    roots: Roots = None,
    no_builtin: NoBuiltin = False,
    device: DeviceName = None,
    as_json: Json = False,
) -> None:
    """Hunt for a graph that a pack accepts and its kernel gets wrong."""
    from ingestor.backends import find_device
    from ingestor.verify import Options, verify

    for name, value in (("effort", effort), ("budget", budget), ("timeout", timeout)):
        if value is not None and not value > 0:
            raise UkdError(f"--{name} must be above 0, not {value:g}")
    if output.exists() and not output.is_dir():
        raise UkdError(f"{output} is not a folder")
    roots = [*filter(None, [folder]), *(roots or ())]
    device = find_device(device).name
    library = open_library(roots, no_builtin, device)
    options = Options(seed, effort, budget, strict, special_values, far)
    with _progress() as show:
        report = verify(library, options, folder=folder, packs=pack or (), jobs=jobs, timeout=timeout, progress=show)

    flags = ["--device", device, *(word for root in roots for word in ("-d", str(root)))]
    flags += ["--no-builtin"] * no_builtin + ["--special-values"] * special_values
    flags += ["--seed", str(seed)] * bool(seed) + (["--timeout", f"{timeout:g}"] if timeout else [])
    failures = [_saved(pack, failure, output, flags) for pack in report.packs for failure in pack.failures]
    warnings = [_saved(pack, pack.malformed, output, flags) for pack in report.packs if pack.malformed]
    if as_json:
        say_json(_document(report, failures, warnings))
    else:
        _render(report, failures, warnings)
    if not report.ok:
        raise typer.Exit(NO)


@contextmanager
def _progress() -> Iterator[Callable[[list["PackReport"]], None]]:
    """On stderr: a spinner on a terminal, and a line now and then in a log."""
    from rich.console import Console

    console = Console(stderr=True, highlight=False)
    started = logged = time.monotonic()

    def show(packs: list["PackReport"]) -> None:
        nonlocal logged
        line = f"{sum(pack.accepted for pack in packs):,} graphs accepted, {_runs(packs):,} runs"
        line += f", {sum(len(pack.failures) for pack in packs)} failed"
        status.update(line)
        if not console.is_interactive and time.monotonic() > logged + _LOG_SECONDS:
            console.out(f"{time.monotonic() - started:.0f} s: {line}")
            logged = time.monotonic()

    with console.status("starting") as status:
        yield show


def _saved(pack: "PackReport", failure: "Failure", folder: Path, flags: list[str]) -> dict[str, Any]:
    from hashlib import sha256

    stem = re.sub(r"[^A-Za-z0-9_]+", "-", f"{pack.engine}-{pack.pack}").strip("-")[:80]
    path = folder / f"{stem}-{sha256(failure.graph.key).hexdigest()[:8]}.json"
    folder.mkdir(parents=True, exist_ok=True)
    failure.graph.save(path)
    words = ["ukd", "run", str(path), "--engine", pack.engine, "--kernel", failure.kernel, *flags]
    return {
        "engine": pack.engine,
        "pack": pack.pack,
        "kernel": failure.kernel,
        "also": failure.also,
        "status": failure.status,
        "problem": failure.problem,
        "graph": str(path),
        "summary": summary(failure.graph),
        "command": shlex.join(words),
    }


def _document(report: "Report", failures: list[dict[str, Any]], warnings: list[dict[str, Any]]) -> dict[str, Any]:
    keys = (
        "engine",
        "pack",
        "ok",
        "generated",
        "accepted",
        "verified",
        "runs",
        "unreached",
        "unchecked",
        "unexercised",
    )
    return {
        "ok": report.ok,
        "device": report.device,
        "failures": failures,
        "warnings": warnings,
        "packs": [{key: getattr(pack, key) for key in keys} for pack in report.packs],
        "undecided": report.undecided,
        "errors": [str(error) for error in report.errors],
    }


def _render(report: "Report", failures: list[dict[str, Any]], warnings: list[dict[str, Any]]) -> None:
    packs = report.packs
    say_table(("pack", "generated", "accepted", "runs", "kernels", "result"), map(_row, packs))
    _say_list("Kernels never reached:", [f"{pack.name}: {kernel}" for pack in packs for kernel in pack.unreached])
    _say_list("Clauses that never alone declined a graph, so may be redundant:", report.undecided)
    reasons = [(pack, *reason) for pack in packs for reason in pack.unchecked.most_common(2)]
    _say_list("Not compared with the reference:", [f"{pack.name}: {why} ({count:,})" for pack, why, count in reasons])
    for heading, findings in (("warning", warnings), ("FAILED", failures)):
        for each in findings:
            say(f"\n{heading} ({each['status'].replace('_', ' ')}): {each['engine']} / {each['kernel']}")
            also = [f"other kernels of the pack that fail on it: {len(each['also'])}"] * bool(each["also"])
            for line in (*each["problem"].splitlines(), *also, *each["summary"], each["command"]):
                say(f"  {line}")
    for pack in packs:
        if pack.unexercised:
            say(f"\nNOT EXERCISED: {pack.name}\n  {pack.unexercised}")
    verdict = (
        f"{sum(pack.ok for pack in packs)} of {len(packs)} packs passed, in {_runs(packs):,} runs on {report.device}"
    )
    say(f"\n{verdict}" + "; some descriptors did not load" * bool(report.errors))


def _row(pack: "PackReport") -> tuple[str, ...]:
    result = "ok" if pack.ok else "FAILED" if pack.failures else "NOT EXERCISED"
    reached = f"{len(pack.runs) - len(pack.unreached)} of {len(pack.runs)}"
    return pack.name, f"{pack.generated:,}", f"{pack.accepted:,}", f"{_runs([pack]):,}", reached, result


def _say_list(heading: str, lines: list[str]) -> None:
    if lines:
        rest = [f"and {len(lines) - _MOST_LISTED:,} more; --json lists all"] * (len(lines) > _MOST_LISTED)
        say("\n  ".join([f"\n{heading}", *lines[:_MOST_LISTED], *rest]))


def _runs(packs: list["PackReport"]) -> int:
    return sum(sum(pack.runs.values()) for pack in packs)
