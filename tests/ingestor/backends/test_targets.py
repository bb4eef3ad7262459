"""Finding targets and devices by name."""

import json
import pickle

import pytest

from ingestor.backends import DeviceError, find_device, find_target, list_devices
from ingestor.backends.targets import arch_runs


def test_a_named_target_has_published_figures():
    amd, nvidia = find_target("gfx942:sramecc+:xnack-"), find_target("sm_90")
    assert (amd.backend, amd.cu_count, amd.warp_size, amd.max_grid_threads) == ("hip", 304, 64, 2**32 - 1)
    assert (nvidia.backend, nvidia.lds_size, nvidia.max_grid_y) == ("cuda", 232448, 65535)
    assert amd.peak_memory_bandwidth == pytest.approx(5.3e12, rel=0.01)
    assert (amd.pci_chip_id, nvidia.pci_chip_id, find_target("gfx1030").pci_chip_id) == (0x74A1, 0x2330, None)
    assert {pickle.loads(pickle.dumps(amd))} == {amd}


@pytest.mark.parametrize(
    ("arch", "float_tflops", "matrix_tflops"),
    [
        ("gfx908", 23.1, 184.6),
        ("gfx90a", 45.3, 181),
        ("gfx942", 163.4, 1307),
        ("gfx950", 157.3, 2517),
        ("gfx1100", 61.4, 123),
        ("gfx1201", 48.7, 195),
    ],
)
def test_the_rates_of_a_product_s_units_add_up_to_its_data_sheet_s(arch, float_tflops, matrix_tflops):
    target = find_target(arch)
    totals = [rate * target.cu_count / 1e12 for rate in (target.cu_flops, target.cu_matrix_flops)]
    assert totals == pytest.approx([float_tflops, matrix_tflops], rel=0.005)


def test_a_radeon_s_compute_units_are_counted_as_hip_counts_them():
    assert find_target("gfx1100").cu_count == 96 // 2


def test_an_arch_outside_the_table_has_limits_and_unknown_figures():
    target = find_target("gfx1103")
    assert (target.warp_size, target.lds_size, target.cu_count) == (32, 65536, None)


def test_the_default_comes_from_the_environment(monkeypatch):
    assert find_device() is find_device("cpu") is list_devices()[-1]
    monkeypatch.setenv("UKD_DEVICE", "sm_80")
    assert find_target().arch == "sm_80"
    monkeypatch.delenv("UKD_DEVICE")
    assert find_device() is list_devices()[0]


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("sm90", 'did you mean "sm_90"'),
        ("gfx942 -O0", "is not cpu, hip"),
        ("cuda:-1", "is not cpu, hip"),
        ("cuda:99", "cuda"),
        ("hip:99", "hip"),
    ],
)
def test_a_name_that_is_no_device_gives_one_line(name, message):
    with pytest.raises(DeviceError, match=f"^.*{message}.*$"):
        find_device(name)


@pytest.mark.parametrize(
    ("built_for", "arch", "runs"),
    [
        ("gfx942", "gfx942:sramecc+:xnack-", True),
        ("gfx942:xnack-", "gfx942", True),
        ("gfx942:xnack+", "gfx942:sramecc+:xnack-", False),
        ("gfx90a", "gfx942", False),
        ("gfx11-generic", "gfx1151", True),
        ("gfx11-generic", "gfx1201", False),
        ("gfx12-generic", "gfx1201", True),
        ("gfx12-generic", "gfx1250", False),
        ("gfx9-generic", "gfx942", False),
        ("gfx9-generic:xnack-", "gfx90c", True),
        ("gfx9-4-generic", "gfx950", True),
    ],
)
def test_which_code_runs_on_which_arch(built_for, arch, runs):
    assert arch_runs(built_for, arch) == runs


def test_ukd_devices_lists_what_runs_and_why_the_rest_does_not(ukd):
    status, printed = ukd("devices", "--json")
    report = json.loads(printed)
    assert (status, report["default"], report["devices"][-1]["arch"]) == (0, "cpu", "cpu")
    assert {device["backend"] for device in report["devices"]} | report["unavailable"].keys() == {"cpu", "cuda", "hip"}
    assert "MI300X" in ukd("devices")[1]
