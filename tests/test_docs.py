"""The manual's Python runs, its Verilog compiles, and its links lead somewhere."""

import re
import subprocess
from pathlib import Path

import pytest

from bwgmma import TileConfig
from bwgmma.tb.designs import design_of
from bwgmma.tb.toolchain import process, tools

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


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


@pytest.mark.parametrize("page", ["guides/hardware.md", "guides/verification.md"])
def test_a_guides_commands_print_what_it_shows(page, tmp_path, users_environment):
    """Three dots stand for anything."""
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    blocks = "".join(re.findall(r"```console\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL))
    steps = re.findall(r"^\$ (.*)\n((?:(?!\$ ).*\n)*)", blocks, re.MULTILINE)
    assert len(steps) > 5
    for line, shown in steps:
        done = subprocess.run(
            line, shell=True, cwd=tmp_path, env=users_environment, capture_output=True, text=True, timeout=1200
        )
        pattern = ".*".join(map(re.escape, shown.strip().split("...")))
        assert re.fullmatch(pattern, done.stdout.strip(), re.DOTALL), (line, done.stdout, done.stderr)
        assert done.returncode == ("error" in shown or "failing" in shown), (line, done.stderr)


def test_the_tile_example_connects_every_input(tmp_path):
    [code] = re.findall(r"```verilog\n(.*?)```", (ROOT / "docs/reference/tile.md").read_text(), re.DOTALL)
    (tmp_path / "example.v").write_text(code)
    (tmp_path / "design.v").write_text(design_of(TileConfig()).text)
    assert strict_icarus(tmp_path, "example.v", "design.v") == ""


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
