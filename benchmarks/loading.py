"""Loading large catalogs, beside `json.load` of the same files."""

import json
import tempfile
import tracemalloc
from functools import partial
from pathlib import Path

from benchmarks.catalogs import write_engine
from benchmarks.measure import print_table, side_by_side
from ingestor import Library


def parse_all(files: list[Path]) -> list[object]:
    parsed = []
    for file in files:
        with file.open("rb") as stream:
            parsed.append(json.load(stream))
    return parsed


def main() -> None:
    rows = []
    for count, file_each in ((100, False), (10_000, False), (20_000, False), (10_000, True)):
        with tempfile.TemporaryDirectory() as temporary:
            folder = write_engine(Path(temporary), "bench:conv", count, file_each=file_each)
            load = partial(Library, folder, builtin=False)
            took = side_by_side({"ukd": load, "json": partial(parse_all, list(folder.glob("*.json")))}, rounds=5)
            tracemalloc.start()
            assert len(load().engines[0].packs[0].kernels) == count
            peak = tracemalloc.get_traced_memory()[1]
            tracemalloc.stop()
        label = f"{count:,}, {'a file each' if file_each else 'in one pack'}"
        rows.append((label, took["ukd"] / 1e3, took["json"] / 1e3, took["ukd"] / took["json"], peak / 1e6))
    print_table("Loading (ms)", ("Kernels", "ukd, with checks", "json.load", "Times as long", "Peak MB"), rows)


if __name__ == "__main__":
    main()
