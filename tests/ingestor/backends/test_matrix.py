"""The imitation's matrix instructions put each element where AMD's own calculator does."""

import json
import re
from pathlib import Path

import numpy as np
import pytest

from ingestor.backends import DeviceError, find_device, find_target
from ingestor.backends.compiler import compile_source
from ingestor.recipe import Source
from tests.ingestor.backends.launching import run

SOURCE = Source(Path(__file__).with_name("matrix.hip"), "multiply")
NAMES = re.findall(r"RUN\(\d+, (\w+)", SOURCE.path.read_text())
ARCHS = {"CDNA2": "gfx90a", "CDNA3": "gfx942", "RDNA3": "gfx1100", "RDNA4": "gfx1201"}


def registers(matrix, table, element):
    """What each lane holds of a matrix, by a table of [lane][element] -> [row, column]."""
    values = matrix[tuple(np.moveaxis(np.array(table), 2, 0))].astype(np.float32)
    if element != "f32":
        values = values.astype(np.float16) if element == "f16" else (values.view(np.uint32) >> 16).astype(np.uint16)
    held = np.zeros((len(table), 64 // values.itemsize), values.dtype)
    held[:, : values.shape[1]] = values
    return held


def check(arch, name, layout):
    m, n, k, element = (layout[key] for key in ("m", "n", "k", "input"))
    a, b, c = (np.random.default_rng(i).integers(-99, 99, shape) for i, shape in enumerate([(m, k), (k, n), (m, n)]))
    operands = registers(a, layout["A"], element), registers(b, layout["B"], element), registers(c, layout["D"], "f32")
    *_, d = run(find_device(arch), SOURCE, np.int32([NAMES.index(name)]), *operands, block=(len(layout["D"]), 1, 1))
    np.testing.assert_array_equal(d, registers(a @ b + c, layout["D"], "f32"), f"{name} on {arch}")


def test_every_instruction_of_the_calculator(shared_data):
    layouts = json.loads((shared_data / "amd_matrix_layouts.json").read_text())["instructions"]
    assert len(layouts) == 10
    for name, layout in layouts.items():
        for family in layout["architectures"]:
            check(ARCHS[family], name.removeprefix("__builtin_amdgcn_"), layout)


@pytest.mark.parametrize("element", ["f16", "bf16"])
@pytest.mark.parametrize(("size", "k"), [(16, 32), (32, 16)])
def test_gfx950_has_eight_terms_in_a_lane(size, k, element):
    a = [[(lane % size, lane // size * 8 + e) for e in range(8)] for lane in range(64)]
    d = [[(e // 4 * 8 + lane // size * 4 + e % 4, lane % size) for e in range(size**2 // 64)] for lane in range(64)]
    layout = {"m": size, "n": size, "k": k, "input": element, "A": a, "B": np.flip(a, 2), "D": d}
    check("gfx950", f"mfma_f32_{size}x{size}x{k}_{element}", layout)


def test_gfx11_sums_into_every_other_half():
    a, b, c = np.random.default_rng(0).integers(-9, 9, (3, 16, 16))
    rows = [[(lane % 16, e) for e in range(16)] for lane in range(32)]
    d = [[(e // 2 * 2 + lane // 16, lane % 16) for e in range(16)] for lane in range(32)]
    operands = registers(a, rows, "f16"), registers(b, np.flip(rows, 2), "f16"), registers(c, d, "f16")
    which = np.int32([NAMES.index("wmma_f16_16x16x16_f16_w32")])
    *_, result = run(find_device("gfx1100"), SOURCE, which, *operands, block=(32, 1, 1))
    np.testing.assert_array_equal(result[:, 1::2], registers(a @ b + c, d, "f16")[:, 1::2])


@pytest.mark.parametrize(
    ("arch", "which", "lanes", "message"),
    [
        ("gfx1100", 10, 32, r"matrix.hip:29: on gfx11, lanes 16 to 31 must repeat .* thread \(16, 0, 0\)"),
        ("gfx942", 0, 32, "matrix.hip:15: only some lanes of the wave reach this matrix instruction"),
    ],
)
def test_a_misuse_is_an_error(arch, which, lanes, message):
    values = np.arange(64 * 16, dtype=np.float32)
    with pytest.raises(DeviceError, match=message):
        run(find_device(arch), SOURCE, np.int32([which]), values, values, values, block=(lanes, 1, 1))


@pytest.mark.parametrize("arch", ["gfx942", "gfx1201"])
def test_the_real_compiler_takes_the_same_calls(hiprtc, arch):
    assert compile_source(SOURCE, find_target(arch)).registers > 16
