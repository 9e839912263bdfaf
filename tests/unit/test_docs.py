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


@pytest.mark.parametrize("page", ["instructions.md", "jobs.md", "networks.md", "tile.md", "vector.md"])
def test_the_reference_pages_follow_the_tables(page):
    text = (ROOT / "docs/reference" / page).read_text()
    assert "<!-- table" in text and refreshed(text) == text, "run `make docs`"


def test_the_test_plan_names_each_file_of_tests():
    plan = (ROOT / "docs/reference/testing.md").read_text().split("| `unit` | `sim` | `flow` |")[1].split("\n\n")[0]
    rows = [line.split("|")[3:6] for line in plan.splitlines()[2:]]
    for folder, cells in zip(("unit", "sim", "flow"), zip(*rows, strict=True), strict=True):
        present = {path.stem.removeprefix("test_") for path in (ROOT / "tests" / folder).glob("test_*.py")}
        assert set(re.findall(r"`(\w+)`", "".join(cells))) == present, folder
