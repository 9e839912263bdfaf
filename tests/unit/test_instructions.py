"""The instructions' encodings, and their records against the tile's model, which works out spans and faults itself."""

import collections
import copy

import numpy as np
import pytest

from bwgmma.model.tile.assembler import assemble, disassemble, register_fields
from bwgmma.model.tile.isa import INSTRUCTIONS, SMEM_BASE, Fault, instruction_of
from bwgmma.model.tile.machine import TileModel
from bwgmma.model.tile.requests import Kind, issue
from bwgmma.tb.benches import programs, tile
from bwgmma.tb.benches.records import Numbers
from tests.support.tiles import DEFAULT, EVERYTHING, SMALL


def outside(model, spans):
    """For TMEM and for SMEM, whether each byte lies outside all the spans."""
    addresses = np.arange(len(model.tmem)), SMEM_BASE + np.arange(len(model.smem))
    return [~np.any([at < 0, *((span.start <= at) & (at < span.stop) for span in spans)], axis=0) for at in addresses]


@pytest.mark.parametrize("config", [DEFAULT, SMALL, EVERYTHING], ids=["default", "small", "everything"])
def test_a_record_foretells_the_fault_and_all_that_is_read_and_written(rng, config):
    carried_out = set()
    with tile.memory_for(config) as memory:
        model = TileModel(config, memory)
        for request in programs.ProgramWriter(config, 7).program(4000):
            instruction = instruction_of(request.word) if request.kind == Kind.INSTRUCTION else None
            if not (instruction and instruction.engine):
                model.exchange([request])
                continue
            numbers = Numbers(config, model.settings | {"rs1": request.rs1, "rs2": request.rs2_0, "rd": request.rd})
            foretold = numbers.fault_of(instruction)
            touched = [numbers.span(each) for each in numbers.used(instruction.accesses.values())] * (not foretold)
            written = [numbers.span(each) for each in numbers.used([instruction.destination])] * (not foretold)

            # A twin has noise in every byte that the record does not name, and must get the same result.
            model.exchange([issue("clear_fault")])
            twin, before = copy.copy(model), (model.tmem.copy(), model.smem.copy())
            twin.registers = dict(model.registers)
            twin.tmem, twin.smem = (
                np.where(unnamed, rng.integers(0, 256, len(old), np.uint8), old)
                for old, unnamed in zip(before, outside(model, touched), strict=True)
            )
            assert twin.execute(request) == model.execute(request), tile.show(request)
            assert model.registers["fault"] in (foretold, foretold or Fault.BUS), tile.show(request)
            memories = zip(
                before, (model.tmem, model.smem), (twin.tmem, twin.smem), outside(model, written), strict=True
            )
            for old, new, twins, kept in memories:
                assert np.array_equal(new[kept], old[kept]), tile.show(request)
                assert np.array_equal(new[~kept], twins[~kept]), tile.show(request)
            carried_out |= {instruction.name} if not foretold else set()
    assert carried_out == {
        name for name, each in INSTRUCTIONS.items() if each.engine and (config.vector or "vector_" not in name)
    }


def test_random_programs_carry_out_every_instruction_and_meet_every_fault():
    outcomes = collections.Counter()
    with tile.memory_for(EVERYTHING) as memory:
        model = TileModel(EVERYTHING, memory)
        for request in programs.ProgramWriter(EVERYTHING, 3).program(8000):
            if request.kind == Kind.INSTRUCTION:
                model.exchange([issue("clear_fault"), request])
                outcomes[Fault(model.registers["fault"]) or instruction_of(request.word).name] += 1
    assert {*INSTRUCTIONS, *Fault} - {Fault.NONE} == {name for name, count in outcomes.items() if count >= 5}


def test_wu_encodings():
    assert assemble("bwgmma x3, x1, x2") == 0x0020_81FB
    assert assemble("bwgmma_wait") == 0x0000_107B
    assert assemble("tcgen05_cp a0, a1") == 0x00B5_207B
    assert assemble("tcgen05_cp_wait") == 0x0000_307B
    assert assemble("tcgen05_cb a0, a1") == 0x00B5_607B
    assert assemble("tmem_softmax t0, t1, t2") == 0x6073_32AB


def test_assembly_round_trips():
    for name, instruction in INSTRUCTIONS.items():
        operands = ["a0", "s11", "t3"][: len(register_fields(instruction))] + [
            f"{flag}=1" for flag, _ in instruction.flags
        ]
        line = f"{name} {', '.join(operands)}".strip()
        assert disassemble(assemble(line)) == line
    assert disassemble(0x13) == ".word 0x00000013" and assemble(".word 0x13") == 0x13
    for line in (
        "bwgmma a0, a1",
        "mma a0",
        "tmem_ld a0, x32",
        "convert_word a0, a1, a2, byte_sel=4",
        "rescale a0, a1, a2, a3",
    ):
        with pytest.raises(ValueError, match=r"takes the registers|no instruction|must be from|has no flag"):
            assemble(line)
