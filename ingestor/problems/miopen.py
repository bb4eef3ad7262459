"""MIOpenDriver command lines, with the flags and defaults of MIOpen's driver/conv_driver.hpp."""

import re
import shlex
import unicodedata
from collections.abc import Iterator
from itertools import pairwise

from ingestor.problems.convolutions import Convolution, Unsupported
from ingestor.problems.scripts import EXPANSION, statements
from umd.files.diagnostics import quoted
from umd.files.errors import UkdError, did_you_mean

_DTYPES = {"conv": "FLOAT", "convfp16": "HALF", "convbfp16": "BFLOAT16", "convint8": "INT8"}
# Each flag's letter and default.
_FLAGS = {
    # The driver runs all three directions by default, but people who leave the flag out mean the forward one.
    "forw": ("F", "1"),
    "mode": ("m", "conv"),
    "spatial_dim": ("_", "2"),
    "batchsize": ("n", "100"),
    "in_channels": ("c", "3"),
    "out_channels": ("k", "32"),
    "group_count": ("g", "1"),
    "bias": ("b", "0"),
    "pad_mode": ("z", "default"),
    **{f"{tensor}_layout": (letter, "") for tensor, letter in (("in", "I"), ("fil", "f"), ("out", "O"))},
    **{
        f"{name}_{axis}": (letter, default)
        for name, letters, default in (
            ("in", "!HW", "32"),
            ("fil", "@yx", "3"),
            ("pad", "$pq", "0"),
            ("conv_stride", "#uv", "1"),
            ("dilation", "^lj", "1"),
        )
        for axis, letter in zip("dhw", letters, strict=True)
    },
}
# With any other value, these describe what a hipDNN convolution cannot.
_FIXED = {
    "tensor_vect": ("Z", "0"),
    "vector_length": ("L", "1"),
    "in_cast_type": ("U", "-1"),
    "out_cast_type": ("T", "-1"),
    "wei_cast_type": ("R", "-1"),
}
_DEFAULTS = {name: default for name, (_, default) in (_FLAGS | _FIXED).items()}
# These say how the driver runs, and not what it computes.
_IGNORED = """
    -i --iter -V --verify -C --verification_cache -t --time -w --wall -s --search -P --printconv -o --dump_output
    -d --in_data -e --weights -a --in_bias -D --dout_data -S --solution -G --gpualloc -N --init_output_nan
    -& --tuning_policy -M --math_type -r --pad_val --gpubuffer_check --use_hip_graph
    -% --trans_output_pad_d -Y --trans_output_pad_h -X --trans_output_pad_w
"""
_NAMES = dict.fromkeys(_IGNORED.split(), "ignored") | {
    flag: name for name, (letter, _) in (_FLAGS | _FIXED).items() for flag in (f"-{letter}", f"--{name}")
}
# People write a flag with either number of dashes.
_BARE_NAMES = {flag.lstrip("-"): name for flag, name in _NAMES.items()}
_DRIVER = "MIOpenDriver"
_AFTER_DRIVER = re.compile(rf"""{_DRIVER}(?:\.exe)?["':]?\s+(?=["']?[\w$-])""")
# Without the driver's name, a command starts its statement or has two flags. After -m, "conv" is a flag's value.
# An unknown variable may stand for the kind, if the batch and the channels follow it.
_KIND = r"""(?:conv[\w${}]*+|\$[\w${}]++"?(?=\s+-n\s+\S+\s+-c\s))\s+-"""
_BEFORE_KIND = re.compile(rf"""^(?={_KIND})|(?<!-m)(?<!-mode)[\s"'`](?={_KIND}\S+\s+\S+\s+-)""")
# Where a shell would end the arguments. A # or & after a dash is a flag.
_END = re.compile(r"\s(?:#|\d?>|&)|&&|[;|<>)]")
_QUOTES = re.compile(r"""`+|["']""")


def find_commands(text: str) -> Iterator[tuple[int, str]]:
    """Each command's line and arguments, from a list, a shell script, a bug report or MIOpen's log."""
    # Web pages put no-break spaces in commands.
    for line, statement in statements(unicodedata.normalize("NFKC", text), _DRIVER):
        starts = [
            found.end() for found in (_AFTER_DRIVER if _DRIVER in statement else _BEFORE_KIND).finditer(statement)
        ]
        before, *commands = (statement[start:end] for start, end in pairwise([0, *starts, None]))
        open_quotes: set[str] = set()
        for command in commands:
            for quote in _QUOTES.findall(before):
                open_quotes ^= {quote}
            before = command
            # A command that starts inside quotes ends with them.
            for quote in open_quotes:
                command = command.partition(quote)[0]
            if arguments := _END.split(command, maxsplit=1)[0].strip():
                yield line, arguments


def parse_command(command: str) -> Iterator[Convolution]:
    dtype, flags = read_command(command)
    return convolutions(flags, dtype)


def read_command(command: str) -> tuple[str, dict[str, str]]:
    """The type, and the value of each flag that is given, by its long name."""
    kind = command.split()[0].strip("\"'")
    if kind not in _DTYPES and not EXPANSION.search(kind):
        raise Unsupported(f"{quoted(kind)} is not one of {', '.join(_DTYPES)}")
    if unknown := EXPANSION.search(command):
        raise UkdError(f"the value of {quoted(unknown[0])} is unknown; write it out, or set it above as NAME=value")
    try:
        return _DTYPES[kind], _read_flags(shlex.split(command)[1:])
    except ValueError:
        raise UkdError("a quote is left open, or a backslash ends the command") from None


def convolutions(given: dict[str, str], dtype: str) -> Iterator[Convolution]:
    """A convolution for each direction that the flags name."""
    flags = _DEFAULTS | given

    def number(name: str, least: int = 1) -> int:
        if not re.fullmatch(r"[0-9]{1,18}", flags[name]) or int(flags[name]) < least:
            raise UkdError(f"--{name} must be a whole number, {least} or more; found {quoted(flags[name])}")
        return int(flags[name])

    for name, choices in (("mode", "conv trans"), ("pad_mode", "default same valid"), ("spatial_dim", "2 3")):
        if flags[name] not in choices.split():
            raise UkdError(f"--{name} must be {' or '.join(choices.split())}; found {quoted(flags[name])}")
    if flags["mode"] == "trans":
        raise Unsupported("transposed convolutions are not read")
    if changed := [name for name, (_, default) in _FIXED.items() if flags[name] != default]:
        raise Unsupported(f"a graph has nothing like --{changed[0]}")

    axes = "dhw"[-number("spatial_dim") :]
    size, taps, padding, stride, dilation = (
        tuple(number(f"{name}_{axis}", 0 if name == "pad" else 1) for axis in axes)
        for name in ("in", "fil", "pad", "conv_stride", "dilation")
    )
    if flags["pad_mode"] != "default" and {1} in (set(dilation), set(taps)):
        padding = tuple(
            max(reach - (extent % step or step), 0) // 2 if flags["pad_mode"] == "same" else 0
            for extent, reach, step in zip(size, taps, stride, strict=True)
        )
    x, w, y = (flags[f"{tensor}_layout"].lower() or f"nc{axes}" for tensor in ("in", "fil", "out"))
    shape = (number("batchsize"), number("in_channels"), size, number("out_channels"), taps)
    groups = max(number("group_count", 0), 1)
    forward = Convolution(*shape, padding, stride, dilation, groups, dtype, (x, w, y), bool(number("bias", 0)))
    return forward.in_directions(number("forw", 0))


def _read_flags(words: list[str]) -> dict[str, str]:
    flags = {}
    remaining = iter(words)
    for word in remaining:
        flag, equals, value = word.partition("=")
        if not (name := _name_of(flag)):
            hint = did_you_mean(flag, _NAMES) if len(flag) > 2 else ""  # any letter is as near as any other
            raise UkdError(f"MIOpenDriver has no flag {quoted(flag)}{hint}")
        value = value if equals else next(remaining, "")
        if not value or _name_of(value):
            raise UkdError(f"{flag} has no value")
        flags[name] = value
    return flags


def _name_of(flag: str) -> str | None:
    return _BARE_NAMES.get(flag.lstrip("-")) if flag.startswith("-") else None
