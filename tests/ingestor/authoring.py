"""A small engine as plain dicts, which a test bends and then writes to a folder."""

import json
from uuid import NAMESPACE_OID, uuid5

from ingestor import Library
from umd import GraphBuilder

SOURCE = """
extern "C" __global__ void negate(const float* x, float* y, int count) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < count) y[i] = -x[i];
}
"""
NODE = {"kind": "op", "id": "neg", "op": "pointwise", "operands": {"in_0": "$x"}, "results": {"out_0": "$y"}}


def uid(name):
    return str(uuid5(NAMESPACE_OID, name))


def pointer(name):
    return {"name": name, "kind": "pointer", "source": {"from": "tensor", "ref": f"${name}"}}


def scalar(name, type, expr, **more):
    return {"name": name, "kind": "scalar", "type": type, "source": {"from": "expr", "expr": expr}, **more}


def negation(dims=(4, 6), dtype="FLOAT", operation="NEG", y_strides=None, **tensor):
    builder = GraphBuilder("negation", dtype=dtype)
    builder.output(builder.pointwise(operation, builder.tensor("x", dims, **tensor)), "y", strides=y_strides)
    return builder.build()


class Authored:
    def __init__(self, folder, name="test:neg"):
        self.folder, self.name, self.extra, self.source = folder, name, {}, SOURCE
        fields = [{"name": "dtype", "type": "string", "default_value": "FLOAT"}, {"name": "block", "type": "int"}]
        self.kmd = self.descriptor("kmd", fields=fields)
        self.ued = self.descriptor("ued", metadata=self.kmd["id"], knobs=["block"]) | {"name": name}
        self.clauses = [
            {"==": ["$graph.node_count", 1]},
            {"==": ["$neg.operation", "NEG"]},
            {"==": ["$x.dtype", "$kernel.dtype"]},
        ]
        self.umd = self.descriptor("umd", nodes=[NODE], criteria={"and": self.clauses})
        self.udd = self.descriptor(
            "udd",
            grid={"x": {"ceil_div": ["$y.numel", "$kernel.block"]}},
            block={"x": "$kernel.block"},
            args_signature=[pointer("x"), pointer("y"), scalar("count", "i32", "$y.numel")],
        )
        self.kernels = [self.kernel("b64", block=64) | {"priority": 1}, self.kernel("b256", block=256)]
        self.kdp = self.descriptor(
            "kdp",
            engine=self.ued["id"],
            dispatch=self.udd["id"],
            matchers=[self.umd["id"]],
            kernelDescriptors=self.kernels,
        )

    def descriptor(self, kind, label="", **members):
        return {"schema": f"hipdnn.{kind}/v1", "id": uid(self.name + kind + label), "name": label or kind, **members}

    def kernel(self, name, **metadata):
        source = {"kind": "hip", "source": "neg.hip", "entry": "negate"}
        return {"id": uid(self.name + name), "name": name, "kernel_source": source, "metadata": metadata}

    def add(self, kind, label, **members):
        self.extra[f"{label}.{kind}.json"] = self.descriptor(kind, label, **members)
        return self.extra[f"{label}.{kind}.json"]

    def add_pack(self, label, *kernels, **members):
        joins = {key: self.kdp[key] for key in ("engine", "dispatch", "matchers")}
        return self.add("kdp", label, **joins | members, kernelDescriptors=list(kernels))

    def write(self):
        self.folder.mkdir(parents=True, exist_ok=True)
        own = {f"neg.{kind}.json": getattr(self, kind) for kind in ("ued", "kmd", "umd", "udd", "kdp")}
        for name, members in (own | self.extra).items():
            (self.folder / name).write_text(json.dumps(members, indent=1))
        (self.folder / "neg.hip").write_text(self.source)
        return self.folder

    def library(self, **options):
        return Library(self.write(), builtin=False, **options)

    def selected(self, graph=None, **options):
        return names(self.library().select(graph or negation(), **options))

    def errors(self):
        return [fault.message for fault in self.library().diagnostics if fault.severity == "error"]

    def reasons(self, graph=None, **options):
        library = self.library()
        assert not library.diagnostics
        return "\n".join(each.reason for each in library.select(graph or negation(), **options).declined)


def names(selection):
    return [candidate.kernel for candidate in selection.candidates]
