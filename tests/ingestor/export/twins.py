"""A library beside its exported twin, which runs under the address and undefined-behaviour sanitizers."""

import json
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from importlib import import_module
from unittest.mock import patch

import pytest

from ingestor.backends.program import assemble
from ingestor.cli.common import parse_settings
from ingestor.recipe import Pointer, Prepared, RuntimeScalar, Scalar, Sides, TensorMap, Workspace
from ingestor.runtime.launches import pack_scalar
from tests.ingestor.export.building import HERE, export, run
from umd import Graph

FLAGS = "-std=c++17", "-fsanitize=address,undefined,float-cast-overflow", "-fno-sanitize-recover=all"
# Checks of pointers and types would double the time of the build. The address sanitizer sees the faults that matter.
FLAGS += "-fno-sanitize=null,alignment,vptr,pointer-overflow,object-size", "-fno-sanitize-address-use-after-scope"
KINDS = {
    Pointer: "pointer",
    Workspace: "workspace",
    Prepared: "prepared",
    Scalar: "scalar",
    RuntimeScalar: "runtime_scalar",
}
KINDS |= {TensorMap: "tensor_map", Sides: "sides"}


@contextmanager
def built_twins(library, folder):
    with patch("ingestor.export.heuristics._MOST_MASK_BYTES", 900_000):
        project = export(library, folder / "out")
    generated = "".join(f'#include "{path}"\n' for path in sorted(project.glob("generated/*.cpp")))
    (folder / "generated.cpp").write_text(generated)
    (folder / "handwritten.cpp").write_text(f'#include "select.cpp"\n#include "{HERE}/repeating.cpp"\n')
    with ThreadPoolExecutor() as threads:
        commands = [("c++", *FLAGS, f"-I{project}", "-c", f"{part}.cpp") for part in ("generated", "handwritten")]
        list(threads.map(lambda command: run(*command, cwd=folder), commands))
    run("c++", *FLAGS, "generated.o", "handwritten.o", "-o", "repeating", cwd=folder)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen([folder / "repeating"], text=True, **pipes) as child:
        yield Twins(library, child, folder / "graph.fb")
        leaks, _ = child.communicate()
    assert (child.returncode, leaks) == (0, "")


class Twins:
    def __init__(self, library, child, graph_file):
        self.library, self._child, self._graph_file = library, child, graph_file

    def ask(self, data, *arguments):
        """The exit status of ukd-select, and what it printed."""
        self._graph_file.write_bytes(data)
        print(self._graph_file, *arguments, sep="\t", file=self._child.stdin, flush=True)
        lines = []
        for line in self._child.stdout:
            if line.startswith("exit "):
                return int(line[5:]), "".join(lines)
            lines.append(line)
        pytest.fail("".join(lines))

    def agree(self, graph, arch="gfx942", *, knobs=(), allow=(), every=1, tolerance=0, **more):
        """Checks the verdict, the order, the scores and the knobs, and some recipes. Gives Python's selection."""
        data = graph if isinstance(graph, bytes) else graph.to_bytes()
        words = [word for flag, each in (("--knob", knobs), ("--allow", allow)) for x in each for word in (flag, x)]
        for name, value in more.items():
            words += ["--by-score"] if name == "order" else [f"--{name.replace('_', '-')}", value]
        has_launches = every and arch != "cpu"
        status, text = self.ask(data, arch, *words, *["--launches"] * bool(has_launches))
        selection = self.library.select(Graph.from_bytes(data), arch, parse_settings(knobs), allow=allow, **more)
        assert status == (0 if selection else 1), text
        found = json.loads(text)
        assert [each["kernel"] for each in found["candidates"]] == [each.kernel for each in selection.candidates]
        for index, (theirs, ours) in enumerate(zip(found["candidates"], selection.candidates, strict=True)):
            launches, in_place = theirs.pop("launches", None), theirs.pop("in_place", None)
            stages = theirs.pop("preparing", None), theirs.pop("prepared_bytes", None)
            score = pytest.approx(ours.score, tolerance) if tolerance and ours.score else ours.score
            assert theirs == _plain(_candidate(ours)) | {"score": score}
            if has_launches and (index % every == 0 or ours.engine == "test:fields"):
                recipe = ours.recipe()
                for launch, wanted in zip(launches, recipe.launches, strict=True):
                    expected = _launch(wanted, selection.target)
                    assert launch.pop("program") == expected.pop("program"), (ours.kernel, ours.metadata)
                    assert launch == expected
                assert set(map(tuple, in_place)) == recipe.in_place
                assert stages == (recipe.preparing, recipe.prepared_bytes)
        assert found["knobs"] == _plain({name: knob._asdict() for name, knob in selection.knobs.items()})
        return selection


def _plain(value):
    return json.loads(json.dumps(value, default=str), parse_constant=lambda _: None)


def _candidate(candidate):
    members = {key: getattr(candidate, key) for key in ("engine", "kernel", "id", "workspace_bytes")}
    return members | {"metadata": dict(candidate.metadata), "relaxations": sorted(candidate.relaxations)}


def _launch(launch, target):
    program = assemble(launch.code, target.backend)
    return {
        "entry": launch.code.entry,
        "program": program.main,
        "options": [*import_module(f"ingestor.backends.{target.backend}").options(target), *program.flags],
        "grid": list(launch.grid),
        "block": list(launch.block),
        "shared_mem_bytes": launch.shared_mem_bytes,
        "arguments": list(map(_argument, launch.arguments)),
    }


def _argument(argument):
    data = pack_scalar("i64", argument.layout.words, "") if isinstance(argument, TensorMap) else b""
    if isinstance(argument, Scalar):
        data = pack_scalar(argument.type, argument.value if isinstance(argument.value, tuple) else [argument.value], "")
    kind, uid = KINDS[type(argument)], getattr(argument, "uid", None)
    parts = list(map(_argument, getattr(argument, "parts", ())))
    return {"name": argument.name, "kind": kind, "uid": uid, "bytes": data.hex(), "parts": parts}
