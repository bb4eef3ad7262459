"""What the manual points to exists: files, headings, commands and options."""

import re
from itertools import pairwise
from urllib.parse import unquote, urlsplit

import pytest

from tests.docs.pages import PAGES, fences, inlines, tokens

pytestmark = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def anchors(page):
    """As GitHub makes them."""
    headings = (title.content for opening, title in pairwise(tokens(page)) if opening.type == "heading_open")
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_every_relative_link_resolves(page):
    def resolves(link):
        target = page.parent / unquote(link.path) if link.path else page
        return target.exists() and (not link.fragment or unquote(link.fragment) in anchors(target))

    links = [urlsplit(url) for token in inlines(page) if (url := token.attrs.get("href") or token.attrs.get("src"))]
    assert [link.geturl() for link in links if not link.scheme and not resolves(link)] == []


def test_every_command_and_option_exists(page, ukd):
    """This covers the commands that cannot be run here, and those in running text."""
    code = [token.content for token in (*fences(page), *inlines(page)) if token.type in ("fence", "code_inline")]
    for name, rest in re.findall(r"(?m)^(?:\$ |\.venv/bin/)?ukd ([a-z]+)(.*)", "\n".join(code)):
        status, help = ukd(name, "--help")
        assert status == 0, f"ukd {name}"
        options = [set(re.findall(r"(?<![\w'-])--?[a-z][a-z-]*", text)) for text in (rest.partition("#")[0], help)]
        assert options[0] <= options[1], f"ukd {name}{rest}"
