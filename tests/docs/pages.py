"""The manual's pages, and the code blocks in them."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[2]
MANUAL = sorted(page.relative_to(ROOT).as_posix() for page in (ROOT / "docs").rglob("*.md"))
PAGES = ["README.md", "CONTRIBUTING.md", *MANUAL]
_BLOCK = re.compile(r"^```(\w*)\n(.*?)^```$", re.DOTALL | re.MULTILINE)


def text_of(page):
    return (ROOT / page).read_text(encoding="utf-8")


def blocks(page, *languages):
    return [code for language, code in _BLOCK.findall(text_of(page)) if language in languages]


def prose(page):
    return _BLOCK.sub("", text_of(page))
