import pytest

from tests.ingestor.authoring import Authored


@pytest.fixture
def engine(tmp_path):
    return Authored(tmp_path / "engine")
