"""Each command as a whole process, on a small input and on a large one, beside `python -c "import numpy"`."""

import os
import subprocess
import sys
import tempfile
from functools import partial
from itertools import product
from pathlib import Path
from timeit import timeit

from benchmarks import catalogs
from benchmarks.decode import fused_layers
from benchmarks.measure import print_table, side_by_side

EXAMPLES = Path(__file__).parents[1] / "examples"
CONV, ATTENTION = EXAMPLES / "conv_bias_relu.json", EXAMPLES / "attention_fwd.json"
MATCH = ("match", EXAMPLES / "attention_fwd.umd.json", "--kernel", "head_dim=128", "--kernel", "block_kv=64")


def commands(folder):
    """Each with its exit status."""
    layer, chain = folder / "layer.json", folder / "chain.json"
    catalogs.problem().save(layer)
    fused_layers(1000).save(chain)
    large = ("-d", catalogs.write_engine(folder / "large", "bench:conv", 10_000))
    shapes = folder / "many.csv"
    rows = (f"{n},{16 * c},{7 * h},{7 * h},64,3,3,1" for n, c, h in product(range(1, 51), range(1, 21), range(1, 11)))
    shapes.write_text("\n".join(["n,c,h,w,k,r,s,pad", *rows]))
    return {
        "select, built-in engines": (0, "select", CONV, "--device", "cpu"),
        "select, built-in engines and their sm_90 model": (0, "select", CONV, "--device", "sm_90"),
        "select --explain": (0, "select", CONV, "--device", "sm_90", "--explain"),
        "select, 10,000 kernels": (0, "select", layer, *large),
        "select --explain, 10,000 kernels": (0, "select", layer, *large, "--explain"),
        "select, a graph of 3,000 nodes": (1, "select", chain),
        "coverage, 10,000 convolutions with the sm_90 model": (0, "coverage", shapes, "--device", "sm_90"),
        "match": (0, *MATCH, ATTENTION),
        "match, a graph of 3,000 nodes": (1, *MATCH, chain),
        "check, built-in engines": (0, "check"),
        "check, 10,000 kernels": (0, "check", large[1]),
        "list, 10,000 kernels": (0, "list", *large),
        "convert": (0, "convert", CONV, folder / "out.fb"),
        "convert, a graph of 3,000 nodes": (0, "convert", chain, folder / "out.fb"),
        "run on cpu, compiled before": (0, "run", CONV, "--device", "cpu"),
        "compile for cpu, compiled before": (0, "compile", CONV, "--device", "cpu", "-o", folder / "out.so"),
        "diff, a matcher against itself": (0, "diff", MATCH[1], MATCH[1]),
        "ops": (0, "ops"),
        "schema": (0, "schema", "kdp"),
        "devices": (0, "devices"),
    }


def an_authors_loop(folder):
    """Each is timed once, in this order, from an empty cache."""
    (folder / "shapes.csv").write_text("\n".join(["n,c,h,w,k,r,s", *(f"{n},8,12,12,8,1,1" for n in range(1, 5))]))
    on_cpu, tuned = ("--device", "cpu"), folder / "tuned"
    autotune = ("autotune", folder / "shapes.csv", "-o", tuned, "--no-train", *on_cpu)
    return {
        "new": ("new", folder / "starter"),
        "run on cpu, with the compiles": ("run", CONV, *on_cpu),
        "verify the new engine on cpu": ("verify", folder / "starter", *on_cpu),
        "autotune 4 convolutions on cpu": autotune,
        "the same, with nothing left to measure": autotune,
        "train on them": ("train", tuned / "timings.csv", "-o", tuned),
    }


def main():
    with tempfile.TemporaryDirectory() as temporary:
        # An installed package has its bytecode.
        environment = os.environ | {"PYTHONPYCACHEPREFIX": f"{temporary}/bytecode", "PYTHONDONTWRITEBYTECODE": ""}

        def run(status, *arguments):
            finished = subprocess.run([sys.executable, *arguments], env=environment, capture_output=True)
            assert finished.returncode == status, finished.stderr

        contenders = {
            name: partial(run, status, "-m", "ingestor.cli", *arguments)
            for name, (status, *arguments) in commands(Path(temporary)).items()
        }
        took = side_by_side({"numpy": partial(run, 0, "-c", "import numpy"), **contenders}, rounds=3)
        environment["UKD_CACHE"] = f"{temporary}/cache"
        for name, arguments in an_authors_loop(Path(temporary)).items():
            took[name] = timeit(partial(run, 0, "-m", "ingestor.cli", *arguments), number=1) * 1e6
    numpy = took.pop("numpy")
    print_table(
        f"Commands as whole processes; importing NumPy takes {numpy / 1e3:.0f} ms",
        ("ukd ...", "ms", "Against importing NumPy"),
        [(name, time / 1e3, time / numpy) for name, time in took.items()],
    )


if __name__ == "__main__":
    main()
