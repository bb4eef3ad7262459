"""Running the Python files in which users register references and native symbols."""

from collections.abc import Sequence
from pathlib import Path
from runpy import run_path

from umd.files.errors import UkdError


def run_imports(files: Sequence[Path]) -> None:
    for file in files:
        try:
            run_path(str(file))
        except Exception as error:
            raise UkdError(f"{file}: cannot be imported: {type(error).__name__}: {error}") from error
