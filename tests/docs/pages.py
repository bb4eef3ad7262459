"""The manual, as the tests read it."""

from functools import cache
from pathlib import Path

from markdown_it import MarkdownIt

REPOSITORY = Path(__file__).parents[2]
PAGES = [REPOSITORY / "README.md", *sorted((REPOSITORY / "docs").glob("*.md"))]


@cache
def tokens(page):
    return MarkdownIt().enable("table").parse(page.read_text("utf-8"))


def fences(page):
    return [token for token in tokens(page) if token.type == "fence"]


def inlines(page):
    return [child for token in tokens(page) for child in token.children or ()]
