"""The names that people give to the columns of a shape table."""

import re
from itertools import product

from uhd.timings.csv_files import CsvFile
from umd.files.diagnostics import quoted
from umd.files.errors import UkdError, did_you_mean

# Our name for each column, and its other spellings. Case and punctuation do not count.
_SPELLINGS = {
    "n": "batch batch_size mb minibatch bs",
    "c": "channels ic ci cin in_c in_ch in_channels input_channels",
    "k": "filters num_filters oc co cout out_c out_ch out_channels output_channels",
    "d": "depth",
    "h": "height",
    "w": "width",
    "t": "kt",
    "r": "y",
    "s": "x",
    "filter_size": "kernel_size ksize",
    "pad": "pads padding",
    "stride": "strides conv_stride",
    "stride_h": "u",
    "stride_w": "v",
    "dil": "dilation dilations",
    "dil_h": "l",
    "dil_w": "j",
    "out_h": "p",
    "out_w": "q",
    "groups": "g group num_groups n_groups group_count",
    "spatial_dim": "",
    "dtype": "data_type precision",
    "layout": "data_layout data_format",
    "in_layout": "input_layout",
    "fil_layout": "filter_layout weight_layout",
    "out_layout": "output_layout",
    "bias": "has_bias use_bias with_bias",
    "relu": "has_relu use_relu with_relu",
    "direction": "dir",
    "forw": "",
    "source": "",
}
# Each axis's letter, and that of the filter's extent along it.
AXES = {"d": "t", "h": "r", "w": "s"}
_AXIS_WORDS = {"d": "depth", "h": "height", "w": "width"}
# The words that make a column's name when an axis comes before or after them, as in "h_stride".
_PER_AXIS = {
    "{axis}": "i in input",
    "{taps}": "k f fil filter kernel",
    "pad_{axis}": "p pad padding",
    "stride_{axis}": "s stride conv_stride",
    "dil_{axis}": "dil dilation",
    "out_{axis}": "o out output",
}
# A column with such a word in its name, or such a value, may change the problem. Tools disagree on the short names:
# "dh" counts from 0 in some and from 1 in others.
_SIGNIFICANT_NAME = re.compile(
    r"(?:^|_)(?:pad|strid|dil|group|layout|dtype|data_?type|precision|bias|relu|activation|transpos|depthwise|dims)"
    r"|(?:stride|pad|padding|dilation|groups)s?(?:$|_)|^(?:[bfz]|d[dhw])$"
)
_SIGNIFICANT_VALUE = re.compile(
    r"b?f(?:p|loat)?(?:16|32)|float|half|int8|n(?:cd?hw|d?hwc)|(?:bwd|backward)\w*|wrw|[dw]grad|trans(?:posed?)?|deconv",
    re.IGNORECASE,
)


def letters(name: str) -> str:
    return re.sub(r"[\W_]", "", name.casefold())


def _meanings() -> dict[str, str]:
    meanings = {}
    for (template, words), (axis, taps) in product(_PER_AXIS.items(), AXES.items()):
        ours = template.format(axis=axis, taps=taps)
        for word, along in product(map(letters, words.split()), (axis, _AXIS_WORDS[axis])):
            meanings[word + along] = meanings[along + word] = ours
    # This is a row's number far more often than it is the input's depth.
    del meanings["id"]
    for ours, others in _SPELLINGS.items():
        meanings |= dict.fromkeys(map(letters, [ours, *others.split()]), ours)
    return meanings


_MEANINGS = _meanings()


def meaning(name: str) -> str:
    """Our name for a column, or an empty string if it is not one of ours."""
    return _MEANINGS.get(letters(name), "")


def find_columns(csv: CsvFile) -> dict[str, str]:
    """The file's name for each column that is read, by ours. Raises if leaving out the rest may change a problem."""
    columns: dict[str, str] = {}
    for name in csv.names:
        if not (ours := meaning(name)):
            check_ignorable(csv, name)
        elif columns.setdefault(ours, name) != name:
            both = f"{quoted(columns[ours])} and {quoted(name)}"
            raise UkdError(f"{csv.path}: the column {quoted(ours)} is repeated, as {both}")
    for needed in "ncwk" if "filter_size" in columns else "ncwks":
        if needed not in columns:
            raise UkdError(f'{csv.path}: a shape table has the columns n, c, h, w, k, r and s; "{needed}" is missing')
    has_padding = any(ours.startswith("pad") for ours in columns)
    if {"p", "y"} <= set(map(letters, csv.names)) and not has_padding:
        raise UkdError(f'{csv.path}: "p" may be the padding or the output\'s height; name it "pad_h" or "out_h"')
    return columns


def check_ignorable(csv: CsvFile, name: str) -> None:
    """Raises if the name or the values of a column that is not read suggest that it changes the problem."""
    words = re.sub(r"\W+|(?<=[a-z])(?=[A-Z])", "_", name).casefold()
    values = sorted(filter(_SIGNIFICANT_VALUE.fullmatch, set(csv.texts(name))))
    if values or _SIGNIFICANT_NAME.search(words):
        example = f", which holds {quoted(values[0])}," if values else ""
        hint = did_you_mean(name, sorted(set(_MEANINGS.values()))) if len(name) > 2 else ""
        raise UkdError(
            f"{csv.path}: the column {quoted(name)}{example} may change the problem, and cannot be read; "
            f"rename or remove it{hint}"
        )
