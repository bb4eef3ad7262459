import sys
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from ingestor.cli.common import (
    NO,
    PATH,
    allow_option,
    device_option,
    engine_option,
    graph_argument,
    import_option,
    json_option,
    knobs_option,
    library_options,
    note_forgotten_engine,
    open_library,
    parse_settings,
    refuse_overwriting,
    say,
    say_json,
    timeout_option,
)
from ingestor.cli.imitation import imitation_facts, real_compile_note
from ingestor.cli.kernel_names import named_candidate, relaxations_of
from umd.files.errors import UkdError

if TYPE_CHECKING:
    from ingestor.backends import Device
    from ingestor.recipe import Recipe
    from ingestor.reference.inputs import Data
    from ingestor.trial import Outcome
    from ingestor.trial.worker import Worker


@click.command()
@graph_argument
@click.option("--inputs", type=PATH, metavar="F.npz", help="Arrays by uid or name. Missing ones are random.")
@click.option("--outputs", type=PATH, metavar="F.npz", help="Write the outputs here, by uid.")
@knobs_option
@allow_option
@engine_option
@click.option("--kernel", metavar="NAME", help="Run this kernel, by name or id, whatever its relaxations.")
@click.option("--seed", default=0, type=int, metavar="N", help="Of the random inputs.")
@click.option(
    "--data",
    type=click.Choice(["ordinary", "special", "masked", "wide", "cancelling"]),
    help="Try only this kind of random input. Default: each but special, in turn.",
)
@click.option("--special-values", is_flag=True, help="The same as --data special.")
@timeout_option
@import_option
@library_options
@device_option
@json_option
def command(
    graph_file: Path,
    inputs: Path | None,
    outputs: Path | None,
    knobs: Sequence[str],
    allow: Sequence[str],
    engine: str | None,
    kernel: str | None,
    seed: int,
    data: "Data | None",
    special_values: bool,
    timeout: float | None,
    imports: Sequence[Path],
    roots: Sequence[Path],
    no_builtin: bool,
    device: str | None,
    as_json: bool,
) -> None:
    """Select a kernel, compile and launch it, check it against the reference, and time it."""
    from ingestor.backends import find_device
    from ingestor.reference import Malformed
    from ingestor.selection.catalog import NoKernelError
    from ingestor.trial import TrialProblem
    from ingestor.trial.archive import read_inputs, write_outputs
    from ingestor.trial.imports import run_imports
    from ingestor.trial.pool import WorkerPool
    from umd.graph import Graph

    run_imports(imports)
    graph = Graph.load(graph_file)
    given = read_inputs(inputs, graph) if inputs else None
    refuse_overwriting(outputs, graph_file, inputs)
    where = find_device(device)
    device = where.name
    library = open_library(roots, no_builtin, device)
    note_forgotten_engine(library, graph_file)
    allowed = {*allow, *relaxations_of(kernel, library)}
    selection = library.select(graph, knobs=parse_settings(knobs), engine=engine, allow=allowed)
    first: Data = data or ("special" if special_values else "ordinary")
    report: dict[str, Any] = dict.fromkeys(("engine", "kernel", "device", "verified", "max_error", "time_us"))
    report |= {"device": device, "verified": False, "data": [], "relaxations": [], **imitation_facts(where)}
    try:
        candidate = selection.best if kernel is None else named_candidate(kernel, selection, library)
        recipe = candidate.recipe()
        report |= {"engine": recipe.engine, "kernel": recipe.kernel, "relaxations": sorted(candidate.relaxations)}
        prepare = partial(TrialProblem.prepare, recipe.graph, seed=seed, relaxations=recipe.relaxations)
        with (
            WorkerPool([device], timeout=timeout) as pool,
            pool.worker(problem := prepare(inputs=given, data=first)) as worker,
        ):
            outcome = worker.attempt(recipe, timed=not where.is_imitation)
            if outcome.status == "refused":
                raise UkdError(outcome.message)
            if where.is_imitation and not report["not_compiled"]:
                report["scratch_bytes"] = outcome.scratch_bytes
            if outcome.status not in ("race", "fault", "crash", "hang"):
                results = worker.outputs()
                report["max_error"] = problem.max_error(results)
                if outputs:
                    write_outputs(outputs, results)
            report |= _findings(outcome) | {"data": [] if given else [first]}
            if report["verified"] and not (given or data or special_values):
                report |= _on_hard_data(worker, recipe, seed)
    except NoKernelError as error:
        report |= {"status": "declined", "message": str(error)}
    except Malformed as error:
        report |= {"status": "malformed", "message": f"the kernel accepts a graph that has no right result: {error}"}
    if as_json:
        say_json(report)
    else:
        _render(report, where)
    if not report["verified"]:
        sys.exit(NO)


def _on_hard_data(worker: "Worker", recipe: "Recipe", seed: int) -> dict[str, Any]:
    """Checks a kernel that is right on ordinary data on each further finite kind, up to the first that it fails."""
    from ingestor.trial import TrialProblem
    from ingestor.trial.comparing import check_on_hard_data
    from ingestor.trial.relaxations import held_to

    findings: dict[str, Any] = {"data": ["ordinary"]}
    problems = partial(TrialProblem.if_covered, recipe.graph, seed=seed, relaxations=recipe.relaxations)
    # Much published HIP is not written for NaN, and a first run of it should show whether it works at all.
    kinds = held_to(recipe.graph, recipe.relaxations | {"finite"})
    for data, _, outcome in check_on_hard_data(worker, {0: recipe}, {0: kinds}, problems):
        findings["data"].append(data)
        findings |= _findings(outcome)
    return findings


def _findings(outcome: "Outcome") -> dict[str, Any]:
    findings = {"verified": outcome.status == "verified", "status": outcome.status, "message": outcome.message}
    if timing := outcome.timing:
        return findings | {"time_us": timing.time_us, "stddev_us": timing.stddev_us, "iterations": timing.iterations}
    return findings


def _render(report: dict[str, Any], device: "Device") -> None:
    if report["kernel"] is None:
        say(report["message"])
        return
    say(f"kernel  {report['engine']} / {report['kernel']}")
    say(f"device  {device.label}")
    if report["not_compiled"] or "scratch_bytes" in report:
        spills = (
            f", with {nbytes:,} bytes of scratch memory a thread" if (nbytes := report.get("scratch_bytes")) else ""
        )
        say(f"source  {real_compile_note(device)}{spills}")
    if report["verified"]:
        say(f"result  verified, largest error {report['max_error']:.3g}")
    elif report["status"] == "unverified":
        say(f"result  unverified: {report['message']}")
    else:
        say(f"result  FAILED ({report['status'].replace('_', ' ')}): {report['message']}")
    if report["data"]:
        excuse = f"; its relaxations are {', '.join(report['relaxations'])}" if report["relaxations"] else ""
        say(f"data    {', '.join(report['data'])}{excuse}")
    if report["time_us"] is not None:
        spread = f", standard deviation {report['stddev_us']:,.2f}" if report["iterations"] > 1 else ""
        say(f"time    {report['time_us']:,.2f} us{spread}")
