"""The manual's Python runs, its Verilog compiles, and its links lead somewhere."""

import re
from pathlib import Path

import pytest

from bwgmma import DotConfig, TileConfig
from bwgmma.tb.designs import design_of
from bwgmma.tb.toolchain import icarus, process, tools

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


@pytest.mark.parametrize(
    "page", [page for page in PAGES if "```python" in page.read_text()], ids=lambda page: page.name
)
def test_python_examples_run(page):
    for code in re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL):
        exec(code, {})


def test_the_drivers_example_compiles_and_runs(command):
    [code] = re.findall(r"```c\n(.*?)```", (ROOT / "docs/reference/jobs.md").read_text(), re.DOTALL)
    Path("k.c").write_text(code)
    command("compile", "k.c", "-o", "k.elf")
    assert command.json("run", "k.elf")["instructions"] == 1


def compile_example(page, config, folder):
    """Icarus warns of an input that floats, and of a port whose width is wrong."""
    [code] = re.findall(r"```verilog\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)
    (folder / "example.v").write_text(code)
    (folder / "design.v").write_text(design_of(config).text)
    tool = tools.find(tools.ICARUS)
    command = [tool.path, "-g2005", "-Wportbind", "-Wimplicit", "-o", "example", "example.v", "design.v"]
    assert process.run(command, cwd=folder, env=tool.environment()).strip() == ""
    return folder / "example"


def test_the_dot_example_prints_65(tmp_path):
    printed = process.run([icarus.runner(), compile_example("reference/verilog.md", DotConfig(), tmp_path)])
    assert re.findall(r"^\w{8}$", printed, re.MULTILINE) == ["42820000"]


def test_the_tile_example_connects_every_input(tmp_path):
    assert compile_example("reference/tile.md", TileConfig(), tmp_path).exists()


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
