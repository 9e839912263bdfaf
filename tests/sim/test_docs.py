"""The manual's Python runs, and its C and Verilog compile."""

import re
from pathlib import Path

import pytest

from bwgmma import TileConfig
from bwgmma.tb.designs import design_of
from bwgmma.tb.toolchain import process, tools
from tests.support.paths import PAGES, ROOT


@pytest.mark.parametrize(
    "page", [page for page in PAGES if "```python" in page.read_text()], ids=lambda page: str(page.relative_to(ROOT))
)
def test_python_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for code in re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL):
        exec(code, {})


def test_the_drivers_example_compiles_and_runs(command):
    [code] = re.findall(r"```c\n(.*?)```", (ROOT / "docs/reference/jobs.md").read_text(), re.DOTALL)
    Path("k.c").write_text(code)
    command("compile", "k.c", "-o", "k.elf")
    assert command.json("run", "k.elf")["instructions"] == 1


def strict_icarus(folder, *files):
    """Icarus warns of an input that floats, and of a port whose width is wrong."""
    tool = tools.find(tools.ICARUS)
    command = [tool.path, "-g2005", "-Wportbind", "-Wimplicit", "-o", "example", *files]
    return process.run(command, cwd=folder, env=tool.environment()).strip()


@pytest.mark.parametrize("page", ["units/array.md", "units/softmax.md", "units/converter.md"])
def test_a_units_verilog_example_prints_what_its_page_shows(page, command, users_environment):
    pattern = r"as\s`(\w+\.v)`\.\n\n```verilog\n(.*?)```\n\n```console\n\$ bwgmma (.*?)\n\$ (.*?)\n(.*?)```"
    text = (ROOT / "docs" / page).read_text()
    examples = re.findall(pattern, text, re.DOTALL)
    assert 0 < len(examples) == text.count("```verilog")
    for name, code, generate, simulate, shown in examples:
        Path(name).write_text(code)
        command(*generate.split())
        assert strict_icarus(Path(), *re.findall(r"\w+\.v\b", simulate)) == ""
        assert process.run(["sh", "-c", simulate], env=users_environment).strip() == shown.strip()


def test_the_tile_example_connects_every_input(tmp_path):
    [code] = re.findall(r"```verilog\n(.*?)```", (ROOT / "docs/reference/tile.md").read_text(), re.DOTALL)
    (tmp_path / "example.v").write_text(code)
    (tmp_path / "design.v").write_text(design_of(TileConfig()).text)
    assert strict_icarus(tmp_path, "example.v", "design.v") == ""
