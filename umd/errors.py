"""The errors that ukd raises on purpose. Each message is written for the user, and needs no traceback."""

from collections.abc import Iterable


class UkdError(Exception):
    """Base of every error that ukd raises."""


class GraphError(UkdError):
    """A graph cannot be read, built or written."""


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    """The end of a message that offers the nearest choice, or nothing when none is near."""
    import difflib

    by_folded = {choice.casefold(): choice for choice in choices}
    nearest = difflib.get_close_matches(word.casefold()[:100], by_folded, n=1)
    return f'; did you mean "{by_folded[nearest[0]]}"?' if nearest else ""
