"""Holds compiled programs to their source, as Python runs it."""

import copy
import functools

import numpy as np

from bwgmma.model.tile import jobs
from bwgmma.model.tile.constants import WORD
from bwgmma.model.tile.isa import INSTRUCTIONS, instruction_of
from bwgmma.model.tile.memory import PAGE, GlobalMemory
from bwgmma.model.tile.sequencer import Sequencer
from bwgmma.programs.compiler import program_of
from bwgmma.programs.compiler.settings import AT_START, CAPTURED, captured_in_mode
from bwgmma.programs.job import LINKS

MAX_WORDS, MAX_REGISTERS = jobs.PROGRAM_WORDS * 4 // 5, jobs.SEQUENCER_REGISTERS * 4 // 5


@functools.cache
def _decoded(word):
    instruction = instruction_of(word)
    count = sum(map(bool, (instruction.rs1, instruction.rs2, instruction.rd)))
    return instruction.name, count, instruction.flags_of(word)


@functools.cache
def _captured(name, mode):
    return captured_in_mode(CAPTURED[name], mode)


class Stream(list):
    """The instructions that do work, with their operands and the settings that they read. It can be a job's `tile`."""

    def __init__(self):
        self.settings, self.settings_issued = dict(AT_START), 0

    def __getattr__(self, name):
        if name not in INSTRUCTIONS:
            raise AttributeError(name)
        setattr(self, name, functools.partial(self._note, name))
        return getattr(self, name)

    def take(self, request):
        name, count, flags = _decoded(request.word)
        self._note(name, *(request.rs1, request.rs2_0, request.rd)[:count], **flags)

    def _note(self, name, *operands, **flags):
        if name.startswith("set_"):
            self.settings[name.removeprefix("set_")] = operands[0] & WORD
            self.settings_issued += 1
        else:
            captured = {each: self.settings.get(each) for each in _captured(name, operands[-1] & 0xFFFF)}
            self.append((name, [*filter(flags.get, flags)], [each & WORD for each in operands], captured))


def stream_of_source(job):
    job = copy.copy(job)
    job.tile = Stream()
    job.run()
    return job.tile


def stream_of_program(program, job):
    stream, record = Stream(), program.record(job)
    with GlobalMemory([range(PAGE, 4 * PAGE)]) as memory:
        memory.write(PAGE, np.array(record, "<u4"))
        memory.write(2 * PAGE, np.array(program.words, "<u4"))
        sequencer = Sequencer(memory, list, stream.take, PAGE, 2 * PAGE, program.sizes)
        assert sequencer.run(10**8) and not sequencer.fault
    return stream


def specialised(job, patched=()):
    """As the linker has it, which knows all but the links, the addresses that are present and the `patched` fields."""
    present = {name for name in job.address_fields() if getattr(job, name)}
    known = {name: getattr(job, name) for name in job.field_names() if name not in {*LINKS, *present, *patched}}
    return program_of(type(job), known, present)


def assert_program_follows_source(job, *, patched=(), flags=()):
    """Checks the linker's program, and the general one that knows only the `flags`. `None` leaves that out."""
    job = copy.copy(job)
    job.next_sizes = 0
    expected, program = stream_of_source(job), specialised(job, patched)
    assert expected
    assert len(program.words) <= MAX_WORDS and program.registers <= MAX_REGISTERS
    assert stream_of_program(program, job) == expected
    if flags is not None:
        general = program_of(type(job), {name: getattr(job, name) for name in flags})
        assert stream_of_program(general, job) == expected
