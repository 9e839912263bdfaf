"""The manual's links and paths lead somewhere, and its generated tables are up to date."""

import re

import pytest

from docs.tables import refreshed
from tests.support.paths import PAGES, ROOT


def test_the_folders_and_files_that_it_names_exist():
    folders = "|".join(path.name for path in ROOT.iterdir() if (path / "__init__.py").exists())
    named = {name for page in PAGES for name in re.findall(rf"`((?:{folders}|tests)/[\w/.]*)`", page.read_text())}
    assert "model/tile/isa.py" in named
    assert [name for name in named if not (ROOT / name).exists()] == []


def test_links_lead_to_files_and_headings():
    for page in PAGES:
        for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            assert target.exists(), f"{page.name}: {path}"
            if anchor:
                headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
                assert anchor in [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings]


@pytest.mark.parametrize("page", ["instructions.md", "jobs.md", "tile.md", "vector.md"])
def test_the_reference_pages_follow_the_tables(page):
    text = (ROOT / "docs/reference" / page).read_text()
    assert "<!-- table" in text and refreshed(text) == text, "run `make docs`"
