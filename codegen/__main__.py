"""`python -m codegen` rewrites the committed registry."""

import sys

from codegen.emit import REGISTRY, generate
from codegen.reflection import SchemaError

try:
    REGISTRY.write_text(generate(), encoding="utf-8")
except (SchemaError, OSError) as error:
    sys.exit(f"error: {error}")
print(f"wrote {REGISTRY}")
