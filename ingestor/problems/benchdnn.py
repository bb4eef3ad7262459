"""The shape files of oneDNN's benchdnn, whose descriptors read like mb1ic3ih224oc64kh7sh2ph3n"stem"."""

import re
from collections.abc import Iterator, Sequence
from itertools import product

from ingestor.problems.convolutions import Convolution, Unsupported
from ingestor.problems.scripts import list_lines
from umd.files.diagnostics import quoted
from umd.files.errors import UkdError
from umd.graph.shapes.convolution import output_extent

_KEY = r"(g|mb|[io]c|[iokspd][dhw])(-?[0-9]{1,18})(?![0-9])"
_DESCRIPTOR = re.compile(rf"(?P<keys>(?:_*+{_KEY})++)_*+(?:n.*)?")
# A name in quotes may have spaces.
_WORD = re.compile(r'(?:"[^"]*"|\S)++')


def is_list(text: str) -> bool:
    """Whether a line starts with a descriptor, after any options."""
    lines = list_lines(text) if re.search("[io]c[0-9]", text) else ()
    words = (next((word for word in _WORD.findall(line) if not word.startswith("--")), "") for _, line in lines)
    return any((found := _DESCRIPTOR.fullmatch(word)) and "ic" in found["keys"] for word in words)


def parse_line(line: str, dtypes: Sequence[str], layouts: Sequence[str]) -> Iterator[Convolution]:
    """A forward convolution for each descriptor, type and layout."""
    for word, dtype, layout in product(_WORD.findall(line), dtypes, layouts):
        if word.startswith("--"):
            raise UkdError(f"the option {quoted(word)} may change the problems, and only files of shapes are read")
        if not (found := _DESCRIPTOR.fullmatch(word)):
            raise UkdError(f"{quoted(word)} is not a benchdnn descriptor, such as mb1ic3ih224oc64kh7sh2ph3")
        keys = {"g": 1, "mb": 2} | {key: int(number) for key, number in re.findall(_KEY, found["keys"])}
        yield _convolution(keys, dtype, layout.lower())


def _convolution(keys: dict[str, int], dtype: str, layout: str) -> Convolution:
    given = "".join(axis for axis in "dhw" if any(key[1:] == axis for key in keys))
    axes = {"d": "ddd", "h": "hh", "dh": "dhw", "dw": "dhw", "": "h"}.get(given, given)
    for key in ("ic", "oc", *(kind + axis for axis in axes for kind in "ik")):
        if key not in keys:
            raise UkdError(f"{key} is missing")
    for key, value in keys.items():
        if key[0] != "p" and value < (least := 0 if key[0] == "d" else 1):
            raise UkdError(f"{key} must be {least} or more; found {value}")
    size, taps, before, after, stride, dilation = zip(*(_axis(keys, axis) for axis in axes), strict=True)
    shape = (keys["mb"], keys["ic"], size, keys["oc"], taps)
    convolution = Convolution(*shape, before, stride, dilation, keys["g"], dtype, (layout, layout, layout))
    return convolution if after == before else convolution._replace(post_padding=after)


def _axis(keys: dict[str, int], axis: str) -> tuple[int, ...]:
    """The input, the filter, the padding before and after, the stride and the dilation along one axis."""
    # benchdnn counts dilation from 0.
    size, taps, stride, dilation = (
        keys[f"i{axis}"],
        keys[f"k{axis}"],
        keys.get(f"s{axis}", 1),
        keys.get(f"d{axis}", 0) + 1,
    )
    output = keys.get(f"o{axis}")
    padding = 0 if output is None else (output - 1) * stride + (taps - 1) * dilation + 1 - size
    # Its division rounds toward zero.
    before = keys.get(f"p{axis}", (padding + (padding < 0)) // 2)
    # Several values may give the output, and an even padding is the one that other lists would have.
    for after in (before, max(padding - before, 0)) if before >= 0 else ():
        if output in (None, output_extent(size, taps, before, after, stride, dilation)):
            return size, taps, before, after, stride, dilation
    raise Unsupported("a graph has no negative padding")
