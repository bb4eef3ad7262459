"""hipDNN's linear model file: a FlatBuffer with the identifier HLIN."""

import numpy as np

from uhd.errors import ModelError
from uhd.models import flatbuffer
from uhd.models.flatbuffer import BufferTable, check_features, finite
from uhd.models.forest import Floats
from uhd.models.format import MOST_FEATURES
from uhd.models.table_model import MOST_ENTRIES

IDENTIFIER = b"HLIN"


class LinearModel:
    """One line for each configuration of a kernel, one for each family of them, and one for any other."""

    def __init__(self, data: bytes) -> None:
        root = flatbuffer.Buffer(data, IDENTIFIER).root()
        self.feature_count: int = root.scalar(0, "i")
        self.features_hash = root.text(1)
        terms = root.tables(4, MOST_FEATURES, "basis terms")
        self.features = check_features([term.scalar(0, "i") for term in terms], self.feature_count, "a basis term")
        transforms = np.array([term.scalar(1, "B") for term in terms])
        if (transforms > 1).any():
            raise ModelError(f"a basis term has the unknown transform {transforms.max()}")
        self.takes_log = transforms == 1
        self.mean, self.scale, self.low, self.high = (
            finite([term.scalar(slot, "d", default) for term in terms], f"the {name} of a basis term")
            for slot, name, default in ((2, "mean", 0.0), (3, "scale", 1.0), (4, "lo", 0.0), (5, "hi", 0.0))
        )
        if (self.scale <= 0).any() or (self.low > self.high).any():
            raise ModelError("a basis term needs a positive scale, and a lo that is at most its hi")

        configs, families = root.tables(5, MOST_ENTRIES, "configs"), root.tables(6, MOST_ENTRIES, "families")
        if (fallback := root.table(7)) is None:
            raise ModelError("the model has no global entry")
        if families and not len(root.vector(3, "<i4")):
            raise ModelError("the model has families, but no features to tell them apart")
        entries = [*configs, *families, fallback]
        lines = [entry.vector(1, "<f8") for entry in entries]
        if any(len(line) != 1 + len(terms) for line in lines):
            raise ModelError(f"an entry needs {1 + len(terms)} coefficients: an intercept, and one for each basis term")
        self.lines = finite(lines, "a coefficient")
        self.floors = finite([entry.scalar(2, "d") for entry in entries], "the floor of an entry")
        # From the coarsest key to the finest, since a later match replaces an earlier one.
        self.levels = [
            self._level(root, 3, families, len(configs), "family"),
            self._level(root, 2, configs, 0, "config"),
        ]

    def predict(self, rows: Floats) -> Floats:
        """The logarithm of each row's slowdown against the best kernel."""
        chosen = [len(self.lines) - 1] * len(rows)
        for features, entries in self.levels:
            chosen = list(map(entries.get, map(tuple, rows[:, features].tolist()), chosen))
        values, lines = rows[:, self.features], self.lines[chosen]
        with np.errstate(all="ignore"):
            values = np.where(self.takes_log, np.log1p(np.maximum(values, 0)), values)
            inputs = np.clip((values - self.mean) / self.scale, self.low, self.high)
            scores: Floats = np.maximum(lines[:, 0] + (lines[:, 1:] * inputs).sum(1), self.floors[chosen])
        return scores

    def _level(
        self, root: BufferTable, slot: int, entries: list[BufferTable], first: int, what: str
    ) -> tuple[list[int], dict[tuple[float, ...], int]]:
        """The features that make the key of these entries, and each key's line."""
        if len(features := root.vector(slot, "<i4")) > MOST_FEATURES:
            raise ModelError(f"the key of a {what} has {len(features):,} features; the limit is {MOST_FEATURES:,}")
        keys = [tuple(entry.vector(0, "<f8").tolist()) for entry in entries]
        if any(len(key) != len(features) for key in keys):
            raise ModelError(f"the key of a {what} needs one number for each of its {len(features)} features")
        if len(set(keys)) < len(keys):
            raise ModelError(f"a {what} repeats the key of another")
        lines = {key: line for line, key in enumerate(keys, first)}
        return check_features(features.tolist(), self.feature_count, f"the key of a {what}"), lines
