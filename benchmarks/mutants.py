"""Drops or loosens each clause of the built-in matchers in turn, and shows which mutants `ukd verify` catches.

    python -m benchmarks.mutants [PATTERN...]     # only the mutants whose line has one of the patterns

The search is verify's own. A run that the true matcher would make too is taken
to pass, which spares its compile and hides nothing while the built-in engines verify clean.
"""

import json
import math
import re
import shutil
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import Future
from pathlib import Path

from ingestor import Library
from ingestor.trial import Outcome
from ingestor.trial.pool import WorkerPool
from ingestor.verify import Options, PackReport
from ingestor.verify.pack import PackVerifier
from ingestor.verify.rule import PackRule
from umd.expr import expand
from umd.files import jsonc

DESCRIPTORS = Path(__file__).parents[1] / "descriptors"
ANOTHER = {"ADD": "SUB", "RELU_FWD": "ABS", "FLOAT": "HALF"}


def substituted(expr, values):
    """The expression with references or lists in the place of these loop variables and `let` names."""
    match expr:
        case {"var": str(text)} if (name := re.match(r"\w+", text)[0]) in values:
            return values[name] + text.removeprefix(name)
        case dict():
            return {op: substituted(args, values) for op, args in expr.items()}
        case list():
            return [substituted(item, values) for item in expr]
    return values.get(expr, expr) if str(expr).startswith("$") else expr


def spelt_out(test):
    """The test without its `because`, and with a clause for each item of a written list, so that each is mutated."""
    match test:
        case {"because": [condition, _]}:
            return spelt_out(condition)
        case {"all": [list(items), condition, str(name)]}:
            return spelt_out({"and": [substituted(condition, {name: item}) for item in items]})
        case {"and": clauses}:
            parts = (part.get("and", [part]) if type(part) is dict else [part] for part in map(spelt_out, clauses))
            return {"and": [clause for part in parts for clause in part]}
        case {"or": clauses}:
            return {"or": [*map(spelt_out, clauses)]}
    return test


def looser(test):
    """Conditions that hold wherever `test` does, and somewhere else too."""
    if not isinstance(test, dict):
        return
    ((op, args),) = test.items()
    match op, args:
        case "and" | "or", _:
            for index, arg in enumerate(args):
                dropped = [True] if op == "and" else []
                for changed in (*dropped, *looser(arg)):
                    yield {op: [*args[:index], changed, *args[index + 1 :]]}
        case "all", [items, condition, *names]:
            yield from ({op: [items, changed, *names]} for changed in looser(condition))
        case "in", [value, [str(), *_] as items]:
            yield {op: [value, [*items, "INT8"]]}
        case "in", [value, items]:
            yield {"<=": [value, {"max": items}]}
        case "==", [value, str(name)] if name in ANOTHER:
            yield {"in": [value, [name, ANOTHER[name]]]}
        case "==", [str(left), str(right)] if left.endswith(".dtype"):
            yield {op: [left.replace("dtype", "element_bytes"), right.replace("dtype", "element_bytes")]}
        case "==", [str(left), right] if left.endswith((".dims", ".stride", ".dilation")):
            yield {op: [{"at": [left, -1]}, {"at": [right, -1]}]}
        case "==", [str(), _]:
            yield from ({relation: args} for relation in ("<=", ">="))
        case "<" | "<=", [*lower, value, int(limit)]:
            yield {op: [*lower, value, limit + 1 if limit < 2**31 else limit * 4]}
            yield from ({op: [low - 1, value, limit]} for low in lower)
        case ">=", [value, int(limit)]:
            yield {op: [value, limit - 1]}
        case "<" | ">", _:
            yield {f"{op}=": args}
        case "<=", [value, limit]:
            yield {op: [value, {"+": [limit, 1]}]}
        case "divisible", [value, 16]:
            yield {op: [value, 8]}
        case "has_layout", [tensor, _]:
            yield f"{tensor}.packed"


def change(before, after, place=()):
    """The place of the smallest part that differs, and the change in words."""
    if after is True:
        return place, f"drop {json.dumps(before)}"
    if isinstance(after, dict) and before.keys() == after.keys() and (op := next(iter(after))) in ("and", "or", "all"):
        index = next(index for index, old in enumerate(before[op]) if old != after[op][index])
        return change(before[op][index], after[op][index], (*place, index))
    return place, f"{json.dumps(before)} to {json.dumps(after)}"


def mutants():
    """Each is a line that names it, its file and the place in it, and its JSON. A drop comes before what it covers."""
    for path in sorted(DESCRIPTORS.glob("*/*.umd.json")):
        matcher, file = jsonc.parse(path.read_bytes()), path.relative_to(DESCRIPTORS)
        lists = {f"$let.{name}": items for name, items in matcher.get("let", {}).items() if type(items) is list}
        criteria = spelt_out(substituted(expand(matcher["criteria"]), lists))
        dropped = [] if "and" in criteria else [True]
        for changed in (*dropped, *looser(criteria)):
            place, words = change(criteria, changed)
            name = f"{file} {list(place)}: {words}".replace('"', "")
            yield name, (file, *place), matcher | {"criteria": changed}


class SparingPool(WorkerPool):
    """`new_runs` counts the runs that only the mutant makes."""

    def __init__(self):
        super().__init__(["cpu"], cores=1)
        self.library, self.new_runs = Library(device="cpu", allow=["winograd"]), 0

    def check(self, problem, recipe, timeout=None):
        same = [each for each in self.library.select(recipe.graph).candidates if each.kernel == recipe.kernel]
        if not same or same[0].recipe().launches != recipe.launches:
            self.new_runs += 1
            return super().check(problem, recipe, timeout)
        spared = Future()
        spared.set_result(Outcome("verified"))
        return spared


def verdict(pool, file, matcher, far):
    with tempfile.TemporaryDirectory() as scratch:
        shutil.copytree(DESCRIPTORS / file.parent, scratch, dirs_exist_ok=True)
        Path(scratch, file.name).write_text(json.dumps(matcher))
        library = Library(scratch, builtin=False, device="cpu")
        if any(fault.severity == "error" for fault in library.diagnostics):
            return "not loaded", library.diagnostics[0].message[:60]
        (engine,) = library.engines
        packs = [pack for pack in engine.packs if any(str(umd.descriptor.id) == matcher["id"] for umd in pack.matchers)]
        pool.new_runs, unchecked = 0, Counter()
        # The pack that accepts the most goes first, at the default effort.
        for index, pack in enumerate(sorted(packs, key=lambda pack: len(pack.clauses))):
            effort = 0.2 if index else 1
            options = Options(effort=effort, far=far, shrink=False, most_failures=1)
            rule = PackRule(pack, pool.device.target)
            report = PackReport.of(pack, rule.meant_for_device())
            PackVerifier(rule, pool, options, report, math.inf).run()
            if report.failures:
                return "caught", f"{report.failures[0].status} in {pack.name}, after {report.generated} graphs"
            unchecked += report.unchecked
    return "SURVIVED", "; ".join(
        [f"{pool.new_runs} new runs", *(f"{n} unchecked: {why}" for why, n in unchecked.items())]
    )


def main(patterns):
    counts, harmless = Counter(), set()
    with SparingPool() as pool:
        for name, place, matcher in mutants():
            if patterns and not any(pattern in name for pattern in patterns):
                continue
            started = time.monotonic()
            if any(place[:length] in harmless for length in range(len(place) + 1)):
                result, detail = "SURVIVED", "not run: it accepts less than a drop that survived"
            else:
                result, detail = verdict(pool, place[0], matcher, far="span" in name or "index_bits" in name)
            if result == "SURVIVED" and ": drop " in name:
                harmless.add(place)
            counts[result] += 1
            print(f"{result:<10} {time.monotonic() - started:3.0f} s  {name}  ({detail})", flush=True)
    print(", ".join(f"{count} {result.lower()}" for result, count in counts.most_common()))


if __name__ == "__main__":
    main(sys.argv[1:])
