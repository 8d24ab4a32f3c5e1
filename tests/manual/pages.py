"""Reads the pages of the manual, and the fenced blocks in them."""

import re
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[2]
PAGES = ["README.md", *sorted(page.relative_to(ROOT).as_posix() for page in ROOT.glob("docs/**/*.md"))]
FENCE = re.compile(r"^```(\w*)\n(.*?)^```", re.S | re.M)


class Block(NamedTuple):
    language: str
    text: str

    @property
    def file_name(self):
        comment = re.match(r"# ([\w-]+\.\w+)\n", self.text)
        return comment[1] if comment else None


def read(page):
    return (ROOT / page).read_text(encoding="utf-8")


def blocks(page, *languages):
    found = [Block(*match) for match in FENCE.findall(read(page))]
    return [block for block in found if not languages or block.language in languages]


def first_line_not_printed(shown, printed, varies=()):
    """Gives the first line of the output that a page shows which is not in what was printed, or None if all are.

    Lines must follow each other, except across a blank line or a line of `...`. Spaces and wrapping do not count.
    Where one of the patterns in `varies` matches the page, anything else that it matches may have been printed.
    """
    printed = " ".join(printed.split())
    for passage in filter(None, re.split(r"^(?:\.\.\.)?\n", shown, flags=re.M)):
        lines = passage.splitlines()
        found = re.search(_pattern_of(lines, varies), printed)
        if not found:
            beginnings = (lines[:count] for count in range(1, len(lines) + 1))
            return next(start[-1] for start in beginnings if not re.search(_pattern_of(start, varies), printed))
        printed = printed[found.end() :]
    return None


def _pattern_of(lines, varies):
    """Gives a pattern for these lines: their own text, with each piece that varies replaced by its pattern."""
    text = " ".join(" ".join(lines).split())
    any_varying = "|".join(f"(?P<p{index}>{piece})" for index, piece in enumerate(varies)) or "(?!)"
    pattern, end = "", 0
    for match in re.finditer(any_varying, text):
        varying = varies[int(match.lastgroup.removeprefix("p"))]
        pattern += re.escape(text[end : match.start()]) + f"(?:{varying})"
        end = match.end()
    return rf"(?<!\S){pattern}{re.escape(text[end:])}(?!\S)"
