"""`ukd autotune` from end to end: measure what the table lacks, then train a model for each engine."""

import os
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path
from typing import NamedTuple

from msgspec import Struct, field

from ingestor.archs import without_features
from ingestor.autotune.folder import Folder
from ingestor.autotune.pending import PendingMeasurements, Request
from ingestor.autotune.scheduler import Pool, Scheduler
from ingestor.autotune.table import STALE, Row, TimingTable, is_failure, is_unverified, time_us
from ingestor.autotune.training import engine_info
from ingestor.backends import find_device, list_devices
from ingestor.backends.child import temporary_folder, usable_cores
from ingestor.loading.engine import Engine
from ingestor.trial.pool import WorkerPool
from uhd.errors import TrainingError
from uhd.timings.table import Timings, read_timings
from uhd.training.report import TrainingReport
from uhd.training.train import file_stem, train
from umd.files.diagnostics import DescriptorError
from umd.files.errors import UkdError


class TrainingOptions(NamedTuple):
    seed: int
    hold_out: Sequence[str]
    allow_unverified: bool


class KernelFailure(Struct):
    """A kernel that failed in one way on `problems` problems, with one of them as an example."""

    engine: str
    kernel: str
    problems: int
    benchmark: str
    graph: str
    reason: str


class Summary(Struct, kw_only=True):
    """What a run did. Counts are of problems, but for those of `kernels_`. `skipped` and `untrained` give reasons.

    `unscreened` says why no model could be fitted to leave kernels out, if none could.
    """

    table: str
    measured: int
    kernels_measured: int
    kernels_untimed: int
    unscreened: str | None
    reused: int
    left: int
    unverified: int
    declined: list[str]
    skipped: dict[str, str]
    failures: list[KernelFailure]
    interrupted: bool
    # Whether some times include launches that a caller with constant weights runs only once.
    includes_preparation: bool = False
    reports: list[TrainingReport] = field(default_factory=list)
    untrained: dict[str, str] = field(default_factory=dict)
    retired: list[str] = field(default_factory=list)
    backups: list[str] = field(default_factory=list)


@contextmanager
def open_pools(
    names: Sequence[str], ray: str | None, cores: int | None, timeout: float | None, scratch: Path
) -> Iterator[Sequence[Pool]]:
    """A cluster's pools, or one for each kind of device here: by default `UKD_DEVICE`, every GPU, or the cpu."""
    if ray is not None:
        if set(names) - {"cpu"}:
            raise UkdError("--ray uses every GPU of the cluster; the only --device that it takes is cpu")
        from ingestor.autotune.cluster import cluster_pools

        with cluster_pools(ray, bool(names), cores, timeout) as pools:
            yield pools
        return
    if names or os.environ.get("UKD_DEVICE"):
        devices = [find_device(name) for name in names or [""]]
    else:
        *gpus, cpu = list_devices()
        devices = gpus or [cpu]
    kinds = defaultdict(list)
    for device in dict.fromkeys(devices):
        kinds[device.product].append(device.name)
    with ExitStack() as stack:
        folder = stack.enter_context(temporary_folder(scratch))
        share = max((cores or usable_cores()) // len(kinds), 1)
        yield [stack.enter_context(closing(WorkerPool(kind, share, folder, timeout))) for kind in kinds.values()]


def measure(
    pools: Sequence[Pool],
    request: Request,
    table: TimingTable,
    deadline: float,
    on_progress: Callable[[Scheduler], None],
) -> Summary:
    """Fills in the table, but does not save it. Ctrl-C ends the measuring, and shows in the summary."""
    device_kinds = {pool.device_kind.product: pool.device_kind for pool in pools}
    for pool in pools:
        if pool.device_kind.toolchain != device_kinds[pool.device_kind.product].toolchain:
            raise UkdError(f"the machines with {pool.device_kind.product} have different compilers; give them the same")
    by_product = {product: PendingMeasurements(kind, request, table) for product, kind in device_kinds.items()}
    pending, of_pools = by_product.values(), {pool: by_product[pool.device_kind.product] for pool in pools}
    scheduler, interrupted = Scheduler(of_pools, table), False
    try:
        scheduler.execute(deadline, on_progress)
        # The rows of the problems that were not reached may be stale too.
        while any(each.check_ahead() for each in pending):
            pass
    except KeyboardInterrupt:
        interrupted = True
    finally:
        for each in pending:
            each.screens.close()
    rows = [row for row in table.rows_of(request.engines) if row["skip_reason"] != STALE]
    return Summary(
        table=str(table.path),
        measured=scheduler.problems_measured,
        kernels_measured=scheduler.kernels_measured,
        kernels_untimed=scheduler.kernels_untimed,
        unscreened=next(filter(None, (each.screens.error for each in pending)), None),
        reused=sum(each.reused for each in pending),
        left=scheduler.problems_left,
        unverified=len({row["problem"] for row in rows if is_unverified(row)}),
        declined=[name for each in pending for name in each.declined],
        skipped=scheduler.skipped,
        failures=_failures(rows, table.path.parent),
        interrupted=interrupted,
        includes_preparation=any(each.prepares for each in pending),
    )


def train_engines(
    engines: Sequence[Engine], table: TimingTable, folder: Folder, summary: Summary, options: TrainingOptions
) -> None:
    """Trains a model for each engine and arch in the saved table, and compares it with the engine's own formula.

    Where there is no new model and the table has failed or unchecked results, an earlier model is retired.
    """
    for engine in engines:
        rows = list(table.rows_of([engine]))
        trained = set()
        try:
            for arch, timings in _timings_by_arch(engine, table) if any(map(time_us, rows)) else ():
                report = _train(timings, engine, arch, folder.scratch, options)
                report.files = [str(folder.publish(Path(file))) for file in report.files]
                summary.reports.append(report)
                trained.add(report.arch)
        except TrainingError as error:
            summary.untrained[engine.name] = str(error)
        doubted = {_arch(row.get("device.arch")) for row in rows if _is_doubted(row, options.allow_unverified)}
        for arch in sorted(doubted - trained):
            # An earlier model may rank first the very kernels that are now in doubt.
            stem = file_stem(engine.name, arch)
            names = [f"{stem}{role}.{kind}" for kind in ("uhd.json", "bin", "html") for role in ("", "_estimate")]
            summary.retired += [str(folder.retire(name)) for name in names if (folder.path / name).exists()]


def _timings_by_arch(engine: Engine, table: TimingTable) -> Iterator[tuple[str, Timings]]:
    timings = read_timings([table.path], engine.name)
    archs = list(map(_arch, timings.columns["device.arch"]))
    for arch in sorted(set(archs)):
        yield arch, timings.only(row for row, each in enumerate(archs) if each == arch)


def _arch(cell: object) -> str:
    return without_features(str(cell))


def _is_doubted(row: Row, allow_unverified: bool) -> bool:
    """Whether the row is current, and its kernel failed or was not checked."""
    return is_failure(row) or (row["skip_reason"] != STALE and is_unverified(row) and not allow_unverified)


def _train(timings: Timings, engine: Engine, arch: str, folder: Path, options: TrainingOptions) -> TrainingReport:
    seed, hold_out, allow_unverified = options
    patterns = [each for each in hold_out if any(fnmatchcase(name, each) for name in timings.benchmark)]
    fit = partial(
        train, timings, folder, engine_info(engine), seed=seed, hold_out=patterns, allow_unverified=allow_unverified
    )
    if formulas := [entry for entry in engine.heuristics_for("sort_kernel_catalog", arch) if entry.descriptor.formula]:
        # A formula may read what a table does not hold.
        with suppress(DescriptorError):
            return fit(compare=[(formulas[0].descriptor, formulas[0].place)])
    return fit()


def _failures(rows: Sequence[Row], folder: Path) -> list[KernelFailure]:
    failures: dict[tuple[str, ...], KernelFailure] = {}
    for row in rows:
        if is_failure(row):
            graph, reason = str(folder / row["problem"]), row["skip_reason"]
            example = KernelFailure(row["engine"], row["kernel"], 0, row["benchmark"], graph, reason)
            failures.setdefault((example.engine, example.kernel, reason.partition(":")[0]), example).problems += 1
    return list(failures.values())
