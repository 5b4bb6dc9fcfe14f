import re

import pytest

from tests.docs import regenerate
from tests.docs.pages import PAGES, ROOT, prose, text_of


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    for link in re.findall(r"\]\((?!https:)([^)\s]+)\)", prose(page)):
        path, _, anchor = link.partition("#")
        target = ((ROOT / page).parent / path).resolve() if path else ROOT / page
        assert target.exists(), link
        assert not anchor or anchor in anchors(target), link


def test_the_readme_lists_every_page():
    assert [page for page in PAGES[1:] if f"]({page}) |" not in text_of("README.md")] == []


@pytest.mark.parametrize("page", regenerate.GENERATED)
def test_generated_parts_are_up_to_date(page):
    assert text_of(page) == regenerate.GENERATED[page](page), "run python -m tests.docs.regenerate"
