import re

import pytest

from tests.docs import regenerate
from tests.docs.pages import MANUAL, PAGES, ROOT, blocks, prose, text_of


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", [*PAGES, "CHANGELOG.md"])
def test_links_lead_somewhere(page):
    for link in re.findall(r"\]\((?!https:)([^)\s]+)\)", prose(page)):
        path, _, anchor = link.partition("#")
        target = ((ROOT / page).parent / path).resolve() if path else ROOT / page
        assert target.exists(), link
        assert not anchor or anchor in anchors(target), link


def test_the_readme_lists_every_page():
    table = text_of("README.md").partition("## The manual")[2]
    assert [page for page in MANUAL if f"]({page})" not in table] == []


def test_the_source_names_pages_that_exist():
    files = [path for path in (ROOT / "src").rglob("*") if path.suffix in (".py", ".toml")]
    named = {page for path in files for page in re.findall(r"docs/[\w/-]+\.md", path.read_text(encoding="utf-8"))}
    assert named
    assert named <= set(MANUAL)


@pytest.mark.parametrize("page", regenerate.GENERATED)
def test_generated_parts_are_up_to_date(page):
    assert text_of(page) == regenerate.GENERATED[page](page), "run python -m tests.docs.regenerate"


def test_the_op_that_the_architecture_shows_is_the_real_one():
    (shown,) = blocks("docs/internals/architecture.md", "py")
    for part in shown.split("\n\n"):
        comment, *lines = part.splitlines()
        source = (ROOT / "src/samebits/ops/statistics" / comment.split()[1]).read_text().splitlines()
        assert lines and set(lines) <= set(source), comment
