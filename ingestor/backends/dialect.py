"""What real HIP takes for granted and a compiler lacks. A source gets only the parts that it mentions.

So one that needs none compiles no slower, and its stored timings outlive a change to these parts.
"""

import re
from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

OWN = "ukd_own_"
# A source is assembled again for each of its variants and trials.
_REMEMBERED_TEXTS = 16

_INTEGERS = r"u?int(?:_fast|_least)?(?:8|16|32|64)_t|u?int(?:ptr|max)_t|ptrdiff_t"
_SHORTHANDS = r"uchar|ushort|uint|ulong|ullong"
_CONSTANTS = (
    r"INFINITY|NAN|HUGE_VALF?|NULL|offsetof|CHAR_BIT|M_(?:E|PI|PI_[24]|[12]_PI|2_SQRTPI|SQRT2|SQRT1_2|LN2|LN10|LOG2E|LOG10E)"
    r"|(?:FLT|DBL)_(?:MIN|MAX|EPSILON|MANT_DIG|TRUE_MIN)|U?INT(?:8|16|32|64)_(?:MIN|MAX|C)"
    r"|(?:S?CHAR|UCHAR|U?SHRT|U?INT|U?L?LONG|SIZE)_M(?:IN|AX)"
)
_VECTORS = r"(?:u?(?:char|short|int|long|longlong)|float|double)[1-4]|dim3"
_HALVES = r"half2?|__half2|__half2?_raw"
_BRAINS = r"__hip_bfloat162?|__hip_bfloat16_raw"
_NATIVE = r"_Float16|__fp16|__bf16"
_BUILTINS = r"__builtin_(?:amdgcn|nontemporal)_\w+"
_MORE_MATH = (
    r"(?:a(?:sin|cos|tan)h|[tl]gamma|exp10|logb|ilogb|fdim|remainder|nextafter|ldexp|scalbn|frexp|modf|sincos"
    r"|l?lrint|l?lround|sinpi|cospi|rcbrt|normcdf)f?|l?labs"
    r"|__(?:sin|cos|tan|sincos|pow|exp10|log2|log10|saturate)f|__[fd](?:add|sub|mul|div|rcp|r?sqrt|ma)_rn"
    r"|__(?:float|double)2u?(?:int|ll)_r[nzud]|__u?(?:int|ll)2float_rn|__double2float_rn|__u?mul24|__mulhi"
    r"|__brev(?:ll)?|__clzll|__ffsll|__funnelshift_[lr]|__threadfence_system"
)


class Part(NamedTuple):
    """A header in support/, the back ends that need it, and a pattern of the words that call for it."""

    header: str
    backends: tuple[str, ...]
    words: str


_ALL, _NOT_HIP = ("cpu", "cuda", "hip"), ("cpu", "cuda")
_PARTS = [
    Part("std_integers.h", _ALL, rf"{_INTEGERS}|cstdint|stdint|__hip_internal"),
    Part("std_integers.h", _NOT_HIP, _SHORTHANDS),
    Part("std_constants.h", _ALL, _CONSTANTS),
    Part("cpu_more_math.h", ("cpu",), rf"std|{_MORE_MATH}"),
    Part("hip_native16.h", _NOT_HIP, rf"{_NATIVE}|__ocml_\w+_f16"),
    Part("std_library.h", _ALL, "std"),
    Part("std_type_traits.h", _NOT_HIP, "__hip_internal"),
    Part("hip_vectors.h", _NOT_HIP, rf"(?:make_)?(?:{_VECTORS})"),
    Part("clang_vectors.h", _NOT_HIP, r"(?:__)?(?:ext_vector_type|vector_size)(?:__)?|__builtin_elementwise_\w+"),
    Part(
        "hip_fp16.h",
        _NOT_HIP,
        rf"{_HALVES}|hip_bfloat16|__\w*half\w*|make_half2|__h(?:add|sub|mul|div|fma|abs|neg|max|min)\w*",
    ),
    Part("hip_bf16.h", _ALL, rf"{_BRAINS}|__\w*bfloat16\w*"),
    Part("amd_builtins.h", _NOT_HIP, rf"{_BUILTINS}|__lane_id"),
    Part("hip_extras.h", _ALL, r"assert|__trap|__hm(?:ax|in)2\w*|hip(?:Thread|Block|Grid)(?:Idx|Dim)_[xyz]"),
    Part("hip_extras.h", _NOT_HIP, r"HIP_DYNAMIC_SHARED|(?:un)?safeAtomicAdd|__ocml_\w+|abort|__builtin_assume"),
    Part("hip_extras.h", _NOT_HIP, r"__bit(?:extract|insert)_u(?:32|64)"),
    Part("cuda_builtins.h", ("cuda",), r"__builtin_(?!amdgcn|nontemporal|elementwise|bit_cast)\w+"),
]
# The parts declare what these headers do, so an `#include` of one is passed over.
SUPPLIED_HEADERS = (
    r"c(?:assert|float|limits|math|stddef|stdint|stdio|stdlib|string)"
    r"|(?:assert|float|limits|math|stddef|stdint|stdio|stdlib|string)\.h"
    r"|algorithm|array|initializer_list|limits|type_traits|utility"
    r"|hip/(?:hip_(?:runtime|runtime_api|common|fp16|bf16|bfloat16|vector_types|math_constants)|(?:math|device)_functions)\.h"
)

_NOT_CODE = re.compile(
    r"""//[^\n]*|/\*.*?(?:\*/|\Z)|"(?:\\.|[^"\\\n])*"?|(?<![0-9A-Fa-f])'(?:\\.|[^'\\\n])*'?""", re.DOTALL
)
_DIRECTIVE = re.compile(r"^[ \t]*#(?:\\\n|.)*", re.MULTILINE)
_DECLARABLE = (
    rf"{_INTEGERS}|{_SHORTHANDS}|{_CONSTANTS}|{_VECTORS}|{_HALVES}|{_BRAINS}|{_NATIVE}|{_BUILTINS}"
    r"|__half|hip_bfloat16|numeric_limits|assert"
)
# After one of these, a name is used and not declared.
_QUALIFIERS = {
    "const",
    "volatile",
    "typedef",
    "typename",
    "operator",
    "inline",
    "static",
    "extern",
    "constexpr",
    "public",
}


@lru_cache(_REMEMBERED_TEXTS)
def headers_for(texts: tuple[str, ...] | frozenset[str], backend: str) -> tuple[str, ...]:
    """The headers that the texts call for, in the order in which they must be included."""
    words = " ".join({word for text in texts for word in re.findall(r"\w+", without_comments(text))})
    parts = (part for part in _PARTS if backend in part.backends and re.search(rf"\b(?:{part.words})\b", words))
    return tuple(dict.fromkeys(part.header for part in parts))


def without_comments(text: str) -> str:
    """The text with blanks for its comments and quoted text, so that all else keeps its place."""
    return _NOT_CODE.sub(_blank, text)


@lru_cache(_REMEMBERED_TEXTS)
def with_own_names(text: str) -> str:
    """The text, where a name of the dialect that it declares for itself means that declaration from there on.

    A macro does the renaming, so a declaration that `#if` leaves out renames nothing.
    """
    pieces, done, line = [], 0, 1
    for place, name in sorted(_declarations(text)):
        line += text.count("\n", done, place)
        pieces += [text[done:place], f"\n#undef {name}\n#define {name} {OWN}{name}\n#line {line}\n"]
        done = place
    # A `#line` that is left out does not count, so each branch's end sets the line again.
    return _with_lines_restored("".join([*pieces, text[done:]])) if pieces else text


def _declarations(text: str) -> Iterator[tuple[int, str]]:
    """Where the text declares a name of the dialect outside any function, class or namespace of its own."""
    code = _DIRECTIVE.sub(_blank, without_comments(text))
    tokens = list(re.finditer(r"\w+|\S", code))
    declarable = re.compile(_DECLARABLE)
    scopes, typedef, angles = ["global"], None, 0
    for place in range(1, len(tokens) - 1):
        before, word, after = tokens[place - 1][0], tokens[place][0], tokens[place + 1][0]
        if word in "({":
            scopes.append({"std": "std", "extern": scopes[-1]}.get(before, "own") if word == "{" else "own")
        elif word in ")}" and len(scopes) > 1:
            scopes.pop()
        elif scopes[-1] == "own":
            continue
        if before == "typedef":
            typedef, angles = tokens[place - 1], 0
        angles += (word == "<") - (word == ">")
        if word == ";":
            typedef = None
        if declarable.fullmatch(word) and (scopes[-1] == "std") == (word == "numeric_limits"):
            follows_type = before.isidentifier() and before not in _QUALIFIERS and not before.endswith("__")
            if typedef:
                is_last = after in (";", ",", "__attribute__") and angles <= 0
                is_declared = is_last and (follows_type or before in ")}>*,")
            else:
                is_declared = follows_type and after in ";={[(:"
            if is_declared:
                # clangisms.py needs a vector's typedef in one piece.
                yield (typedef if typedef and after == "__attribute__" else tokens[place]).start(), word


def _with_lines_restored(text: str) -> str:
    lines, number = [], 1
    for line, code in zip(text.split("\n"), without_comments(text).split("\n"), strict=True):
        lines.append(line)
        number = int(found[1]) if (found := re.fullmatch(r"#line ([0-9]{1,9})", code)) else number + 1
        if re.match(r"\s*#\s*(?:else|elif|endif)\b", code) and not line.endswith("\\") and "/*" not in line:
            lines.append(f"#line {number}")
    return "\n".join(lines)


def _blank(found: re.Match[str]) -> str:
    return re.sub(r"[^\n]", " ", found[0])
