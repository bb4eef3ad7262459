"""Small engines with a fault planted in the kernel, or a clause left out of the matcher."""

import json
from pathlib import Path

from ingestor import Library
from ingestor.verify import Options, verify
from tests.ingestor.authoring import Authored, pointer, scalar
from umd.files import jsonc

STARTER = Path(__file__).parents[3] / "ingestor" / "starter"

MATMUL = """
extern "C" __global__ void negate(const float* a, const float* b, float* c, int m, int n, int k) {
    const int row = blockIdx.y, column = blockIdx.x * blockDim.x + threadIdx.x;
    float sum = 0;
    for (int start = 0; start < k; start += 16)
        for (int i = start; i < start + 16; ++i) sum += column < n ? a[row * k + i] * b[i * n + column] : 0;
    if (column < n) c[row * n + column] = sum;
}
"""
# The clauses that keep malformed graphs from the matmul.
CONSISTENT = [{"==": ["$b.k", "$a.k"]}, {"==": ["$c.dims", ["$a.m", "$b.n"]]}]


def starter(folder, *edits, without=None):
    """What `ukd new` writes, with one kernel. Each edit is a pair of old and new text in its source."""
    folder.mkdir(exist_ok=True)
    for file in STARTER.glob("starter.*"):
        (folder / file.name).write_bytes(file.read_bytes())
    source = (STARTER / "starter.hip").read_text()
    for old, new in edits:
        assert old in source
        source = source.replace(old, new)
    (folder / "starter.hip").write_text(source)
    pack, matcher = (jsonc.parse((STARTER / f"starter.{kind}.json").read_bytes()) for kind in ("kdp", "umd"))
    pack["kernelDescriptors"][0]["variants"] = {"dtype": ["FLOAT"], "block_size": [64]}
    if without:
        matcher["criteria"]["and"].remove(without)
    (folder / "starter.kdp.json").write_text(json.dumps(pack))
    (folder / "starter.umd.json").write_text(json.dumps(matcher))
    return folder


def numbered(folder, numbers, clause, *edits):
    """The starter, with one binary and a kernel for each value of a field `n`, which `clause` reads."""
    starter(folder, *edits)
    files = [folder / f"starter.{kind}.json" for kind in ("kmd", "kdp", "umd")]
    fields, pack, matcher = documents = [jsonc.parse(file.read_bytes()) for file in files]
    fields["fields"].insert(0, {"name": "n", "type": "int"})
    pack["kernelDescriptors"][0]["variants"]["n"] = list(numbers)
    matcher["criteria"]["and"].append(clause)
    for file, document in zip(files, documents, strict=True):
        file.write_text(json.dumps(document))
    return folder


def engine_of(folder, op, operands, results, clauses, source):
    """One float kernel, for tensors that are named for their edges."""
    engine = Authored(folder)
    engine.umd["nodes"] = [{"kind": "op", "id": "node", "op": op, "operands": operands, "results": results}]
    tensors = [variable.rstrip("?") for variable in (operands | results).values()]
    engine.clauses[1:] = [*({"==": [f"{tensor}.dtype", "$kernel.dtype"]} for tensor in tensors), *clauses]
    engine.udd["args_signature"] = [pointer(tensor[1:]) for tensor in tensors]
    engine.source = source
    del engine.kernels[1:]
    return engine


def matmul(folder, *clauses):
    """Its kernel needs k to be a multiple of 16."""
    shapes = [{"shape": [f"${tensor}", list(axes)]} for tensor, axes in (("a", "mk"), ("b", "kn"), ("c", "mn"))]
    dense = [{"has_layout": [f"${tensor}", "contiguous"]} for tensor in "abc"]
    engine = engine_of(folder, "matmul", {"a": "$a", "b": "$b"}, {"c": "$c"}, [*shapes, *dense, *clauses], MATMUL)
    engine.udd["grid"] = {"x": {"ceil_div": ["$c.n", "$kernel.block"]}, "y": "$c.m"}
    engine.udd["args_signature"] += [scalar(size[-1], "i32", size) for size in ("$a.m", "$b.n", "$a.k")]
    return engine


def verified(folder, timeout=None, **options):
    """The report on the folder's only pack."""
    library = Library(folder, builtin=False, device="cpu")
    assert not library.diagnostics
    (pack,) = verify(library, Options(**{"effort": 0.1} | options), jobs=1, timeout=timeout, clauses=False).packs
    return pack
