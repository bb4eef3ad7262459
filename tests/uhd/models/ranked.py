"""An engine of three kernels, to which a test adds heuristics."""

from ingestor.checking import check
from tests.ingestor.authoring import Authored, negation
from tests.uhd.models.writing import stump, tree_file
from uhd.models.format import features_hash

STATIC = ["b64", "b128", "b256"]
BLOCK = ["$kernel.block"]
BIGGEST_FIRST = [stump(0, 64, 0, 1), stump(0, 128, 0, 1)]


class Ranked(Authored):
    def __init__(self, folder, name="test:neg"):
        super().__init__(folder, name)
        self.kernels[:] = [self.kernel(f"b{block}", block=block) | {"priority": -block} for block in (64, 128, 256)]
        folder.mkdir()

    def rank_by(self, adapter, body, role="sort_kernel_catalog", arch="default", **members):
        uhd = self.add("uhd", f"uhd{len(self.extra)}", adapter=adapter, **{adapter: body}, **members)
        self.ued.setdefault(role, {}).setdefault(arch, []).append(uhd["id"])
        return uhd

    def rank_by_file(self, adapter, signature, write, encoding=None, **members):
        contract = features_hash(signature, encoding or {})
        (self.folder / "model.bin").write_bytes(write(len(signature), contract))
        members |= {"features_signature": signature, "features_hash": contract, "categorical_encoding": encoding or {}}
        return self.rank_by(adapter, {"artifact": "model.bin"}, **members)

    def rank_by_trees(self, trees=BIGGEST_FIRST, signature=BLOCK, more=(), **members):
        return self.rank_by_file("tree_data", signature, lambda *header: tree_file(trees, *header, more), **members)

    def scores(self, graph=None, **options):
        return [(each.kernel, each.score) for each in self.library(**options).select(graph or negation()).candidates]

    def faults(self):
        return [f"{fault.severity}: {fault.message}" for fault in check([self.write()], builtin=False)[0]]
