"""Follows each page from top to bottom, in an empty folder that has `examples/`.

| Fence | Is |
|---|---|
| `LANGUAGE file=PATH` | Saved there |
| `diff` | Applied. `--- PATH` starts a file, and `@@` another place in it |
| `python` | Run, with the names of the page's earlier samples |
| `sh` | Run, where a line is a `ukd` command that needs no GPU or cluster |
| `console` | The same for lines after `$ `, and what follows each must be its output |

A command exits with 0 unless it says `# exits with N`. In output and in removed lines, `...` stands for any text.
With `numbers-vary` on the fence, so does each number for any other. Any other fence is only shown.
"""

import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.docs.pages import PAGES, REPOSITORY, fences

RUNS_HERE = re.compile(r"(\.venv/bin/)?ukd (?!.*(--ray|--device[ =](cuda|hip)))")
NUMBER = r"-?\d+(?:[.,]\d+)*(?:e[-+]\d+)?"


def pattern(text, numbers_vary=False):
    def literal(part):
        pieces = re.split(NUMBER, part) if numbers_vary else [part]
        return re.sub(r"(\\ ){2,}", " +", NUMBER.join(map(re.escape, pieces))) if numbers_vary else re.escape(part)

    # Dots on a line of their own may stand for no line at all.
    return "(?s:.*?)".join(map(literal, re.split(r"(?m)^ *\.\.\.\n|\.\.\.", text)))


def apply_diff(diff):
    _, *parts = re.split(r"(?m)^--- (.+)\n", diff)
    assert parts, "the diff names no file"
    for path, hunks in zip(map(Path, parts[::2]), parts[1::2], strict=True):
        for hunk in hunks.split("@@\n"):
            lines = hunk.splitlines(keepends=True)
            old, new = ("".join(line[1:] for line in lines if line[0] != other) for other in "+-")
            before, *after = re.split(pattern(old), path.read_text())
            assert len(after) == 1, f"{path} has these lines {len(after)} times:\n{old}"
            path.write_text(before + new + after[0])


class Reader:
    def __init__(self, page, request):
        self.page, self.request = page, request
        self.names = {"__name__": "__main__"}
        self.skipped = set()

    def follow(self, fence):
        language, *options = fence.info.split() or [""]
        if file := next((Path(option[5:]) for option in options if option.startswith("file=")), None):
            file.parent.mkdir(exist_ok=True)
            file.write_text(fence.content)
        elif language == "diff":
            apply_diff(fence.content)
        elif language == "python":
            self.run_python(fence)
        elif language == "sh":
            for command in fence.content.replace("\\\n", "").splitlines():
                self.unless_skipped(self.run_command, command, "(?s:.*)")
        elif language == "console":
            for command, shown in re.findall(r"(?m)^\$ (.*)\n((?:(?!\$ ).*\n)*)", fence.content):
                self.unless_skipped(self.run_command, command, pattern(shown, "numbers-vary" in options))

    def unless_skipped(self, step, *arguments):
        """A missing compiler costs one command. Without PyTorch the page ends, as later steps read what it wrote."""
        try:
            step(*arguments)
        except pytest.skip.Exception as skipped:
            self.skipped.add(skipped.msg)

    def run_python(self, fence):
        if re.search(r"(?m)^import torch", fence.content) and not os.environ.get("CI"):
            pytest.importorskip("torch")
        # The blank lines make a traceback point into the page.
        exec(compile("\n" * (fence.map[0] + 1) + fence.content, self.page, "exec"), self.names)

    def run_command(self, command, expected):
        if not RUNS_HERE.match(command):
            return
        if arch := re.search(r"ukd compile .*--device (gfx|sm_)", command):
            self.request.getfixturevalue("hiprtc" if arch[1] == "gfx" else "nvrtc")
        words = shlex.split(command, comments=True)[1:]
        arguments = [each for word in words for each in ("*" in word and sorted(map(str, Path().glob(word)))) or [word]]
        done = subprocess.run([sys.executable, "-m", "ingestor.cli", *arguments], capture_output=True, text=True)
        status = re.search(r"# exits with (\d+)", command)
        what_happened = f"{self.page.name}: {command}\n{done.stdout}{done.stderr}"
        assert done.returncode == (int(status[1]) if status else 0), what_happened
        assert re.fullmatch(expected, done.stdout) or re.fullmatch(expected, done.stderr + done.stdout), what_happened


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_samples_run_as_written(page, request, tmp_path, monkeypatch):
    shutil.copytree(REPOSITORY / "examples", tmp_path / "examples")
    monkeypatch.chdir(tmp_path)
    reader = Reader(page, request)
    for fence in fences(page):
        reader.follow(fence)
    if reader.skipped:
        pytest.skip(f"the rest of the page passed, but {'; '.join(sorted(reader.skipped))}")


@pytest.mark.parametrize(
    ("shown", "numbers_vary", "fits"),
    [
        ("took  1.5 us\nok\n", False, True),
        ("...\ntook...\n...\nok\n", False, True),
        ("took  1.5 us\n", False, False),
        ("took   2,000 us\nok\n", False, False),
        ("took   2,000 us\nok\n", True, True),
        ("took  1.5 ms\nok\n", True, False),
    ],
)
def test_only_dots_and_varying_numbers_are_wild(shown, numbers_vary, fits):
    assert bool(re.fullmatch(pattern(shown, numbers_vary), "took  1.5 us\nok\n")) == fits
