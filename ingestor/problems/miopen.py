"""MIOpenDriver command lines, with the flags and defaults of MIOpen's driver/conv_driver.hpp."""

import re
from collections.abc import Iterator
from itertools import zip_longest

from ingestor.problems.convolutions import Convolution
from umd.files.diagnostics import quoted
from umd.files.errors import UkdError, did_you_mean

_DTYPES = {"conv": "FLOAT", "convfp16": "HALF", "convbfp16": "BFLOAT16", "convint8": "INT8"}
# Each flag's letter and default.
_FLAGS = {
    "forw": ("F", "0"),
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
_COMMAND = re.compile(r"(?:MIOpenDriver(?:\.exe)?[\"']?\s+|^\s*(?=conv\w*\s+-))(\w+(?:\s.*|$))")
# Where a shell would end the arguments. A # after a dash is the flag for the stride in depth.
_END = re.compile(r"\s(?:#|\d?>|\||&)|;")


class Unsupported(UkdError):
    """A sound command, but not of a forward convolution that a graph can hold."""


def find_commands(text: str) -> Iterator[tuple[int, str]]:
    """Each command's line and arguments, from a list, a shell script or MIOpen's log."""
    joined, first = "", 0
    for number, line in enumerate([*re.split(r"\r\n?|\n", text), ""], 1):
        joined, first = joined + line.rstrip(), first or number
        if joined.endswith("\\"):
            joined = joined[:-1] + " "
            continue
        if not joined.lstrip().startswith("#") and (found := _COMMAND.search(joined)):
            yield first, _END.split(found[1], maxsplit=1)[0]
        joined, first = "", 0


def parse_command(command: str) -> Convolution:
    kind, *words = (word.strip("\"'") for word in command.replace("\\", "").split())
    if kind not in _DTYPES:
        raise Unsupported(f"{quoted(kind)} is not one of {', '.join(_DTYPES)}")
    flags = _read_flags(words)

    def number(name: str, least: int = 1) -> int:
        if not re.fullmatch(r"[0-9]{1,18}", flags[name]) or int(flags[name]) < least:
            raise UkdError(f"--{name} must be a whole number, {least} or more; found {quoted(flags[name])}")
        return int(flags[name])

    for name, choices in (("mode", "conv trans"), ("pad_mode", "default same valid"), ("spatial_dim", "2 3")):
        if flags[name] not in choices.split():
            raise UkdError(f"--{name} must be {' or '.join(choices.split())}; found {quoted(flags[name])}")
    if flags["mode"] == "trans" or (number("forw", 0) and not number("forw") & 1):
        raise Unsupported("only forward convolutions are tuned")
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
    return Convolution(*shape, padding, stride, dilation, groups, _DTYPES[kind], (x, w, y), bool(number("bias", 0)))


def _read_flags(words: list[str]) -> dict[str, str]:
    flags = {name: default for name, (_, default) in (_FLAGS | _FIXED).items()}
    for flag, value in zip_longest(words[::2], words[1::2]):
        if flag not in _NAMES:
            hint = did_you_mean(flag, _NAMES) if len(flag) > 2 else ""  # any letter is as near as any other
            raise UkdError(f"MIOpenDriver has no flag {quoted(flag)}{hint}")
        if value is None or value in _NAMES:
            raise UkdError(f"{flag} has no value")
        flags[_NAMES[flag]] = value
    return flags
