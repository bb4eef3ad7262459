"""The built-in packs are read only as far as they are used, which must change nothing but the time."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from ingestor import Library
from ingestor.loading.packages import built_in_folder
from umd import DescriptorError, Graph

CONV = Graph.load(Path(__file__).parents[3] / "examples" / "conv_bias_relu.json")


def packs_of(library):
    return [pack for engine in library.engines for pack in engine.packs]


def parts_of(pack):
    def keys(defines):
        return {name: getattr(value, "key", value) for name, value in defines.items()}

    exprs = [*pack.clauses, *pack.lets.values(), *pack.dispatch.limits.tests]
    kernels = [
        (each.id, each.metadata, each.arch, {name: (code.path, keys(code.defines)) for name, code in each.code.items()})
        for each in pack.kernels
    ]
    return pack.name, [expr.key for expr in exprs], pack.cost, pack.knob_targets, keys(pack.defines), kernels


def test_they_have_no_fault_and_read_late_as_they_do_at_once():
    late, at_once = Library(), Library(built_in_folder())
    assert all(pack.is_known_sound for pack in packs_of(late))
    assert not any(pack.is_known_sound for pack in packs_of(at_once))
    assert not at_once.diagnostics
    assert not any(engine.arch_variants for engine in at_once.engines)
    assert list(map(parts_of, packs_of(late))) == list(map(parts_of, packs_of(at_once)))


def test_a_selection_reads_no_pack_for_another_op_arch_or_relaxation():
    library = Library(device="cpu")
    assert library.select(CONV).best
    read = {pack.name for pack in library.engine("ukd:conv_fwd").packs if "checker" in vars(pack)}
    assert "direct" in read
    assert not read & {"amd_matrix", "mma_tf32"}
    assert not any("defines" in vars(pack) for pack in packs_of(library))


def test_threads_that_read_a_pack_together_get_the_same_kernels():
    packs = packs_of(Library())
    with ThreadPoolExecutor(4) as pool:
        first, *others = pool.map(lambda _: [pack.kernels for pack in packs], range(4))
    assert all(other == first for other in others)


def test_a_damaged_one_is_an_error_that_names_its_file(tmp_path, monkeypatch):
    shutil.copytree(built_in_folder() / "relu", tmp_path / "relu")
    matcher = tmp_path / "relu" / "dense.umd.json"
    written = packs_of(Library(tmp_path, builtin=False))[0].matchers
    id = next(str(umd.descriptor.id) for umd in written if umd.place.document.file == str(matcher))
    matcher.write_text(json.dumps({"schema": "hipdnn.umd/v1", "id": id, "name": "dense", "criteria": "$nothing"}))
    monkeypatch.setattr("ingestor.library.built_in_folder", lambda: tmp_path)
    with pytest.raises(DescriptorError, match=r"dense\.umd\.json.*nothing"):
        _ = packs_of(Library())[0].clauses
