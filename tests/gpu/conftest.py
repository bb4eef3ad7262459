import pytest

from ingestor.backends import list_devices


@pytest.fixture(scope="session")
def gpu():
    best = list_devices()[0]
    if best.name == "cpu":
        pytest.skip("there is no GPU")
    return best
