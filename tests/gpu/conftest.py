import os

import pytest

from ingestor.backends import find_device, list_devices


@pytest.fixture(scope="session")
def gpu():
    """The best GPU. One that `UKD_TEST_DEVICE` names must be there."""
    if name := os.environ.get("UKD_TEST_DEVICE"):
        return find_device(name)
    best = list_devices()[0]
    if best.name == "cpu":
        pytest.skip("there is no GPU")
    return best


@pytest.fixture
def device(gpu):
    return gpu
