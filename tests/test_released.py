"""What programs and designs written against a release rely on."""

import pkgutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from bwgmma.model.builds import UNITS
from bwgmma.model.tile.isa import INSTRUCTIONS
from bwgmma.model.tile.registers import REGISTERS
from bwgmma.moved import MOVED
from bwgmma.tb.designs import design_of

RELEASED = tomllib.loads(Path(__file__).with_name("released.toml").read_text())
IMPORTS = {
    "comparison": "plot_errors",
    "model.formats": "FP16",
    "model.tile.assembler": "assemble, disassemble",
    "model.tile.isa": "SMEM_BASE",
    "model.tile.machine": "TileModel",
    "model.tile.memory": "GlobalMemory",
    "model.tile.requests": "Link, Request, issue",
    "rtl.block": "Block",
    "rtl.convert.unit": "Convert",
    "rtl.dot.unit": "Dot",
    "rtl.mma": "Mma",
    "rtl.pipeline": "Pipeline",
    "rtl.softmax.unit": "Softmax",
    "rtl.tile.unit": "Tile",
    "rtl.verilog": "generate",
    "tb.benches.bench": "Run",
    "tb.benches.convert": "hard_inputs",
    "tb.benches.dot_cases": "random_cases",
    "tb.benches.softmax": "random_rows",
    "tb.drivers": "StreamSink, StreamSource",
    "tb.tile.link": "TileLink",
    "tb.traffic": "pauses",
}


def test_released_imports_work_in_a_fresh_interpreter():
    lines = [f"from bwgmma.{module} import {names}" for module, names in IMPORTS.items()]
    lines += ["import bwgmma.tb.tile.link", "bwgmma.tb.tile.link.TileLink", "from bwgmma.tb import drivers, traffic"]
    subprocess.run([sys.executable, "-c", "\n".join(lines)], check=True, timeout=120)


def test_an_old_name_gives_the_module_itself_and_not_a_copy():
    for old, new in (MOVED | {"bwgmma.tb.tile.link": "bwgmma.tb.sim.tile.link"}).items():
        assert pkgutil.resolve_name(old) is pkgutil.resolve_name(new)
        assert sys.modules[new].__spec__.name == new
    with pytest.raises(ModuleNotFoundError):
        __import__("bwgmma.tb.tile.nothing")


def test_register_offsets_and_encodings_stay():
    assert {name: REGISTERS[name].offset for name in RELEASED["registers"]} == RELEASED["registers"]
    assert len({each.offset for each in REGISTERS.values()}) == len(REGISTERS)
    assert {name: INSTRUCTIONS[name].bits for name in RELEASED["instructions"]} == RELEASED["instructions"]


@pytest.mark.parametrize("unit", RELEASED["ports"])
def test_a_default_build_keeps_its_ports_and_gains_no_input(unit):
    design, released = design_of(UNITS[unit]()), RELEASED["ports"][unit]
    assert list(design.inputs.items()) == list(released["inputs"].items())
    assert list(design.outputs.items())[: len(released["outputs"])] == list(released["outputs"].items())
