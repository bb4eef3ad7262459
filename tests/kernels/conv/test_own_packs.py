"""A pack that mixes its own parts with the built-in convolution's is told what to change where they disagree."""

import json
from uuid import uuid4

import pytest

from ingestor import Library
from ingestor.checking import check
from tests.ingestor.authoring import pointer
from tests.kernels.conv.tails import LIBRARY, with_tail
from umd.files.errors import UkdError

GRAPH = with_tail(lambda builder, y: builder.add(y, builder.tensor("bias", (16, 1, 1))))
ENGINE = LIBRARY.engine("ukd:conv_fwd")
DIRECT = next(pack for pack in ENGINE.packs if pack.name == "direct")
MATCHERS = [str(umd.descriptor.id) for umd in DIRECT.matchers]
LETS = {"tiles": 1, "splits": 1, "threads": 64, "shared_bytes": 0}


def write(folder, kind, **keys):
    descriptor = {"schema": f"hipdnn.{kind}/v1", "id": str(uuid4()), "name": "own"} | keys
    (folder / f"own.{kind}.json").write_text(json.dumps(descriptor))
    return descriptor["id"]


def write_pack(folder, source_file="conv_direct.hip", **changes):
    source = {"kind": "embedded_source", "source_file": source_file, "entry_point": "conv_direct"}
    kernel = {"id": str(uuid4()), "name": "own", "kernel_source": source, "metadata": {"family": "own"}}
    parts = {"engine": str(ENGINE.ued.descriptor.id), "matchers": MATCHERS, "dispatch": str(DIRECT.udd.descriptor.id)}
    keys = parts | {"let": LETS, "defines": {"BLOCK_SIZE": 64}, "kernelDescriptors": [kernel]}
    write(folder, "kdp", **keys | changes)


def plan(folder):
    return Library(folder).plan(GRAPH, device="cpu", knobs={"family": "own"})


def test_a_udd_that_passes_a_bias_to_a_built_in_kernel(tmp_path):
    arguments = list(map(pointer, ["x", "w", "bias", "y"]))
    write_pack(tmp_path, dispatch=write(tmp_path, "udd", grid={"x": 1}, block={"x": 64}, args_signature=arguments))
    with pytest.raises(UkdError, match='"kind": "tail"} in place of any bias'):
        plan(tmp_path)


def test_a_kernel_that_takes_a_bias_from_a_built_in_udd(tmp_path):
    (tmp_path / "kernels").mkdir()
    source = 'extern "C" __global__ void conv_direct(const float* x, const float* w, const float* bias, float* y) {}'
    (tmp_path / "kernels" / "own.hip").write_text(source)
    write_pack(tmp_path, "own.hip")
    with pytest.raises(UkdError, match="take a `ukd::Tail`"):
        plan(tmp_path)


def test_a_matcher_that_gives_the_relu_the_result_of_the_tail(tmp_path):
    relu = {"kind": "op", "id": "relu", "op": "pointwise", "operands": {"in_0": "$biased"}, "results": {"out_0": "$y"}}
    write_pack(tmp_path, matchers=[*MATCHERS, write(tmp_path, "umd", nodes=[relu], criteria=True)])
    (fault,), _ = check([tmp_path])
    assert fault.file.endswith("own.umd.json") and "the value before the tail is $activated" in fault.message


def test_check_shows_an_error_that_the_pack_causes_in_a_built_in_file(tmp_path):
    write_pack(tmp_path, let={name: value for name, value in LETS.items() if name != "threads"})
    (fault,), _ = check([tmp_path])
    assert fault.file == DIRECT.udd.place.document.file and '$let has no name "threads"' in fault.message
