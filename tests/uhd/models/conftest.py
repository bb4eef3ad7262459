import json
import subprocess
from pathlib import Path

import pytest

SCHEMA = Path(__file__).with_name("models.fbs").read_text()


@pytest.fixture
def flatc(needs_flatc, tmp_path):
    """Turns a dict into a file's bytes, and bytes into a dict."""

    def convert(given, root="GbdtModel", identifier="HGBM"):
        (tmp_path / "schema.fbs").write_text(f'{SCHEMA}root_type {root}; file_identifier "{identifier}";')
        if isinstance(given, dict):
            (tmp_path / "model.json").write_text(json.dumps(given))
            subprocess.run(["flatc", "-b", "schema.fbs", "model.json"], cwd=tmp_path, check=True)
            return (tmp_path / "model.bin").read_bytes()
        (tmp_path / "model.bin").write_bytes(given)
        subprocess.run(["flatc", "-t", "--strict-json", "schema.fbs", "--", "model.bin"], cwd=tmp_path, check=True)
        return json.loads((tmp_path / "model.json").read_text())

    return convert
