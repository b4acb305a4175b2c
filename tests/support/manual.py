"""The README and the manual, as parsed Markdown."""

import re
import shlex
from pathlib import Path

from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def _parse_tokens(page):
    return MarkdownIt().enable("table").parse(page.read_text("utf-8"))


def get_code_blocks(page):
    """Return the language and text of each fenced block."""
    return [(token.info, token.content) for token in _parse_tokens(page) if token.type == "fence"]


def parse_commands(block):
    """Return the arguments of each command in a shell block."""
    lines = (shlex.split(line, comments=True) for line in block.replace("\\\n", " ").splitlines())
    return [arguments for arguments in lines if arguments]


def get_links(page):
    """Return the targets of the links and images."""
    inline = (child for token in _parse_tokens(page) for child in token.children or ())
    return [target for child in inline if (target := child.attrGet("href") or child.attrGet("src"))]


def get_anchors(page):
    """Return the anchor that GitHub generates for each heading."""
    tokens = _parse_tokens(page)
    titles = (tokens[index + 1].content for index, token in enumerate(tokens) if token.type == "heading_open")
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}
