"""The matcher descriptor (UMD)."""

from typing import Annotated, Any, ClassVar, Literal

from msgspec import UNSET, Meta

from umd.files.diagnostics import Diagnostic, Place
from umd.files.documents import Expression, Header, Version, check_ceiling
from umd.matching.pattern import PatternNodes

# The newest version that a descriptor may state, and the newest whose graphs ukd reads whole.
SDK_VERSION = "1.6"
GRAPH_VERSION = (1, 4)
MAX_LETS = 1024

_NAME = "[A-Za-z_][A-Za-z0-9_]*"
LetName = Annotated[
    str,
    Meta(
        pattern=rf"^{_NAME}(\( *{_NAME}( *, *{_NAME}){{0,15}} *\))?$(?!\n)",
        description='a name of letters, digits and underscores, or one with up to 16 parameters, such as "f(a, b)"',
    ),
]
Lets = Annotated[dict[LetName, Expression], Meta(max_length=MAX_LETS)]


class Umd(Header, kw_only=True):
    """When a kernel applies: a pattern of nodes, and criteria over what it binds."""

    kind: ClassVar[str] = "umd"

    revision: Version = "1.0"
    sdk_version: Version | None = None
    allow_override_shape: bool = False
    nodes: PatternNodes | None = None
    let: Lets = {}  # noqa: RUF012
    criteria: Any = UNSET
    scope: Literal["graph", "kernel"] | None = None
    match_symbol: str | None = None

    def check(self, place: Place, faults: list[Diagnostic]) -> None:
        if self.sdk_version:
            check_ceiling(self.sdk_version, SDK_VERSION, place / "sdk_version", faults)
        if (self.criteria is UNSET) == (self.match_symbol is None):
            faults.append(place.error('a matcher has exactly one of "criteria" and "match_symbol"'))
        if self.schema is None and (self.nodes or not self.scope):
            no_scope = 'a matcher needs "scope", as in the form of hipDNN\'s loader, or'
            cause = "a pattern needs" if self.nodes else no_scope
            faults.append(place.error(f'{cause} "schema": "hipdnn.umd/v1"'))
        if self.schema and self.scope and not self.match_symbol:
            faults.append(place.key("scope").error('"scope" belongs to the form without "schema"; remove it'))
