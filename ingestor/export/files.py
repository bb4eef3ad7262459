"""The generated files of a project, and the strings and data that they share."""

import hashlib
import re
from collections.abc import Iterable, Mapping, Sequence
from importlib.metadata import version
from typing import Any

import numpy as np

from ingestor.export.reads import ReadRenderer
from ingestor.recipe import is_safe_text
from umd.expr.cpp_text import Code, Group, Names, c_string, comment, encoded, laid_out, number, string_view

NUMPY_TYPES = {"uint32_t": "<u4", "uint64_t": "<u8", "float": "<f4", "double": "<f8"}
# Longer arrays are embedded as bytes, which take no time to compile.
_LONGEST_WRITTEN_OUT = 256


class Generated:
    """The contents of the folder `generated`, by path."""

    def __init__(self) -> None:
        self.files: dict[str, bytes] = {}
        self.names = Names({"words", "registry", "data", "library"})
        self._words: dict[str, str] = {}
        self._embedded: dict[tuple[str, bytes], tuple[str, str]] = {}

    def word(self, text: str) -> str:
        if text not in self._words:
            self._words[text] = self.names.fresh("w", text)
        return self._words[text]

    def embed(self, type: str, about: str, data: bytes) -> str:
        """The name of an array that holds these bytes, and a zero after them."""
        key = type, hashlib.sha256(data).digest()
        if key not in self._embedded:
            # With the hash in the name, a build that goes by the text of the sources cannot keep stale data.
            path = f"data/{key[1].hex()[:16]}_{re.sub(r'[^A-Za-z0-9.]+', '_', about[-60:])}"
            self.files[path] = data
            self._embedded[key] = self.names.fresh("ukd_data", about), path
        return self._embedded[key][0]

    def add(self, path: str, about: str, includes: Iterable[str], sections: Mapping[str, Sequence[str]]) -> None:
        """Adds a file that has the definitions of each namespace."""
        lines = [comment(about), comment(f"Written by ukd {version('ukd')}. Do not edit it; export again.")]
        lines += ["#pragma once", ""] * path.endswith(".h") + [f'#include "{each}"' for each in includes]
        lines += ["", '#pragma GCC diagnostic ignored "-Wunused-parameter"'] * path.endswith(".cpp")
        for namespace, definitions in sections.items():
            lines += ["", f"namespace {namespace} {{", ""]
            for index, text in enumerate(definitions):
                lines += [""] * (index > 0 and "\n" in text + definitions[index - 1]) + [text]
            lines += ["", f"}}  // namespace {namespace}"]
        self.files[path] = "\n".join([*lines, ""]).encode("ascii")

    def finish(self) -> dict[str, bytes]:
        texts = sorted(self._words, key=encoded)
        words = [
            f"inline constexpr Word {self._words[text]}{{{string_view(text)}, {number(bool(is_safe_text(text)))}}};"
            for text in texts
        ]
        declared = [f'extern "C" const {type} {name}[];' for (type, _), (name, _) in self._embedded.items()]
        about = "Every string that an expression can meet, and the names of the embedded data."
        self.add("words.h", about, ["select/values.h"], {"ukd::core": words + declared})
        definitions = [f"UKD_EMBED({name}, {c_string(f'generated/{path}')});" for name, path in self._embedded.values()]
        listed = Group("static constexpr Text sortedWords[] = {", [f"&{self._words[text]}" for text in texts], "};")
        definitions += [laid_out(listed), "constexpr Span<Text> allWords = sortedWords;"]
        about = "Sources, code objects, models and long tables."
        self.add("data.cpp", about, ["generated/words.h", "select/tables.h"], {"ukd::core": definitions})
        # A glob would find nothing in a folder that has brackets in its path.
        sources = "".join(f"\n    generated/{path}" for path in sorted(self.files) if re.fullmatch(r"\w+\.cpp", path))
        self.files["sources.cmake"] = f"set(generated_sources{sources})\n".encode()
        return self.files


class Unit(ReadRenderer):
    """One namespace of one generated file."""

    def __init__(self, generated: Generated) -> None:
        super().__init__()
        self.generated = generated

    def word(self, text: str) -> str:
        return self.generated.word(text)

    def constant(self, type: str, prefix: str, about: str, *members: Code, note: str = "") -> str:
        """The address of a constant with these members."""
        return "&" + self.define(prefix, about, f"constexpr {type} ", Group("{", members, "};"), note)

    def strings(self, prefix: str, about: str, texts: Iterable[str]) -> str:
        return self.array("std::string_view", prefix, about, map(string_view, texts))

    def numbers(self, type: str, prefix: str, about: str, values: Any) -> str:
        """The address of the first of some numbers, which may be a NumPy array of any shape."""
        flat = np.asarray(values, NUMPY_TYPES[type]).ravel()
        if len(flat) > _LONGEST_WRITTEN_OUT:
            return self.generated.embed(type, f"{prefix} {about}", flat.tobytes())
        spelt = hex if type == "uint64_t" else number
        return self.array(type, prefix, about, map(spelt, flat.tolist())) if len(flat) else "nullptr"

    def span(self, type: str, prefix: str, about: str, values: Any) -> str:
        return f"{{{self.numbers(type, prefix, about, values)}, {len(values)}}}"

    def bitsets(self, prefix: str, about: str, flags: Any) -> str:
        """The address of a bitset for each row of flags. Each has whole words."""
        flags = np.asarray(flags, bool)
        padded = np.pad(flags, [(0, 0), (0, -flags.shape[1] % 64)])
        return self.numbers("uint64_t", prefix, about, np.packbits(padded, 1, "little").view("<u8"))
