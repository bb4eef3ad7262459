"""hipDNN's look-up table model file: a FlatBuffer with the identifier TABL."""

import math

import numpy as np

from uhd.errors import ModelError
from uhd.models import flatbuffer
from uhd.models.forest import Floats
from uhd.models.format import MOST_FEATURES

IDENTIFIER = b"TABL"
MOST_ENTRIES = 200_000


class TableModel:
    def __init__(self, data: bytes, missing: float = -math.inf) -> None:
        self._missing = missing
        root = flatbuffer.Buffer(data, IDENTIFIER).root()
        self.feature_count: int = root.scalar(0, "I")
        self.features_hash = root.text(1)
        self.buckets = [
            (bucket.scalar(0, "I"), np.sort(bucket.vector(1, "<f8")))
            for bucket in root.tables(2, MOST_FEATURES, "buckets")
        ]
        self.scores: dict[bytes, float] = {}
        for entry in root.tables(3, MOST_ENTRIES, "entries"):
            key, score = entry.vector(0, "<u4"), entry.scalar(2, "d")
            if len(key) != len(self.buckets):
                raise ModelError(f"an entry has a key of {len(key)} numbers for {len(self.buckets)} buckets")
            if not math.isfinite(score):
                raise ModelError("the score of an entry is not finite")
            self.scores.setdefault(key.tobytes(), score)
        for feature, boundaries in self.buckets:
            flatbuffer.check_features([feature], self.feature_count, "a bucket")
            flatbuffer.finite(boundaries, "a boundary of a bucket")

    def predict(self, rows: Floats) -> Floats:
        keys = np.empty((len(rows), len(self.buckets)), "<u4")
        for column, (feature, boundaries) in enumerate(self.buckets):
            keys[:, column] = boundaries.searchsorted(rows[:, feature], side="right")
        return np.array([self.scores.get(key.tobytes(), self._missing) for key in keys], np.float64)
