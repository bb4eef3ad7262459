"""The heuristic descriptor (UHD), as it is written in a file."""

import json
import math
import re
from typing import Annotated, Any, ClassVar, Literal, get_args
from uuid import UUID, uuid5

from msgspec import Meta, field

from umd.expr import expand
from umd.files.diagnostics import Diagnostic, Place
from umd.files.documents import Expression, Header, Strict, Version, version_pair

MOST_FEATURES = 4096
# What the built-in references mean. A model that was trained on another meaning is not used.
FEATURE_SEMANTICS_REVISION = 1

Adapter = Literal[
    "static_order", "tree_data", "linear_data", "mlp_data", "table", "native", "onnx", "custom_library", "formula"
]
Role = Literal["sort_kernel_catalog", "predict_engine", "predict_applicable_kernels"]
Transform = Literal["identity", "log", "log1p", "exp", "sqrt"]
Sha256 = Annotated[str, Meta(pattern=r"^[0-9a-fA-F]{64}$", description="a SHA-256, as 64 hex digits")]
Encoding = dict[str, dict[str, Annotated[int, Meta(ge=-(2**31), lt=2**31)]]]

_ORDER_WORDS = ("priority", "id")
_TRAINED = UUID("0b1f6a52-8f0e-4d0c-9d57-5c3a7e2b6f41")
_UUID = re.compile(r"[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}")


class StaticOrder(Strict):
    """Kernel ids that rank first, and the words `priority` and `id`, which order the rest."""

    order: list[str] = field(default_factory=list)

    def keys(self, kernels: list[tuple[UUID, int]]) -> list[tuple[int, int, int]]:
        """For each id and priority, a key. The lowest ranks first."""
        words = [entry for entry in self.order if entry in _ORDER_WORDS]
        listed = {UUID(entry): place for place, entry in enumerate(self.order) if entry not in _ORDER_WORDS}
        weight = 0 if words[:1] == ["id"] else -1
        return [(listed.get(id, len(self.order)), weight * priority, id.int) for id, priority in kernels]


class Artifact(Strict):
    artifact: str
    hash: Sha256 | None = None


class Native(Strict):
    symbol: str


class CustomLibrary(Strict):
    library: str
    symbol: str
    hash: Sha256


class Formula(Strict):
    score: Expression


class Attach(Strict):
    """The engine, by id or by name, that the heuristic joins by itself."""

    engine: str
    role: Role = "sort_kernel_catalog"
    arch: str = "default"


class Score(Strict):
    metric: Literal["tflops", "time"] | None = None
    units: str | None = None
    calibrated: bool = False
    transform: Transform = "identity"

    @property
    def quantity(self) -> str | None:
        """`tflops`, or `time` in milliseconds, whichever key says so."""
        return self.metric or {"tflops": "tflops", "ms": "time"}.get((self.units or "").lower())


class ValueRange(Strict):
    min: int | float
    max: int | float


class Dependency(Strict):
    id: UUID
    revision: Version

    def mismatch(self, kind: str, loaded: list["Dependency"]) -> str | None:
        """Why a model that recorded this cannot serve the loaded descriptors of its kind."""
        found = next((each for each in loaded if each.id == self.id), None)
        if found is None:
            return f"it was trained against the {kind} {self.id}, which this engine does not have"
        (major, minor), (loaded_major, loaded_minor) = version_pair(self.revision), version_pair(found.revision)
        if major != loaded_major or minor > loaded_minor:
            return f"it was trained against revision {self.revision} of the {kind} {self.id}, now at {found.revision}"
        return None


class TrainedAgainst(Strict):
    ued: Dependency | None = None
    kmd: Dependency | None = None
    umd: list[Dependency] | None = None
    selector_revision: str | None = None
    feature_semantics_revision: int = 1

    def mismatch(self, loaded: "TrainedAgainst") -> str | None:
        if self.feature_semantics_revision != FEATURE_SEMANTICS_REVISION:
            return (
                f"it was trained on feature semantics {self.feature_semantics_revision}, "
                f"and ours are {FEATURE_SEMANTICS_REVISION}"
            )
        causes = (
            recorded.mismatch(kind, loaded._by_kind()[kind])
            for kind, dependencies in self._by_kind().items()
            for recorded in dependencies
        )
        return next(filter(None, causes), None)

    def _by_kind(self) -> dict[str, list[Dependency]]:
        return {"UED": [self.ued] if self.ued else [], "KMD": [self.kmd] if self.kmd else [], "UMD": self.umd or []}


class Uhd(Header, kw_only=True):
    """How an engine ranks its kernels, or estimates its speed."""

    kind: ClassVar[str] = "uhd"

    adapter: Adapter
    attach: Attach | None = None
    objective: Literal["max", "min"] | None = None
    score: Score = field(default_factory=Score)

    static_order: StaticOrder | None = None
    tree_data: Artifact | None = None
    linear_data: Artifact | None = None
    mlp_data: Artifact | None = None
    table: Artifact | None = None
    native: Native | None = None
    onnx: Artifact | None = None
    custom_library: CustomLibrary | None = None
    formula: Formula | None = None

    trained_against: TrainedAgainst | None = None
    features_hash: str | None = None
    features_signature: Annotated[list[Expression], Meta(max_length=MOST_FEATURES)] = field(default_factory=list)
    categorical_encoding: Encoding = field(default_factory=dict)
    training_range: dict[str, ValueRange | list[str]] = field(default_factory=dict)

    @classmethod
    def refuse_other_forms(cls, members: dict[str, Any]) -> str | None:
        if "adapter" in members or not members.keys() & {"kind", "payload"}:
            return None
        return (
            'this is hipDNN\'s earlier UHD form, with "kind" and "payload"; '
            'name the method in "adapter", and put its body under the key of that name'
        )

    def check(self, place: Place, faults: list[Diagnostic]) -> None:
        if getattr(self, self.adapter) is None:
            faults.append((place / "adapter").error(f'the adapter needs its body, under the key "{self.adapter}"'))
        for other in get_args(Adapter):
            if other != self.adapter and getattr(self, other) is not None:
                faults.append(place.key(other).error(f'the adapter is "{self.adapter}", so this has no effect'))
        if self.reads_features and not self.features_signature:
            faults.append(place.error(f'a "{self.adapter}" model needs "features_signature"'))
        if self.features_signature:
            actual = features_hash(self.features_signature, self.categorical_encoding)
            if self.features_hash != actual:
                cause = f'"features_hash" must be that of the signature, {actual}; after a change, train again'
                faults.append((place / "features_hash").error(cause))
        if self.score.quantity and self.prefers_low != (self.score.quantity == "time"):
            cause = f'"{self.objective}" would put the slowest first, since the score is {self.score.quantity}'
            faults.append((place / "objective").error(cause))
        if self.score.calibrated and not self.score.quantity:
            faults.append((place / "score").error('a calibrated score needs a "metric"'))
        if self.linear_data and (self.objective != "min" or self.score.quantity):
            cause = 'a "linear_data" model scores a slowdown, so it needs "objective": "min" and has no "metric"'
            faults.append((place / "adapter").error(cause))
        if self.mlp_data and (self.score.transform != "log" or not self.score.quantity):
            cause = 'an "mlp_data" model scores the logarithm of a "metric", so it needs one, and "transform": "log"'
            faults.append((place / "score").error(cause))
        for index, entry in enumerate(self.static_order.order if self.static_order else ()):
            if entry not in _ORDER_WORDS and not _UUID.fullmatch(entry):
                cause = 'expected a kernel\'s id, "priority" or "id"'
                faults.append((place / "static_order" / "order" / index).error(cause))

    @property
    def reads_features(self) -> bool:
        return self.adapter not in ("static_order", "native", "formula")

    @property
    def is_trained_by_ukd(self) -> bool:
        """Only ukd's training writes a `training_range`, and derives the id from the model's file."""
        if not (body := self.tree_data):
            return False
        return bool(self.training_range) or self.id == trained_id(body)

    @property
    def prefers_low(self) -> bool:
        return self.objective == "min" or (self.objective is None and self.score.quantity == "time")

    @property
    def worst_score(self) -> float:
        """The raw score of a kernel that a model cannot score."""
        return math.inf if self.prefers_low else -math.inf


def trained_id(model: Artifact) -> UUID:
    return uuid5(_TRAINED, f"{model.artifact.removesuffix('.bin')} {model.hash}")


def features_hash(signature: list[Expression], encoding: Encoding) -> str:
    """The hash covers the plain JsonLogic, so that a model outlasts `ukd expand`."""
    import hashlib

    plain = [*map(expand, signature)]
    parts = [plain, encoding] if encoding else [plain]
    text = "|".join(json.dumps(part, separators=(",", ":"), sort_keys=True, ensure_ascii=False) for part in parts)
    return f"sha256:{hashlib.sha256(text.encode(errors='surrogatepass')).hexdigest()[:16]}"
