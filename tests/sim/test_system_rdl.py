"""The register map as `systemrdl-compiler` reads it, against the table and against the RTL."""

import pytest
from systemrdl import RDLCompiler, warnings

from bwgmma.firmware.system_rdl import system_rdl
from bwgmma.model.tile.memory import GlobalMemory
from bwgmma.model.tile.registers import REGISTER_BASE, REGISTERS
from bwgmma.model.tile.requests import bus_read, bus_write
from bwgmma.tb.sim.tile.link import TileLink
from tests.support.tiles import DEFAULT


@pytest.fixture(scope="module")
def registers(tmp_path_factory):
    (path := tmp_path_factory.mktemp("rdl") / "tile.rdl").write_text(system_rdl())
    compiler = RDLCompiler(error_flags=warnings.ALL & ~warnings.MISSING_RESET)
    compiler.compile_file(str(path))
    return {node.inst_name: node for node in compiler.elaborate().top.registers()}


def test_offsets_access_and_fields_are_those_of_the_table(registers):
    assert registers.keys() == REGISTERS.keys()
    for name, node in registers.items():
        register = REGISTERS[name]
        assert node.absolute_address == register.offset
        assert {field.get_property("sw").name for field in node.fields()} == {register.access}
        assert tuple((each.inst_name, each.width) for each in node.fields()) == (register.fields or (("value", 32),))
    awcache = registers["axi_attributes"].get_child_by_name("awcache")
    assert (awcache.msb, awcache.lsb, awcache.get_property("reset")) == (7, 4, 0b0010)


def test_the_rtl_has_its_resets_and_keeps_the_bits_of_its_fields(registers):
    with GlobalMemory([]) as memory, TileLink(DEFAULT, "verilator", memory) as link:
        for name, node in registers.items():
            address, fields = REGISTER_BASE + node.absolute_address, node.fields()
            [value] = link.exchange([bus_read(address)]).bus
            assert (value is not None) == node.has_sw_readable, name
            if fields[0].get_property("reset") is not None:
                assert value == sum(field.get_property("reset") << field.lsb for field in fields), name
            if node.has_sw_readable:
                kept = sum(2**field.width - 1 << field.lsb for field in fields)
                written, value = link.exchange([bus_write(address, 2**32 - 1), bus_read(address)]).bus
                assert (written, value) == (0, kept) if node.has_sw_writable else written is None, name
