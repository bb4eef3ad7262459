"""The heuristic descriptor (UHD), as it is written in a file."""

import json
from typing import Annotated, Any, ClassVar, Literal
from uuid import UUID

from msgspec import Meta, field

from umd.documents import Expression, Header, Strict, Version

MOST_FEATURES = 4096
# What the built-in references mean. A model that was trained on another meaning is not used.
FEATURE_SEMANTICS_REVISION = 1

Adapter = Literal["static_order", "tree_data", "table", "native", "onnx", "custom_library", "formula"]
Role = Literal["sort_kernel_catalog", "predict_engine", "predict_applicable_kernels"]
Transform = Literal["identity", "log", "log1p", "exp", "sqrt"]
Sha256 = Annotated[str, Meta(pattern=r"^[0-9a-fA-F]{64}$", description="a SHA-256, as 64 hex digits")]
Encoding = dict[str, dict[str, Annotated[int, Meta(ge=-(2**31), lt=2**31)]]]


class StaticOrder(Strict):
    order: list[str] = field(default_factory=list)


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


class Dependency(Strict):
    id: UUID
    revision: Version


class TrainedAgainst(Strict):
    ued: Dependency | None = None
    kmd: Dependency | None = None
    umd: list[Dependency] | None = None
    selector_revision: str | None = None
    feature_semantics_revision: int = 1


class Uhd(Header, kw_only=True):
    """How an engine ranks its kernels, or estimates its speed."""

    kind: ClassVar[str] = "uhd"

    adapter: Adapter
    attach: Attach | None = None
    objective: Literal["max", "min"] | None = None
    score: Score = field(default_factory=Score)

    static_order: StaticOrder | None = None
    tree_data: Artifact | None = None
    table: Artifact | None = None
    native: Native | None = None
    onnx: Artifact | None = None
    custom_library: CustomLibrary | None = None
    formula: Formula | None = None

    trained_against: TrainedAgainst | None = None
    features_hash: str | None = None
    features_signature: Annotated[list[Expression], Meta(max_length=MOST_FEATURES)] = field(
        default_factory=list
    )
    categorical_encoding: Encoding = field(default_factory=dict)
    training_range: dict[str, tuple[float, float]] = field(default_factory=dict)

    @classmethod
    def refuse_other_forms(cls, members: dict[str, Any]) -> str | None:
        if "adapter" in members or not members.keys() & {"kind", "payload"}:
            return None
        return (
            'this is hipDNN\'s earlier UHD form, with "kind" and "payload"; '
            'name the method in "adapter", and put its body under the key of that name'
        )

    @property
    def prefers_low(self) -> bool:
        return self.objective == "min" or (self.objective is None and self.score.quantity == "time")


def features_hash(signature: list[Expression], encoding: Encoding) -> str:
    import hashlib

    parts = [signature, encoding] if encoding else [signature]
    text = "|".join(
        json.dumps(part, separators=(",", ":"), sort_keys=True, ensure_ascii=False) for part in parts
    )
    return f"sha256:{hashlib.sha256(text.encode(errors='surrogatepass')).hexdigest()[:16]}"
