"""The errors that ukd raises on purpose. Each message is written for the user, and needs no traceback."""

from collections.abc import Iterable


class UkdError(Exception):
    """Base of every error that ukd raises."""


class GraphError(UkdError):
    """A graph cannot be read, built or written."""


def nearest(word: str, choices: Iterable[str]) -> str | None:
    import difflib

    by_folded = {choice.casefold(): choice for choice in choices}
    close = difflib.get_close_matches(word.casefold()[:100], by_folded, n=1)
    return by_folded[close[0]] if close else None


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    """The end of a message that offers the nearest choice, or nothing when none is near."""
    choice = nearest(word, choices)
    return f'; did you mean "{choice}"?' if choice else ""


def install_hint(extra: str) -> str:
    """By path, since a package index may give someone else's package of this name."""
    return f'install the {extra} extra: pip install ".[{extra}]" in a checkout of ukd'
