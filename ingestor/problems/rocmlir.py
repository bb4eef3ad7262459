"""rocMLIR's lists of convolutions. A line has MIOpenDriver's flags, with layouts that name the groups' axis too."""

import re
from collections.abc import Iterator, Sequence

from ingestor.problems import miopen
from ingestor.problems.convolutions import Convolution, Unsupported
from umd.files.diagnostics import quoted
from umd.files.errors import UkdError

_LINE = re.compile(r"^[^\S\n]*+(?:conv\w*+[^\S\n]++)?(?=-)[^#\n]*-[IfO][^\S\n]+(?=\w*G)[NGC01HW]{5}\b", re.MULTILINE)
_SIZES = ("batchsize", "in_channels", "in_h", "in_w", "out_channels", "fil_h", "fil_w")
_LAYOUTS = ("in_layout", "fil_layout", "out_layout")


def is_list(text: str) -> bool:
    return _LINE.search(text.replace("\r", "\n")) is not None


def parse_line(line: str, dtypes: Sequence[str]) -> Iterator[Convolution]:
    """The line's convolutions. It has one for each of `dtypes` if it names no type."""
    is_typed = line.startswith("conv")
    if not is_typed and not line.startswith("-"):
        raise UkdError(f"a line of a rocMLIR list starts with conv or with a flag; found {quoted(line)}")
    own_type, flags = miopen.read_command(line if is_typed else f"conv {line}")
    if missing := [name for name in (*_SIZES, *_LAYOUTS) if name not in flags]:
        raise UkdError(f"rocMLIR has no default for --{missing[0]}")
    for dtype in [own_type] if is_typed else dtypes:
        # A line that names no direction is run in all three.
        for each in miopen.convolutions({"forw": "0"} | flags | {"mode": "conv"}, dtype):
            x, w, y = each.layouts
            x = _without_groups(x, "c", each.channels, each.groups)
            w = _without_groups(w, "n", each.filters, each.groups)
            y = _without_groups(y, "c", each.filters, each.groups)
            # An axis of size 1 may stand anywhere, and kernels look for the usual places.
            if each.channels == each.groups and w == "nhcw":
                w = "nchw"
            yield each._replace(layouts=(x, w, y))


def _without_groups(layout: str, inner: str, channels: int, groups: int) -> str:
    """A layout in which the groups and `inner`, the channel within a group, are one axis."""
    letters = layout.replace("0", "h").replace("1", "w")
    if sorted(letters.replace("g", "", 1)) != sorted("nchw"):
        raise UkdError(f"{quoted(layout.upper())} is not an order of N, G, C, 0 and 1")
    if groups == 1 or "g" not in letters or f"g{inner}" in letters:
        return letters.replace("g", "")
    if channels == groups:
        return letters.replace(inner, "").replace("g", inner)
    raise Unsupported("a layout that parts the groups from their channels has no 4-D strides")
