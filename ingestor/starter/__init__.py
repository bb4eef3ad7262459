"""The engines that `ukd new` writes: a small one that works, or one that is filled in for a graph."""

import re
from collections import defaultdict
from importlib.resources import files
from uuid import uuid4

from umd import GraphBuilder

_PLACEHOLDER_ID = re.compile(r"00000000-0000-4000-8000-[0-9]{12}")


def product_engine(engine: str) -> dict[str, str]:
    """The text of each file of an engine that multiplies two tensors."""
    fresh_ids = defaultdict[str, str](lambda: str(uuid4()))
    stem = engine.partition(":")[2]
    texts = {}
    for template in files(__name__).iterdir():
        if template.name.startswith("starter."):
            text = _PLACEHOLDER_ID.sub(lambda found: fresh_ids[found[0]], template.read_text("utf-8"))
            text = re.sub("(local:)?starter", lambda found: engine if found[1] else stem, text)
            texts[template.name.replace("starter", stem)] = text
    builder = GraphBuilder("product")
    a, b = (builder.tensor(name, (2, 3, 100)) for name in "ab")
    builder.output(builder.pointwise("MUL", a, b), "y")
    return texts | {"graph.json": builder.build().to_json()}
