"""Exports a library, and builds the project as its users do."""

import subprocess
from pathlib import Path

from ingestor.export import project

HERE = Path(__file__).parent


def export(library, folder):
    project.export(library.engines, folder)
    return folder


def run(*command, **options):
    child = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, **options)
    assert child.returncode == 0, child.stdout
    return child.stdout


def build_plugin(project, **settings):
    """`settings` are CMake's variables."""
    run("cmake", "-S", project, "-B", project / "build", *(f"-D{name}={value}" for name, value in settings.items()))
    run("cmake", "--build", project / "build", "--parallel", "2", "--target", "ukd_plugin")
    return project / "build" / "libukd_engines.so"


def build_stand_in(name, folder, *flags):
    """A shared library from one of the C++ files here."""
    library = folder / f"lib{name}.so"
    shared = "-std=c++17", "-shared", "-fPIC", f"-Wl,-soname,{library.name}"
    run("c++", *shared, HERE / f"{name}.cpp", "-o", library, *flags)
    return library
