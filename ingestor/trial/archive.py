"""A graph's arrays in an .npz file: keyed by uid, in logical shape."""

import io
import zipfile
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from ingestor.reference.evaluation import Array
from ingestor.trial.problem import MAX_ELEMENTS, label, supplied
from umd.files.diagnostics import quoted
from umd.files.disk import write_atomically
from umd.files.errors import UkdError, did_you_mean
from umd.graph import Graph, Tensor

_WIDEST_ELEMENT_BYTES = 16
_MOST_HEADER_BYTES = 1 << 16


def read_inputs(path: Path, graph: Graph) -> dict[int, Array]:
    """Reads the inputs by uid. Tensor names serve as keys too, and arrays for the outputs are passed over."""
    if path.exists() and not path.is_file():  # zipfile reads to the end, and a device may have none
        raise UkdError(f"{path}: not a regular file, as an .npz must be")
    with path.open("rb") as file:
        try:
            return _read(zipfile.ZipFile(file), graph)
        except UkdError as error:
            raise UkdError(f"{path}: {error}") from None
        except Exception as error:  # zipfile, its codecs and NumPy's header parser raise a dozen kinds
            raise UkdError(f"{path}: not an .npz file of numbers, as numpy.savez writes: {error}") from None


def write_outputs(path: Path, outputs: Mapping[int, Array]) -> None:
    """Writes the outputs by uid. The format has no bfloat16 or 8-bit floats, so those become float32."""
    buffer = io.BytesIO()
    arrays = {
        str(uid): array.astype(array.dtype if array.dtype.type.__module__ == "numpy" else np.float32, order="C")
        for uid, array in outputs.items()
    }
    np.savez(buffer, **arrays)  # type: ignore[arg-type]
    write_atomically(path, buffer.getvalue())


def _read(archive: zipfile.ZipFile, graph: Graph) -> dict[int, Array]:
    inputs: dict[int, Array] = {}
    for member in archive.infolist():
        tensor = _named(member.filename.removesuffix(".npy"), graph)
        if tensor in graph.outputs:
            continue
        if member.file_size > min(tensor.numel, MAX_ELEMENTS) * _WIDEST_ELEMENT_BYTES + _MOST_HEADER_BYTES:
            raise UkdError(f"{label(tensor)} has dims {list(tensor.dims)}, but its array is far larger")
        # Reading to the end is what makes zipfile test the checksum.
        array = np.lib.format.read_array(io.BytesIO(archive.read(member)), allow_pickle=False)
        flat, first = supplied(tensor, array), inputs.setdefault(tensor.uid, array)
        if first is not array and supplied(tensor, first).tobytes() != flat.tobytes():
            raise UkdError(f"{label(tensor)} is given twice, with different values")
    return inputs


def _named(key: str, graph: Graph) -> Tensor:
    tensors = (*graph.inputs, *graph.outputs)
    found = [x for x in tensors if str(x.uid) == key] or [x for x in tensors if x.name == key]
    if len(found) > 1:
        raise UkdError(f"several tensors are named {quoted(key)}; key each by its uid")
    if not found:
        known = ", ".join(tensor.label for tensor in graph.inputs[:10])
        hint = did_you_mean(key, (tensor.name for tensor in graph.inputs)) or f"; the graph takes {known}"
        raise UkdError(f"{quoted(key)} is not the uid or the name of an input{hint}")
    return found[0]
