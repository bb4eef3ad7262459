"""Verifying many packs at once, in one pool."""

import math
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_EXCEPTION, Future, ThreadPoolExecutor, wait
from contextlib import contextmanager, suppress
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from ingestor.backends import find_device
from ingestor.backends.child import usable_cores
from ingestor.library import Library
from ingestor.loading.pack import Pack
from ingestor.trial.pool import WorkerPool
from ingestor.verify.clauses import undecided_clauses
from ingestor.verify.options import Options
from ingestor.verify.pack import PackVerifier
from ingestor.verify.report import PackReport, VerifyReport
from ingestor.verify.rule import PackRule
from umd.files.diagnostics import errors_in
from umd.files.errors import UkdError
from umd.graph import Graph

_PACKS_AT_ONCE = 16
_GPU_WORKERS = 2
# The part of a time budget that may go on finding out which clauses decide.
_CLAUSE_SHARE = 0.15


def verify(
    library: Library,
    options: Options = Options(),  # noqa: B008
    *,
    folder: Path | None = None,
    packs: Sequence[str] = (),
    jobs: int | None = None,
    timeout: float | None = None,
    clauses: bool = True,
    progress: Callable[[list[PackReport]], None] = lambda reports: None,
) -> VerifyReport:
    """Verifies the packs that have a descriptor under `folder`, and whose "engine/pack" fits a pattern in `packs`.

    `clauses` says whether to look for those that never decide. Ctrl-C ends the run with what it has found.
    """
    started, device = time.monotonic(), find_device(library.device)
    errors = [fault for fault in errors_in(library.diagnostics) if _is_under(fault.file, folder)]
    chosen = [pack for engine in library.engines for pack in engine.packs if _is_chosen(pack, folder, packs)]
    unmatched = [pattern for pattern in packs if not any(_fits(pack, pattern) for pack in chosen)]
    if unmatched or not chosen:
        wanted = f" that fits {', '.join(unmatched)}" if unmatched else ""
        cause = ", because of the errors that `ukd check` lists" if errors else wanted
        raise UkdError(f"{folder or 'the library'} has no usable pack{cause}")
    rules = [PackRule(pack, device.target) for pack in chosen]
    reports = [PackReport.of(rule.pack, rule.meant_for_device()) for rule in rules]
    budget, waves = options.budget or math.inf, math.ceil(len(rules) / _PACKS_AT_ONCE)

    def verify_pack(index: int) -> None:
        rule, report = rules[index], reports[index]
        if not report.kernels:
            report.why_idle = f"it has no kernel for {device.target.arch}"
        elif rule.is_usable:
            deadline = started + budget * (index // _PACKS_AT_ONCE + 1) / waves
            PackVerifier(rule, pool, options, report, deadline).run()
        else:
            report.why_idle = rule.refusal_of(Graph("", {}, ()))

    cores = jobs or usable_cores()
    workers = cores if device.host == "cpu" else min(cores, _GPU_WORKERS)
    pool = WorkerPool([device.name] * workers, cores, timeout=timeout)
    with suppress(KeyboardInterrupt), _quick_switching(), ThreadPoolExecutor(_PACKS_AT_ONCE + 1) as threads, pool:
        examined = rules if clauses else []
        effort = options.effort or (math.inf if options.budget else 1)
        undecided = threads.submit(undecided_clauses, examined, pool, options.seed, budget * _CLAUSE_SHARE, effort)
        running: set[Future[Any]] = {undecided, *(threads.submit(verify_pack, index) for index in range(len(rules)))}
        while running:
            done, running = wait(running, 0.2, FIRST_EXCEPTION)
            for future in done:
                future.result()
            progress(reports)
        return VerifyReport(device.name, reports, undecided.result(), errors)
    return VerifyReport(device.name, reports, [], errors, is_interrupted=True)


def _is_chosen(pack: Pack, folder: Path | None, patterns: Sequence[str]) -> bool:
    entries = [pack.kdp, pack.udd, pack.engine.ued, *pack.matchers, *(kernel.family for kernel in pack.kernels)]
    is_named = not patterns or any(_fits(pack, pattern) for pattern in patterns)
    return is_named and any(_is_under(file, folder) for file in {entry.place.document.file for entry in entries})


def _fits(pack: Pack, pattern: str) -> bool:
    return any(fnmatchcase(name, pattern) for name in (pack.engine.name, pack.name, f"{pack.engine.name}/{pack.name}"))


def _is_under(file: str, folder: Path | None) -> bool:
    return folder is None or Path(file).absolute().is_relative_to(folder.absolute())


@contextmanager
def _quick_switching() -> Iterator[None]:
    """Switches threads often. A trial takes a dozen messages, and each would wait 5 ms for the searching thread."""
    usual = sys.getswitchinterval()
    sys.setswitchinterval(2e-4)
    try:
        yield
    finally:
        sys.setswitchinterval(usual)
