"""From timings to a folder that holds a ranking model, an engine estimate and a report."""

import hashlib
import json
import re
from collections.abc import Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import numpy as np

from uhd.errors import TrainingError
from uhd.models.features import is_one_of
from uhd.models.forest import Floats, Indices, Mask
from uhd.models.format import Artifact, Attach, Encoding, Role, Score, Uhd, ValueRange, features_hash, trained_id
from uhd.models.tree_model import from_splits, write_trees
from uhd.timings.columns import feature_matrix, table_checker
from uhd.timings.table import Fields, Timings, numbered
from uhd.training import derive, page
from uhd.training.contests import contests
from uhd.training.engine import EngineInfo
from uhd.training.fitting import Fitted, FittingJob, folds
from uhd.training.quality import Quality, best_static_order, picks, picks_of
from uhd.training.report import EstimateQuality, TrainingReport, worst_picks
from umd.expr import Metadata, infix
from umd.files.diagnostics import Place, quoted
from umd.files.disk import write_atomically
from umd.files.documents import Expression

FEWEST_PROBLEMS = 2
MOST_TREES = 500

_ARCH = re.compile(r"gfx[0-9a-f]+|sm_\d+[a-z]?|cpu")
# The share of a ranking's time for features that one takes, if it reads the kernel, the problem, or both.
_COSTS = {(True, False): 1 / 400, (False, True): 1 / 64, (False, False): 1 / 64, (True, True): 1 / 24}
RANKER_LEAVES = 63
# Scores otherwise differ by a few units at most.
_FAILED, _UNVERIFIED = -1000.0, -500.0
_ESTIMATOR_TREES, _ESTIMATOR_LEAVES = 200, 15
_UNVERIFIED_HINT = "give the op a reference, or pass --allow-unverified to learn from kernels that may be wrong"

# Each kernel's name and metadata.
_Kernels = list[tuple[str, Metadata]]


class Inputs(NamedTuple):
    """The features that training may choose from, and their values in each row."""

    written: list[Expression]
    encoding: Encoding
    matrix: Floats
    reads_kernel: Mask
    cost: Floats
    formula: int | None


class _Trained(NamedTuple):
    """A model and its features. `scores` are out of sample, and NaN for the rows that were not held out."""

    model: Fitted
    signature: list[Expression]
    scores: Floats
    samples: int


def train(
    timings: Timings,
    folder: Path,
    engine: EngineInfo | None = None,
    *,
    arch: str | None = None,
    seed: int = 0,
    most_trees: int = MOST_TREES,
    hold_out: Sequence[str] = (),
    compare: Sequence[tuple[Uhd, Place]] = (),
    allow_unverified: bool = False,
) -> TrainingReport:
    """Trains a ranking model and an engine estimate, and writes them to the folder with their report.

    Benchmarks that match a pattern in `hold_out` are never trained on, and the report is on them.
    Without patterns, each problem is scored by a model that did not see it, and the final model sees them all.
    Rows whose results were not checked are left out, unless `allow_unverified` is set.
    """
    timed = engine.with_lets(timings) if engine else timings
    timings = timed if allow_unverified else _verified(timed)
    arch = arch or _arch_of(timings)
    has_choice = (np.bincount(timings.problem) > 1)[timings.problem]
    group = groups(timings)
    is_reserved = _reserved(timings, hold_out, has_choice, group)
    if len(set(group[has_choice & ~is_reserved])) < FEWEST_PROBLEMS:
        cause = (
            f"training needs at least {FEWEST_PROBLEMS} different problems that were each timed with 2 or more kernels"
        )
        raise TrainingError(cause if len(timings) == len(timed) else f"{cause} and verified; {_UNVERIFIED_HINT}")
    formula = engine.formula(timings, arch) if engine else None
    inputs = inputs_of(timings, engine, formula)
    if not inputs.reads_kernel.any():
        raise TrainingError('nothing tells the kernels apart: the table needs columns such as "kernel.block_size"')
    folder.mkdir(parents=True, exist_ok=True)

    fold = folds(group, has_choice & ~is_reserved, seed)
    static_scores = _static_scores(timings, fold)
    tie_scores = engine.static_scores(timings) if engine else static_scores
    others = {"static_order": picks(timings.problem, static_scores)}
    if engine:
        others["priority_and_id"] = picks(timings.problem, tie_scores)
    if formula:
        uhd, scores = formula
        others[uhd.name] = picks(timings.problem, -scores if uhd.prefers_low else scores, tie_scores)
    others |= {uhd.name: picks_of(uhd, place, timings, tie_scores) for uhd, place in compare}
    relaxations = engine.relaxations(timings) if engine else [frozenset[str]()] * len(timings)
    ranker = _train_ranker(timings, inputs, relaxations, fold, has_choice & is_reserved, most_trees, seed)
    estimator, estimate = _train_estimator(timings, inputs, engine, relaxations, group, is_reserved, seed)

    failed, unverified = _demoted(timed, timings, engine)
    ranker.scores[np.isin(timings.kernel, list(timings.failed))] += _FAILED

    is_judged = ~np.isnan(ranker.scores)
    # Where only the likely winners were timed, any ranking would look better than it is.
    if is_fair := (is_judged & ~timings.is_screened).any():
        is_judged &= ~timings.is_screened
    held_out, ties = np.flatnonzero(is_judged[timings.starts]), tie_scores if engine else np.zeros(len(timings))
    chosen = picks(timings.problem, np.nan_to_num(ranker.scores), ties)[held_out]
    efficiencies = {"model": timings.efficiency[chosen]}
    exact = np.flatnonzero(is_judged & [not each for each in relaxations])
    if 0 < len(exact) < is_judged.sum():
        efficiencies["model_without_relaxations"] = _efficiency_among(timings, exact, ranker.scores, ties)
    efficiencies |= {name: timings.efficiency[rows[held_out]] for name, rows in others.items() if name != "model"}
    name = engine.name if engine else "model"
    entries = contests(timings.efficiency, timings.problem, relaxations)
    winners = {timings.kernel[row] for row in entries.rows[entries.efficiency == 1]}
    report = TrainingReport(
        name=name,
        arch=arch,
        problems=len(timings.starts),
        held_out=len(held_out),
        screened=int(timings.is_screened[timings.starts].sum()),
        is_optimistic=not is_fair,
        kernels=len(set(timings.kernel)),
        rows=len(timings),
        left_out=dict(timings.left_out),
        unknown_columns=engine.unknown_columns(timings) if engine else [],
        ranked_last=[name for name, _ in failed],
        unverified=[name for name, _ in unverified],
        trees=len(ranker.model.trees),
        quality={name: Quality.of(each) for name, each in efficiencies.items()},
        estimate=estimate,
        worst_picks=worst_picks(timings, chosen),
        importance=_importance(timings, ranker),
        never_win=sorted(set(timings.kernel) - winners),
    )

    stem = file_stem(name, arch)
    seen = derive.training_range(timings, timings.starts[~is_reserved[timings.starts]].tolist())
    # Even where no tree reads a kernel's category, it tells which later kernels the model has never seen the like of.
    unread = [reference for reference in inputs.encoding if reference not in ranker.signature]
    ranker = ranker._replace(signature=[*ranker.signature, *unread])
    for kernels, penalty in ((unverified, _UNVERIFIED), (failed, _FAILED)):
        if kernels:
            ranker = _with_penalty(ranker, is_one_of([metadata for _, metadata in kernels]), penalty)
    files = _files(stem, "sort_kernel_catalog", ranker, inputs.encoding, engine, arch, seen)
    if estimator:
        files |= _files(f"{stem}_estimate", "predict_engine", estimator, inputs.encoding, engine, arch, {})
    files[f"{stem}.html"] = page.render(report, efficiencies)
    for file, data in files.items():
        write_atomically(folder / file, data)
    report.files = [str(folder / file) for file in files]
    return report


def file_stem(name: str, arch: str) -> str:
    """How the names of a model's files begin."""
    return re.sub(r"[^\w-]", "_", name if arch == "default" else f"{name}-{arch}")[:100]


def _verified(timings: Timings) -> Timings:
    rows = [row for row, is_unverified in enumerate(timings.is_unverified) if not is_unverified]
    if not rows:
        raise TrainingError(f"every timing is unverified; {_UNVERIFIED_HINT}")
    return timings.only(rows, "unverified") if len(rows) < len(timings) else timings


def _demoted(timed: Timings, verified: Timings, engine: EngineInfo | None) -> tuple[_Kernels, _Kernels]:
    """The kernels that failed, and those that were timed but never verified."""

    def find(kernels: dict[str, Fields]) -> _Kernels:
        return engine.find(kernels) if engine else list(kernels.items())

    failed = find(timed.failed)
    judged = {name for name, _ in (*failed, *find(verified.kernels()))}
    return failed, [(name, metadata) for name, metadata in find(timed.kernels()) if name not in judged]


def _arch_of(timings: Timings) -> str:
    archs = {str(arch).partition(":")[0] for arch in timings.columns.get("device.arch", timings.device)}
    return archs.pop() if len(archs) == 1 and _ARCH.fullmatch(min(archs)) else "default"


def _reserved(timings: Timings, patterns: Sequence[str], has_choice: Mask, group: Indices) -> Mask:
    is_reserved = np.zeros(len(timings), bool)
    for pattern in patterns:
        matches = np.array([fnmatchcase(benchmark, pattern) for benchmark in timings.benchmark])
        if not (matches & has_choice).any():
            raise TrainingError(f"no benchmark with 2 or more kernels matches {quoted(pattern)}")
        is_reserved |= matches
    return np.isin(group, group[is_reserved])


def groups(timings: Timings) -> Indices:
    """Each row's group. One problem under two names, or on two devices, is held out as one."""
    names = [name for name in timings.columns if not name.startswith(("kernel.", "let.", "device."))]
    columns = [timings.columns[name] for name in names] or [timings.benchmark]
    return numbered(tuple(column[row] for column in columns) for row in timings.starts.tolist())[timings.problem]


def inputs_of(timings: Timings, engine: EngineInfo | None, formula: tuple[Uhd, Floats] | None) -> Inputs:
    candidates, encoding = derive.candidates(timings, has_tilings=bool(engine and engine.has_tilings))
    if engine:
        candidates = [written for written in candidates if engine.can_compute(written, encoding)]
    start = formula[0].formula if formula and 0 < formula[1].min() < formula[1].max() else None
    candidates = [start.score, *candidates] if start else candidates
    matrix = feature_matrix(timings, candidates, encoding)
    # A tree sees only the order of a feature's values, so the plainest of each order is enough.
    orders: dict[bytes, int] = {}
    for position, column in enumerate(matrix.T):
        if np.isfinite(column).all() and np.ptp(column):
            order = np.unique(column, return_inverse=True)[1]
            orders.setdefault(hashlib.sha256(order.tobytes()).digest(), position)
    kept = list(orders.values())
    written = [candidates[position] for position in kept]
    reads = [engine.reads(each, encoding) if engine else _reads(each) for each in written]
    cost = np.array([_COSTS[each] for each in reads])
    reads_kernel = np.array([kernel for kernel, _ in reads], bool)
    return Inputs(written, encoding, matrix[:, kept], reads_kernel, cost, 0 if start else None)


def _reads(written: Expression) -> tuple[bool, bool]:
    """Whether a feature may read the kernel, and the problem. With no engine at hand, a `let` may read both."""
    roots = set(re.findall(r'"\$(\w+)', json.dumps(written)))
    return bool(roots & {"kernel", "let"}), roots != {"kernel"}


def _static_scores(timings: Timings, fold: Indices) -> Floats:
    """Each row's score by the best fixed order. Like the model's, a fold's scores come from the other folds."""
    scores = np.zeros(len(timings))
    for number in np.unique(fold):
        seen = (fold != number) & (fold >= 0)
        # A kernel that is timed only where it is likely to win would seem a good choice everywhere.
        whole = seen & ~timings.is_screened
        order = best_static_order(timings, np.flatnonzero(whole if whole.any() else seen))
        scores[fold == number] = order[fold == number]
    return scores


def _efficiency_among(timings: Timings, rows: Indices, scores: Floats, ties: Floats) -> Floats:
    """Best time / chosen time on each problem, if these rows were all that it had."""
    problem = timings.problem[rows]
    chosen, best = picks(problem, scores[rows], ties[rows]), picks(problem, timings.efficiency[rows])
    return timings.milliseconds[rows[best]] / timings.milliseconds[rows[chosen]]


def _train_ranker(
    timings: Timings,
    inputs: Inputs,
    relaxations: list[frozenset[str]],
    fold: Indices,
    is_reserved: Mask,
    most_trees: int,
    seed: int,
) -> _Trained:
    def loss(rows: Indices, scores: Floats) -> float:
        entries = contests(timings.efficiency[rows], timings.problem[rows], [relaxations[row] for row in rows])
        return float(-np.log(entries.efficiency[picks(entries.number, scores[entries.rows])]).mean())

    target, problem = timings.efficiency, timings.problem
    job = FittingJob(
        inputs.matrix, target, problem, inputs.cost, most_trees, RANKER_LEAVES, seed, inputs.formula, relaxations
    )
    model, scores = job.run(fold, is_reserved, loss)
    return _Trained(model, [inputs.written[column] for column in model.features], scores, int((fold >= 0).sum()))


def _with_penalty(ranker: _Trained, feature: Expression, penalty: float) -> _Trained:
    """The model with one more tree, which adds the penalty to the kernels for which the feature holds."""
    position = len(ranker.signature)
    tree = from_splits(np.array([position]), np.array([0.5]), np.array([~0]), np.array([~1]), np.array([0, penalty]))
    model = ranker.model._replace(trees=[*ranker.model.trees, tree])
    return ranker._replace(model=model, signature=[*ranker.signature, feature])


def _train_estimator(
    timings: Timings,
    inputs: Inputs,
    engine: EngineInfo | None,
    relaxations: list[frozenset[str]],
    group: Indices,
    is_reserved: Mask,
    seed: int,
) -> tuple[_Trained, EstimateQuality] | tuple[None, None]:
    """The logarithm of the best TFLOPS, from the problem and the relaxations that are allowed.

    It is shown one kernel, which stands for all that need no more relaxations than that one does.
    """
    column = timings.columns.get("graph.flops", [None] * len(timings))
    flops = np.array([0 if isinstance(cell, str) else cell for cell in column], np.float64)
    rows = np.unique(numbered(zip(timings.problem.tolist(), relaxations, strict=True)), return_index=True)[1]
    rows = rows[((flops > 0) & (flops < np.inf))[rows]]
    # A `let` that differs between packs would depend on which kernel it is shown.
    is_shared = (inputs.matrix == inputs.matrix[timings.starts[timings.problem]]).all(0)
    features = np.flatnonzero(~inputs.reads_kernel & is_shared)
    if len(set(group[rows][~is_reserved[rows]])) < 2 or not len(features):
        return None, None
    # Small problems all take about as long, so the speed is mostly a power of the flops, which trees learn poorly.
    written = [{"value_or_default": ["$graph.flops", 1]}, *(inputs.written[column] for column in features)]
    columns = [flops[rows, None], inputs.matrix[np.ix_(rows, features)]]
    best = np.zeros(len(rows))
    for needed in sorted(set(relaxations), key=sorted):
        times = np.where([own <= needed for own in relaxations], timings.milliseconds, np.inf)
        needs = np.array([relaxations[row] == needed for row in rows])
        best[needs] = np.minimum.reduceat(times, timings.starts)[timings.problem[rows[needs]]]
        if engine and needed:
            written.append(engine.needs(needed))
            columns.append(needs[:, None])
    target = np.log(flops[rows] / best * 1e-9)
    # A quarter of the ranker's features, as every engine that applies is asked for its estimate.
    cost = np.pad(inputs.cost[features] * 4, (1, len(columns) - 2), constant_values=inputs.cost.min())
    job = FittingJob(np.hstack(columns), target, None, cost, _ESTIMATOR_TREES, _ESTIMATOR_LEAVES, seed, formula=0)
    fold = folds(group[rows], ~is_reserved[rows], seed)
    model, scores = job.run(fold, is_reserved[rows], lambda rows, scores: np.abs(scores - target[rows]).mean())
    median, high = np.nanpercentile(np.abs(np.expm1(scores - target)), [50, 95]).tolist()
    signature = [written[column] for column in model.features]
    return _Trained(model, signature, scores, int((fold >= 0).sum())), EstimateQuality(len(model.trees), median, high)


def _importance(timings: Timings, trained: _Trained) -> dict[str, float]:
    """Each feature's share of the gain, the largest first."""
    checker, gains = table_checker(timings), trained.model.gains
    names = [
        re.sub(r"^value_or_default\((.*), \S+\)$", r"\1", infix(checker.check(each))) for each in trained.signature
    ]
    return {names[index]: float(gains[index] / (gains.sum() or 1)) for index in np.argsort(-gains, kind="stable")}


def _files(
    stem: str,
    role: Role,
    trained: _Trained,
    encoding: Encoding,
    engine: EngineInfo | None,
    arch: str,
    training_range: dict[str, ValueRange | list[str]],
) -> dict[str, bytes]:
    """A model file and its UHD, by name. The model comes first, so that a reader never finds a UHD without one."""
    signature, is_estimate = trained.signature, role == "predict_engine"
    encoding = {reference: codes for reference, codes in encoding.items() if reference in signature}
    contract = features_hash(signature, encoding)
    archs = [] if arch == "default" else [arch]
    data = write_trees(trained.model.trees, len(signature), contract, trained.samples, archs)
    artifact = Artifact(artifact=f"{stem}.bin", hash=hashlib.sha256(data).hexdigest())
    uhd = Uhd(
        schema="hipdnn.uhd/v1",
        id=trained_id(artifact),
        name=f"{stem}, trained",
        adapter="tree_data",
        attach=Attach(engine=engine.name, role=role, arch=arch) if engine else None,
        objective="max",
        score=Score(metric="tflops", calibrated=True, transform="log") if is_estimate else Score(),
        tree_data=artifact,
        trained_against=engine.revisions if engine else None,
        features_hash=contract,
        features_signature=signature,
        categorical_encoding=encoding,
        training_range=training_range,
    )
    return {f"{stem}.bin": data, f"{stem}.uhd.json": _as_json(msgspec.to_builtins(uhd)).encode() + b"\n"}


def _as_json(members: dict[str, Any]) -> str:
    """JSON text with a line for each member, and for each entry of a long one."""

    def spread(value: Any) -> str:
        if len(text := json.dumps(value)) < 100 or isinstance(value, str):
            return text
        keys = [f"{json.dumps(key)}: " for key in value] if isinstance(value, dict) else [""] * len(value)
        items = value.values() if isinstance(value, dict) else value
        lines = ",".join(f"\n    {key}{json.dumps(item)}" for key, item in zip(keys, items, strict=True))
        return f"{text[0]}{lines}\n  {text[-1]}"

    return "{" + ",".join(f"\n  {json.dumps(key)}: {spread(value)}" for key, value in members.items() if value) + "\n}"
