import pytest

from ingestor import natives
from tests.ingestor.authoring import Authored


@pytest.fixture
def engine(tmp_path):
    return Authored(tmp_path / "engine")


@pytest.fixture(autouse=True)
def no_registered_symbols(monkeypatch):
    monkeypatch.setattr(natives, "_registered", {})
