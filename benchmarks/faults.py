"""Plants five faults in each example engine, one at a time, and sees whether `ukd verify` finds them."""

import argparse
import shutil
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.measure import print_table
from ingestor import Library
from ingestor.verify import Options, verify

EXAMPLES = Path(__file__).parents[1] / "examples"
# For each engine, and each fault: some text of its kernel, and what takes its place.
FAULTS = {
    "rms_norm": {
        "epsilon outside the root": (
            "rsqrtf(sum_over_row(squares) / columns + epsilon)",
            "1 / (sqrtf(sum_over_row(squares) / columns) + epsilon)",
        ),
        "a mean over one element too few": ("/ columns + epsilon", "/ max(columns - 1, 1) + epsilon"),
        "the ragged end of a long row is not summed": (
            "#pragma unroll 4\n    for (int i = first; i < packs;",
            "    for (int i = first; i < (packs > ROW_THREADS ? packs - packs % ROW_THREADS : packs);",
        ),
        "squares are rounded to the type of x": (
            "to_float(in[e]) * to_float(in[e])",
            "to_float(ukd::from_float<T>(to_float(in[e]) * to_float(in[e])))",
        ),
        "no barrier between waves": ("__syncthreads();", ""),
    },
    "flash_attention": {
        "the mask is off by one": ("ahead >= band_end", "ahead > band_end"),
        "the ragged last tile is not masked": ("key >= keys || ", ""),
        "heads are dealt to groups in turn": ("head / heads_per_group", "head % (gridDim.y / heads_per_group)"),
        "the total is not rescaled": ("total[run] *= shrink[run];", ""),
        "a query with no key divides by zero": ("total[run] == 0 ? 0 : 1 / total[run]", "1 / total[run]"),
    },
}


def faulty_source(engine, fault):
    right, wrong = FAULTS[engine][fault]
    source = (EXAMPLES / engine / f"{engine}.hip").read_text()
    if source.count(right) != 1:
        raise ValueError(f"{engine}.hip must have {right!r} exactly once")
    return source.replace(right, wrong)


def first_failure(engine, fault, device="cpu", effort=None, jobs=None):
    """What the search finds first in the engine with this fault, or None."""
    with TemporaryDirectory() as folder:
        shutil.copytree(EXAMPLES / engine, folder, dirs_exist_ok=True)
        Path(folder, f"{engine}.hip").write_text(faulty_source(engine, fault))
        library = Library(folder, builtin=False, device=device)
        options = Options(effort=effort, shrink=False, most_failures=1)
        (pack,) = verify(library, options, jobs=jobs, clauses=False).packs
        return next(iter(pack.failures), None)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("engines", nargs="*", default=list(FAULTS), metavar="ENGINE")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--jobs", "-j", type=int)
    options = parser.parse_args()
    missed = []

    def row(engine, fault):
        start = time.monotonic()
        failure = first_failure(engine, fault, options.device, jobs=options.jobs)
        # Any other failure, such as one to compile, is not the fault that was planted.
        if not failure or failure.status not in ("wrong", "race"):
            missed.append(fault)
        return engine, fault, failure.status if failure else "MISSED", time.monotonic() - start

    rows = (row(engine, fault) for engine in options.engines for fault in FAULTS[engine])
    print_table(f"Planted faults on {options.device}", ["Engine", "Fault", "Found as", "Seconds"], rows)
    sys.exit(f"Not found: {'; '.join(missed)}" if missed else 0)


if __name__ == "__main__":
    main()
