"""The adapters that read a file: loading each, and scoring rows of features with it."""

import ctypes
import hashlib
from collections.abc import Callable, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from uhd.errors import MissingModel, ModelError
from uhd.models.features import Features, Row
from uhd.models.forest import Floats, Forest, Scorer, Words
from uhd.models.format import CustomLibrary, Uhd
from uhd.models.linear_model import LinearModel
from uhd.models.mlp_model import MlpModel
from uhd.models.table_model import TableModel
from uhd.models.tree_model import TreeModel
from umd.expr import Binding, Metadata
from umd.files.diagnostics import quoted
from umd.files.errors import install_hint

MOST_MODEL_BYTES = 256 << 20

_READERS: dict[str, Any] = {"tree_data": TreeModel, "linear_data": LinearModel, "mlp_data": MlpModel}


class Model:
    """Scores whole rows. `for_kernels` gives one pack's scorer, and `scores` joins what the scorers give."""

    # Whether a pack's scorer gives scores, and not rows of features.
    scores_each_pack = False

    def __init__(self, predict: Callable[[Floats], Floats]) -> None:
        self._predict = predict

    def for_kernels(self, features: Features, kernels: Sequence[Metadata]) -> Callable[[Binding], list[Any]]:
        return lambda binding: features.every.rows(binding, kernels)

    def scores(self, items: list[Any]) -> tuple[list[float], list[bool] | None]:
        """The scores, and which candidates rank ahead of the others whatever their scores, if any do."""
        scores = self._predict(_matrix(items))
        if np.isnan(scores).any():
            raise ModelError("the model gave a score that is not a number")
        return scores.tolist(), None


class _LookUp(Model):
    """A key that the table lacks has the worst score there is, which is no score to a caller."""

    def scores(self, items: list[Any]) -> tuple[list[float], None]:
        scores = self._predict(_matrix(items))
        if np.isinf(scores).all():
            raise ModelError("the table has no entry for any of the candidates")
        return scores.tolist(), None


class _Trees(Model):
    scores_each_pack = True

    def __init__(self, forest: Forest) -> None:
        self._forest = forest
        # The binding that was scored last, the keys of its features, and its leaves. The next pack may have the same.
        self._last: tuple[Binding, object, Words] = [], None, forest.all_leaves

    def for_kernels(self, features: Features, kernels: Sequence[Metadata]) -> Callable[[Binding], list[Any]]:
        of_kernel, of_both = features.of_kernel, features.of_both
        of_graph, of_pack = features.of_graph, features.of_pack
        rows = _matrix(of_kernel.rows([], kernels))
        scorer = Scorer(self._forest, of_kernel.positions, rows, of_pack.positions, of_both.positions)
        examples, numbers = of_both.distinct(kernels)
        example_of, leaves_at = np.array(numbers), self._forest.leaves_at(of_graph.positions)
        keys = of_graph.positions, [expr.key for expr in of_graph.exprs]

        def score(binding: Binding) -> list[Any]:
            last_binding, last_keys, possible = self._last
            if binding is not last_binding or keys != last_keys:
                self._last = _, _, possible = binding, keys, leaves_at(of_graph.values(binding))
            problem = of_pack.values(binding) if of_pack.positions else ()
            mixed = _matrix(of_both.rows(binding, examples)).take(example_of, 0) if of_both.positions else None
            scores: list[float] = scorer.score(problem, mixed, possible).tolist()
            return scores

        return score

    def scores(self, items: list[Any]) -> tuple[list[float], None]:
        return items, None


class _GroupedTrees(Model):
    def __init__(self, model: TreeModel, prefers_low: bool) -> None:
        self._model, self._best_of = model, np.min if prefers_low else np.max

    def scores(self, items: list[Any]) -> tuple[list[float], list[bool]]:
        scores, ahead = self._model.score_groups(_matrix(items), self._best_of)
        return scores.tolist(), ahead.tolist()


def load_model(uhd: Uhd, folder: Path, trusted: bool) -> Model:
    path, data = read_artifact(uhd, folder)
    if uhd.custom_library:
        if not trusted:
            raise ModelError(f"{path.name} is machine code, which runs only with --trust or Library(trusted=True)")
        return Model(_from_library(path, data, uhd.custom_library))
    try:
        return _parse(uhd, data, trusted)
    except ModelError as error:
        raise ModelError(f"{path.name}: {error}") from None


def read_artifact(uhd: Uhd, folder: Path) -> tuple[Path, bytes]:
    """The model's file, which must lie in the UHD's folder and have the hash that the UHD gives."""
    body = getattr(uhd, uhd.adapter)
    name = body.library if uhd.custom_library else body.artifact
    try:
        path = (folder / name).resolve()
        if not path.is_relative_to(folder.resolve()):
            raise ModelError(f"{quoted(name)} is outside the folder of its UHD")
        if not path.is_file():
            raise MissingModel(f"the model file {quoted(name)} is missing")
        if path.stat().st_size > MOST_MODEL_BYTES:
            raise ModelError(f"{quoted(name)} is larger than the limit of {MOST_MODEL_BYTES >> 20} MiB")
        data = path.read_bytes()
    except (OSError, ValueError, RuntimeError) as error:
        raise ModelError(f"{quoted(name)} cannot be read: {getattr(error, 'strerror', error)}") from None
    if body.hash and (actual := hashlib.sha256(data).hexdigest()) != body.hash.lower():
        raise ModelError(f'{quoted(name)} has the SHA-256 {actual}, which is not the "hash" in its UHD')
    return path, data


def _parse(uhd: Uhd, data: bytes, trusted: bool) -> Model:
    if uhd.onnx:
        return Model(_from_onnx(uhd, data, trusted))
    model = TableModel(data, missing=uhd.worst_score) if uhd.table else _READERS[uhd.adapter](data)
    _check_contract(uhd, model.feature_count, model.features_hash)
    if isinstance(model, TreeModel):
        return _GroupedTrees(model, uhd.prefers_low) if model.groups else _Trees(model.forest)
    if isinstance(model, MlpModel) and model.metric != uhd.score.quantity:
        raise ModelError(f"predicts {quoted(model.metric)}, but the UHD's metric is {quoted(uhd.score.quantity)}")
    return _LookUp(model.predict) if uhd.table else Model(model.predict)


def _check_contract(uhd: Uhd, feature_count: object, features_hash: str | None) -> None:
    if features_hash != uhd.features_hash:
        raise ModelError(f"trained on the features {quoted(features_hash)}, but the UHD has {uhd.features_hash}")
    if feature_count != len(uhd.features_signature):
        raise ModelError(f"takes {feature_count} features, but the signature has {len(uhd.features_signature)}")


def _from_onnx(uhd: Uhd, data: bytes, trusted: bool) -> Callable[[Floats], Floats]:
    try:
        from uhd.models.onnx_model import OnnxModel
    except ImportError:
        raise ModelError(f"an ONNX model needs onnx and onnxruntime; {install_hint('onnx')}") from None
    model = OnnxModel(data, len(uhd.features_signature), trusted)
    _check_contract(uhd, model.feature_count, model.features_hash or uhd.features_hash)
    return model.predict


def _from_library(path: Path, data: bytes, body: CustomLibrary) -> Callable[[Floats], Floats]:
    """hipDNN's interface: `double symbol(const double* features, size_t count)`."""
    from tempfile import TemporaryDirectory

    try:
        # A copy, since loading one path twice gives the first library again, whatever the file now holds.
        with TemporaryDirectory(prefix="ukd-") as folder:
            (copy := Path(folder, path.name)).write_bytes(data)
            score = ctypes.CDLL(str(copy))[body.symbol]
    except (OSError, AttributeError, TypeError, ValueError) as error:
        raise ModelError(f"{path.name} cannot be loaded: {error}") from None
    score.argtypes, score.restype = (ctypes.c_void_p, ctypes.c_size_t), ctypes.c_double
    return lambda rows: np.array([score(row.ctypes.data, len(row)) for row in rows], np.float64)


def _matrix(rows: list[Row]) -> Floats:
    return np.fromiter(chain.from_iterable(rows), np.float64).reshape(len(rows), -1 if rows[0] else 0)
