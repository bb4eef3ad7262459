"""The kernels for AMD's matrix cores: run on the imitation of each target, and compiled with the real HIPRTC."""

import re
from collections import Counter, defaultdict
from functools import cache
from itertools import product

import numpy as np
import pytest

from ingestor import Library
from ingestor.backends import CompileError, find_device, find_target
from ingestor.runtime.launches import compile_launch
from tests.conftest import EXHAUSTIVE
from tests.kernels.conv.cases import CASES, LAST, SAME, Case, assert_right, kernel_ids

LIBRARY = Library()
INSTRUCTIONS = {
    ("gfx90a", "FLOAT"): "v_mfma_f32_16x16x4f32",
    # The half instruction of this arch would flush subnormal inputs.
    ("gfx90a", "HALF"): "v_mfma_f32_16x16x4f32",
    ("gfx90a", "BFLOAT16"): "v_mfma_f32_16x16x16bf16_1k",
    ("gfx942", "FLOAT"): "v_mfma_f32_16x16x4_f32",
    ("gfx942", "HALF"): "v_mfma_f32_16x16x16_f16",
    ("gfx942", "BFLOAT16"): "v_mfma_f32_16x16x16_bf16",
    ("gfx950", "FLOAT"): "v_mfma_f32_16x16x4_f32",
    ("gfx950", "HALF"): "v_mfma_f32_16x16x32_f16",
    ("gfx950", "BFLOAT16"): "v_mfma_f32_16x16x32_bf16",
    ("gfx1100", "HALF"): "v_wmma_f32_16x16x16_f16",
    ("gfx1100", "BFLOAT16"): "v_wmma_f32_16x16x16_bf16",
    ("gfx1201", "HALF"): "v_wmma_f32_16x16x16_f16",
    ("gfx1201", "BFLOAT16"): "v_wmma_f32_16x16x16_bf16",
}
ONE_FOR_EACH_ARCH = [
    ("gfx90a", "HALF"),
    ("gfx942", "FLOAT"),
    ("gfx950", "HALF"),
    ("gfx1100", "HALF"),
    ("gfx1201", "HALF"),
]


def matrix_kernels(case, arch):
    candidates = LIBRARY.select(case.graph(), arch).candidates
    return [each for each in candidates if each.metadata["family"] in ("mfma", "wmma")]


@cache
def trials():
    """The candidates to run, by arch and type. Each kernel has a turn, where the fewest others have had theirs."""
    offers = defaultdict(list)
    for (arch, dtype), (name, case) in product(INSTRUCTIONS, CASES.items()):
        for candidate in matrix_kernels(case, arch) if case.dtype == dtype else ():
            offers[candidate.id].append(((arch, dtype), name, candidate))
    chosen, turns = {key: [] for key in INSTRUCTIONS}, Counter()
    for own in offers.values():
        for key, name, candidate in own if EXHAUSTIVE else [min(own, key=lambda o: (turns[o[0]], turns[o[1]]))]:
            chosen[key].append(candidate)
            turns.update([key, name])
    return chosen


def compiled(candidate, arch):
    """`compile_launch` also checks the shared memory against the target's."""
    try:
        return compile_launch(candidate.recipe().launches[0], find_target(arch))
    except CompileError as error:
        if "does not know" in str(error):
            pytest.skip(f"this HIPRTC is older than {arch}")
        raise


def order_of(names):
    """A letter for each load from global memory, matrix instruction and write to shared memory."""
    letters = {"global_load": "L", "v_mfma": "M", "v_wmma": "M", "ds_write": "W", "ds_store": "W"}
    return "".join(letter for name in names for prefix, letter in letters.items() if name.startswith(prefix))


def test_every_kernel_and_every_instruction_has_a_turn():
    assert {each.id for own in trials().values() for each in own} == kernel_ids(LIBRARY, {"mfma", "wmma"})
    assert all(trials().values())


@pytest.mark.parametrize(("arch", "dtype"), INSTRUCTIONS)
def test_kernels_are_right(arch, dtype):
    for candidate in trials()[arch, dtype]:
        assert_right(candidate, find_device(arch))


@pytest.mark.parametrize("name", ["3x3", "1x1", "half to float"] if EXHAUSTIVE else ["1x1"])
def test_gemm_is_right_with_amd_s_way_of_loading(name):
    candidates = LIBRARY.select(CASES[name].graph(), "gfx1100", {"family": "gemm"}).candidates
    for candidate in candidates if EXHAUSTIVE else candidates[:1]:
        assert_right(candidate, find_device("gfx1100"))


@pytest.mark.usefixtures("hiprtc")
@pytest.mark.parametrize("name", ["groups of 4", "groups of 24", "stem to last"])
def test_patches_feed_mfma(name):
    candidate = LIBRARY.select(CASES[name].graph(), "gfx942", {"family": "patch"}).best
    assert_right(candidate, find_device("gfx942"))
    assert compiled(candidate, "gfx942").scratch_bytes == 0


def test_floats_keep_every_bit():
    case = Case((1, 32, 4, 4), (32, 32, 1, 1), bias=None, relu=None)
    x = np.random.default_rng(0).random(case.x, np.float32)
    inputs = {0: x, 1: np.eye(32, dtype=np.float32).reshape(case.w)}
    np.testing.assert_array_equal(
        assert_right(matrix_kernels(case, "gfx942")[0], find_device("gfx942"), inputs=inputs), x
    )


@pytest.mark.usefixtures("hiprtc")
@pytest.mark.parametrize(("arch", "dtype"), INSTRUCTIONS if EXHAUSTIVE else ONE_FOR_EACH_ARCH)
def test_the_main_loop_multiplies_matrices_while_wide_loads_are_under_way(arch, dtype):
    from tests.kernels.conv.disassembly import loops

    kernels = matrix_kernels(Case((8, 256, 14, 14), (128, 256, 3, 3), dtype, LAST, conv=SAME), arch)
    largest = max(kernels, key=lambda each: each.metadata["part_m"] * each.metadata["part_n"])
    for candidate in kernels if EXHAUSTIVE else [largest]:
        binary = compiled(candidate, arch)
        assert binary.scratch_bytes == 0, candidate
        # Not every backward branch closes a loop, so the main loop is the shortest span that does a whole step.
        spans = ([line.split()[0] for line in loop] for loop in loops(binary.code, arch))
        main = min((span for span in spans if set(order_of(span)) == set("LMW")), key=len)
        assert INSTRUCTIONS[arch, dtype] in main, candidate
        accesses = {name for name in main if re.match(r"(global|flat|buffer|scratch|ds)_(load|store|read|write)", name)}
        assert {re.search("128|x4", name) is not None for name in accesses} == {True}, (candidate, accesses)
        assert not [name for name in main if "accvgpr" in name], candidate
        # The loads come together, and before the products. The loop's code may start anywhere in a step.
        order = order_of(main)
        assert re.fullmatch("L*[MW]+L*|[MW]*L+[MW]*", order) and "LW" not in order * 2, (candidate, order)


@pytest.mark.usefixtures("hiprtc")
@pytest.mark.parametrize(("arch", "dtype"), INSTRUCTIONS if EXHAUSTIVE else [("gfx1100", "HALF")])
def test_gathers_do_not_spill(arch, dtype):
    """Reading x and w an element at a time takes the most registers."""
    kernels = matrix_kernels(Case((8, 250, 13, 13), (130, 250, 3, 3), dtype, conv=SAME, alignment=4), arch)
    largest = max(kernels, key=lambda each: each.metadata["tile_m"] * each.metadata["tile_n"] * each.metadata["tile_k"])
    for candidate in kernels if EXHAUSTIVE else [largest]:
        assert compiled(candidate, arch).scratch_bytes == 0, candidate
