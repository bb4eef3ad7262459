"""`ukd verify` and `ukd run` on the imitation of a named target."""

import shlex
from pathlib import Path

import pytest

from tests.ingestor.verify.engines import starter
from tests.ingestor.verify.test_commands import report_of
from umd import GraphBuilder

STORE = "    if (i < count) y[i]"


@pytest.fixture
def verify(ukd, tmp_path, monkeypatch):
    """Verifies the starter with some lines before its store. Gives the exit status and what was printed."""
    monkeypatch.chdir(tmp_path)

    def run(device, lines, *options):
        starter(Path("mine"), ("const ukd::i64 i", "ukd::i64 i"), (STORE, f"{lines}\n{STORE}"))
        return ukd("verify", "mine", "--no-builtin", "--device", device, "--effort", 0.001, "-j", 1, *options)

    return run


def test_a_shuffle_that_assumes_32_lanes_fails_only_on_a_wave_of_64(verify):
    shuffle = "i = __shfl(i, 0) + threadIdx.x % 32;"
    status, printed = verify("gfx942", shuffle)
    assert (status, "FAILED (unwritten)" in printed) == (1, True), printed
    status, printed = verify("gfx1100", shuffle)
    assert status == 0, printed
    assert "runs on the CPU's imitation of gfx1100\n" in printed


def test_a_race_that_changes_no_result_fails_and_can_be_repeated(verify, ukd):
    status, printed = verify("cpu", "volatile __shared__ int s[64];\ns[threadIdx.x] = 1;\ni += 0 * s[0];", "--json")
    (failure,) = report_of(printed)["failures"]
    assert (status, failure["status"]) == (1, "race")
    assert "writes it at starter.hip:8" in failure["problem"]
    assert "reads it at starter.hip:9" in failure["problem"]
    assert failure["problem"] in ukd(*shlex.split(failure["command"])[1:])[1]


def test_what_the_real_compiler_refuses_fails(hiprtc, verify):
    status, printed = verify("gfx942", "#ifdef UKD_HIP\n#error only here\n#endif")
    assert status == 1
    assert "does not compile for gfx942" in printed


def test_scratch_memory_is_reported(hiprtc, verify):
    status, printed = verify("gfx942", "volatile int own[300]; own[i % 300] = 0; i += own[i % 300];", "--json")
    report = report_of(printed)
    assert (status, report["imitation"], report["not_compiled"]) == (0, True, None)
    assert report["packs"][0]["scratch_bytes"]["starter[dtype=FLOAT,block_size=64]"] >= 1200


def test_run_gives_no_time_and_says_when_the_real_compiler_was_not_asked(ukd, tmp_path):
    builder = GraphBuilder()
    builder.output(builder.relu(builder.tensor("x", (4,))))
    builder.build().save(tmp_path / "relu.json")
    status, printed = ukd("run", tmp_path / "relu.json", "--device", "gfx99f")
    assert status == 0
    assert "device  the CPU's imitation of gfx99f\nsource  not compiled for a real gfx99f: " in printed
    assert "\ntime" not in printed
