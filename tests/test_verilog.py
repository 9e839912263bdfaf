"""What users of the generated files rely on."""

import os
import re
import subprocess
import sys

import pytest

from bwgmma.model.config import UNITS, MmaConfig
from bwgmma.tb import process, tools
from bwgmma.tb.designs import design_of


def modules(text):
    return re.findall(r"^module ([^(]+)\(", text, re.MULTILINE)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Every unit, from a process of its own with another hash seed."""
    folder = tmp_path_factory.mktemp("verilog")
    command = [sys.executable, "-m", "bwgmma", "verilog", "all", "-o", folder]
    subprocess.run(command, env=os.environ | {"PYTHONHASHSEED": "123"}, check=True, timeout=600)
    return folder


def test_each_file_is_reproducible_plain_and_named_after_its_top(folder):
    for unit, config in UNITS.items():
        text = (folder / f"bwgmma_{unit}.v").read_text()
        assert text == design_of(config()).text
        assert modules(text)[0] == f"bwgmma_{unit}"
        assert all(re.fullmatch(rf"bwgmma_{unit}(_\w+)?", name) for name in modules(text))
        assert not re.search(r"\binitial\b|^\s*reg [^;]*=|\(\*|\.py", text, re.MULTILINE)


def test_all_files_compile_together_with_a_second_prefix(folder, command):
    command("verilog", "softmax", "--prefix", "acme", "--lanes", 2, "--max-row", 64)
    icarus = tools.find(tools.ICARUS)
    sources = [*folder.glob("*.v"), "acme_softmax.v"]
    assert (
        process.run([icarus.path, "-g2005", "-o", "all.vvp", *sources], env=icarus.environment()).strip()
        == ""
    )


def test_sixteen_dot_units_share_one_module():
    text = design_of(MmaConfig()).text
    [dot] = [name for name in modules(text) if "dot" in name]
    assert len(re.findall(rf"^  {dot} ", text, re.MULTILINE)) == 16
