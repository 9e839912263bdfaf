"""The instructions' records against the model, which works out spans and faults without them."""

import copy

import numpy as np
import pytest
from tiles import DEFAULT, EVERYTHING, SMALL

from bwgmma.model.tile.isa import INSTRUCTIONS, SMEM_BASE, Fault, instruction_of
from bwgmma.model.tile.machine import TileModel
from bwgmma.model.tile.requests import Kind, issue
from bwgmma.tb.benches import programs, tile
from bwgmma.tb.benches.records import Numbers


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
