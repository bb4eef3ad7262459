"""Rewrites what only Clang understands, for GCC and NVRTC. Both would make a scalar of some vector types."""

import re

from ingestor.backends.dialect import without_comments

_NAME = r"(?:__)?(?P<kind>ext_vector_type|vector_size)(?:__)?"
_SIZE = r"\((?P<size>(?:[^()]|\((?:[^()]|\([^()]{0,200}\)){0,200}\)){1,200})\)"
_ATTRIBUTE = re.compile(
    rf"(?:__attribute__\s*\(\s*\(|\[\[\s*(?:gnu|clang)::)\s*{_NAME}\s*{_SIZE}\s*"
    r"(?:,(?P<others>(?:[^()]|\([^()]{0,99}\)){1,99}))?(?:\)\s*\)|\]\])"
)
_TYPE = (
    r"(?P<type>(?:(?:unsigned|signed|long|short|int|char)\b\s*)+"
    r"|(?!(?:typedef|using|const|volatile|static|define|constexpr|inline|__device__|__shared__)\b)"
    r"(?:typename\s+)?(?:::)?\w+(?:<[^<>;]*>)?(?:::\w+(?:<[^<>;]*>)?)*)"
)
_TYPE_BEFORE = re.compile(rf"(?<![\w:]){_TYPE}(?P<name>\s*\b\w+)?[\s\\]*\Z")
_TYPE_AFTER = re.compile(rf"[ \t]*{_TYPE}")
_MACRO_NAME = re.compile(r"#\s*define\s+\w+(?:\([^()]*\))?[\s\\]*\Z")
_LEFT = re.compile(rf"((?:__attribute__\s*\(\s*\([^;{{}}]{{0,200}}?|gnu::|clang::))\b{_NAME}(?=\s*\()")
_LONGEST_TYPE = 200


def without_clangisms(text: str) -> str:
    """The text with its vector types spelt by support/clang_vectors.h. Every line keeps its number."""
    # These compilers fail such an assertion even in a template that nothing uses, unless a lambda hides its value.
    return _with_vector_templates(
        re.sub(r"\b(static_assert\s*\(\s*)false(?=\s*[,)])", r"\1[] { return false; }()", text)
    )


def has_vector_attributes(text: str) -> bool:
    return bool(_LEFT.search(without_comments(text)))


def has_designators(text: str) -> bool:
    """Whether the text initialises a member by name, as in `{.x = 1}`. Clang and GCC allow that before C++20."""
    return bool(re.search(r"[{,]\s*\.[A-Za-z_]\w*\s*[={]", without_comments(text)))


def refusing_vector_attributes(text: str) -> str:
    """The text, with a compile error for each vector attribute that is left in it."""
    return _LEFT.sub(r"\1aligned(write_this_vector_type_as_a_plain_typedef), aligned", text)


def _with_vector_templates(text: str) -> str:
    code = without_comments(text)
    pieces, done = [], 0
    for attribute in _ATTRIBUTE.finditer(code):
        start, end = attribute.span()
        window = max(done, start - _LONGEST_TYPE)
        before = None if _MACRO_NAME.search(code, window, start) else _TYPE_BEFORE.search(code, window, start)
        # A directive on the line above is no part of the type.
        if before and "\n" not in before[0].replace("\\\n", "").rstrip():
            element, name, start = before["type"], before["name"] or "", before.start()
        elif after := _TYPE_AFTER.match(code, end):
            element, name, end = after["type"], "", after.end()
        else:
            continue
        others = f" __attribute__(({attribute['others']}))" if attribute["others"] else ""
        spelt = f"ukd_hip::{attribute['kind']}_of<{element}, ({attribute['size']})> {name}{others}"
        breaks = re.findall(r"\\?\n", code[start:end])
        pieces += [text[done:start], re.sub(r"\\?\n", " ", spelt), " ", *breaks]
        done = end
    return "".join([*pieces, text[done:]])
