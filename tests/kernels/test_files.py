from ingestor.backends.built_in import built_in_files
from tests.conftest import REPOSITORY


def test_every_built_in_file_is_found_by_its_name_alone():
    files = [path for suffix in ("h", "hip") for path in (REPOSITORY / "kernels").rglob(f"*.{suffix}")]
    assert sorted(built_in_files().values()) == sorted(files)
