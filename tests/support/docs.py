"""Reads the README and the pages under docs/."""

import re

from tests.support.native import CHECKOUT

PAGES = [CHECKOUT / "README.md", *sorted((CHECKOUT / "docs").glob("*.md"))]
_FENCED = re.compile(r"^ *```(\w*)\n(.*?)^ *```\n", re.M | re.S)


def blocks(text, language):
    return [body for kind, body in _FENCED.findall(text) if kind == language]


def prose(text):
    return _FENCED.sub("", text)


def commands(text):
    lines = "".join(blocks(text, "sh")).replace("\\\n", "").splitlines()
    return [line.strip() for line in lines]


def snippets(text):
    """What stands in backticks, and each shell command."""
    return [*re.findall(r"`([^`]+)`", prose(text)), *commands(text)]


def words(text):
    return {word for each in snippets(text) for word in re.findall(r"\w+", each)}


def flags(texts):
    return {flag for each in texts for flag in re.findall(r"(?<![\w-])--?[a-zO][\w-]*", each)}


def sections(page):
    """The text under each heading, by its anchor."""
    found, anchor, fenced = {}, None, False
    for line in page.read_text().splitlines(keepends=True):
        fenced ^= line.lstrip().startswith("```")
        if line.startswith("#") and not fenced:
            anchor = re.sub(r"[^\w -]", "", line.lstrip("#").strip().lower()).replace(" ", "-")
        found[anchor] = found.get(anchor, "") + line
    return found


def read(*places):
    """Each is like `api.md`, or `api.md#llm`."""
    parts = (place.partition("#") for place in places)
    pages = ((CHECKOUT / "docs" / name, anchor) for name, _, anchor in parts)
    return "".join(sections(page)[anchor] if anchor else page.read_text() for page, anchor in pages)


def first_column(text):
    return " ".join(re.findall(r"^\| ([^|]*) \|", text, re.M))
