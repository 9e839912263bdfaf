"""What compiled kernels, firmware and designs that hold our Verilog rely on."""

import tomllib

import pytest

from bwgmma.model.builds import UNITS
from bwgmma.model.tile.isa import INSTRUCTIONS
from bwgmma.model.tile.registers import REGISTERS
from bwgmma.tb.designs import design_of
from tests.support.paths import STORED

RELEASED = tomllib.loads((STORED / "released.toml").read_text())


def test_register_offsets_and_encodings_stay():
    assert {name: REGISTERS[name].offset for name in RELEASED["registers"]} == RELEASED["registers"]
    assert len({each.offset for each in REGISTERS.values()}) == len(REGISTERS)
    assert {name: INSTRUCTIONS[name].bits for name in RELEASED["instructions"]} == RELEASED["instructions"]


@pytest.mark.parametrize("unit", RELEASED["ports"])
def test_a_default_build_keeps_its_ports_and_gains_no_input(unit):
    design, released = design_of(UNITS[unit]()), RELEASED["ports"][unit]
    assert list(design.inputs.items()) == list(released["inputs"].items())
    assert list(design.outputs.items())[: len(released["outputs"])] == list(released["outputs"].items())
