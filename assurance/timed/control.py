"""Stretches for the sequencer and the registers."""

import numpy as np

from assurance.timed.script import CONFIG, DATA, LONG_JOBS, SMEM, TMEM, Sampled, Script, Steps
from bwgmma.model.tile import jobs, registers
from bwgmma.model.tile.config import KIB
from bwgmma.model.tile.isa import FRAGMENT, INSTRUCTIONS, LANES, SETTINGS, WORD
from bwgmma.model.tile.jobs import Op, encode
from bwgmma.model.tile.registers import REGISTER_BASE, REGISTERS, address_of
from bwgmma.model.tile.requests import Request, bus_read, bus_write, issue, shape
from bwgmma.tb.benches.jobs import ARITHMETIC, CONDITIONS, JobWriter, issuing
from bwgmma.tb.benches.programs import CODES, ProgramWriter

SLOT = 8 * KIB
LAST = jobs.SEQUENCER_REGISTERS - 1
TIMED = {"status", *registers.COUNTERS}
NAMES = {each.offset: name for name, each in REGISTERS.items()}


def random_program(script: Script, length: int) -> Steps:
    yield from ProgramWriter(CONFIG, script.seed).program(length)


def short_jobs(script: Script, count: int) -> Steps:
    writer = JobWriter(script.rng, CONFIG, CODES)
    for _ in range(count):
        yield from writer.chain(script.rng.choice([5, 20, 60]))


def long_jobs(script: Script, count: int) -> Steps:
    """They use every register and any word of the program, and show each register at the end."""
    rng = script.rng
    for slot in LONG_JOBS[::SLOT][:count]:
        size = rng.choice([jobs.PROGRAM_WORDS, rng.randint(400, jobs.PROGRAM_WORDS)])
        shown = [word for n in range(LAST) for word in _showing(n)]
        ending = [*shown, encode(Op.CONSTANT, d=0), encode(Op.HOLD, a=0), encode(Op.END)]
        length = size - len(ending)
        program = [_any_word(script, place, length) for place in range(length)] + ending
        if rng.random() < 0.4:
            program[-1] = rng.choice([0, issuing("run_job"), encode(Op.CONSTANT)])
        values = [rng.choice([0, 1, WORD, 1 << rng.randrange(32), *[rng.getrandbits(32)] * 4]) for _ in range(LAST + 1)]
        yield _placed(script, slot + FRAGMENT * rng.randrange(128), values, program)
        yield from _job_status()
        yield from script.record(TMEM[: 4 * LAST])


def _showing(register: int) -> list[int]:
    return [encode(Op.CONSTANT, d=LAST, constant=4 * register), issuing("store_word", LAST, register)]


def _any_word(script: Script, place: int, length: int) -> int:
    rng = script.rng
    kind, (d, a, b) = rng.random(), rng.choices(range(LAST + 1), k=3)
    if kind < 0.12:
        target = min(place + rng.choice([1, 2, 3, 3, rng.randint(1, 30)]), length)
        return encode(rng.choice(CONDITIONS), a=a, b=rng.choice([a, b, b]), target=target)
    if kind < 0.25:
        return encode(Op.CONSTANT, d=d, constant=rng.randrange(-(2**19), 2**19))
    op = rng.choice([*ARITHMETIC, Op.ADD, Op.XOR, Op.SUBTRACT])
    if kind < 0.5:
        return encode(op + jobs.IMMEDIATE, d=d, a=a, immediate=rng.randrange(-4096, 4096))
    return encode(op, d=rng.choice([a, d]), a=a, b=b)


def _placed(script: Script, record: int, values: list[int], program: list[int]) -> Request:
    start = record + FRAGMENT * -(-len(values) // jobs.WORDS_A_FRAGMENT)
    script.contents |= {record: np.array(values, "<u4"), start: np.array(program, "<u4")}
    return issue("run_job", record, start, jobs.job_sizes(len(values), len(program)))


def _job_status() -> Steps:
    yield bus_read(SMEM.start)  # It waits for the job.
    yield from (bus_read(address_of(name)) for name in registers.JOB_FAULT)
    yield bus_write(address_of("control"), registers.ACKNOWLEDGE_JOB)


def stopped_jobs(script: Script, count: int) -> Steps:
    """Endless jobs are stopped as they are fetched, and at any word. What they do is the same on every turn."""
    rng = script.rng
    values = [0, DATA.start, shape(1, 64), WORD]
    loops = (
        [encode(Op.JUMP, target=0)],
        [encode(Op.MULTIPLY, d=4, a=3, b=3), encode(Op.JUMP, target=0)],
        [issuing("set_seed", 3), encode(Op.JUMP, target=0)],
        [encode(Op.HOLD, a=2), issuing("copy_in", 0, 1), encode(Op.JUMP, target=1)],
    )
    for n in range(count):
        yield issue("copy_in", *values[:3])
        yield bus_write(address_of("interrupts"), rng.getrandbits(1))
        yield bus_read(SMEM.start)
        yield _placed(script, LONG_JOBS[-SLOT] + 256 * (n % len(loops)), values, loops[n % len(loops)])
        yield rng.choice([rng.randint(20, 100), rng.randint(100, 400)])
        yield from (_read(name) for name in ("status", "setting_seed"))
        yield bus_write(address_of("control"), registers.STOP_JOB)
        yield bus_read(SMEM.start)
        yield 1
        yield from (Sampled(*bus_read(address_of(name))) for name in ("job_fault_place", "status"))
        yield from (bus_read(address_of(name)) for name in ("job_fault", "job_fault_record"))
        yield bus_write(address_of("control"), registers.ACKNOWLEDGE_JOB)


def _read(name: str) -> Request:
    return _read_at(address_of(name))


def _read_at(address: int) -> Request:
    """A read over the bus does not wait for earlier instructions, so it may or may not see their fault."""
    name = NAMES.get(address % 2**registers.OFFSET_BITS - REGISTER_BASE)
    return Sampled(*bus_read(address)) if name in (*TIMED, *registers.FAULT) else bus_read(address)


def _settings_across_a_job(script: Script) -> Steps:
    """The host sees its own before a job, while one runs, and after it."""
    reads = [_read(f"setting_{name}") for name in SETTINGS]
    yield from (bus_read(SMEM.start), *reads)
    yield from (_placed(script, LONG_JOBS.start, [0], [encode(Op.JUMP, target=0)]), 100, *reads)
    yield from (bus_write(address_of("control"), registers.STOP_JOB), bus_read(SMEM.start), *reads)
    yield bus_write(address_of("control"), registers.ACKNOWLEDGE_JOB)


def window(script: Script, count: int) -> Steps:
    """Its registers are written in any order, and keep their values for the next instruction."""
    rng = script.rng
    for n in range(count):
        start, size = rng.choice(TMEM[:-KIB:FRAGMENT]), FRAGMENT * rng.randint(1, 8)
        operands = {"rs1": start, "rs2_0": rng.choice(DATA[:-KIB:FRAGMENT]), "rd": shape(1, size)}
        operands |= {name: rng.getrandbits(REGISTERS[name].bits) for name in ("mask", "rs2_1", "rs2_2", "rs2_3")}
        for name in rng.sample(list(operands), rng.randint(1, len(operands)) if n else len(operands)):
            yield bus_write(address_of(name), operands[name])
        for name in rng.choices(["copy_in", "store_word", "load_word", "tmem_ld"], k=2):
            yield bus_write(address_of("instruction"), INSTRUCTIONS[name].bits)
            yield from (bus_read(address_of(f"answer_{lane}")) for lane in range(LANES))


def register_map(script: Script, rounds: int) -> Steps:
    """Every register, every gap between them, and every setting at its limits."""
    rng = script.rng
    for _ in range(rounds):
        for name, setting in SETTINGS.items():
            inside = rng.randint(setting.low, setting.high)
            for value in (
                setting.low,
                setting.high,
                setting.low - 1,
                setting.high + 1,
                inside ^ 1 << rng.randrange(32),
            ):
                yield from (issue(f"set_{name}", value), *script.verdict())
        for pick in (min, max, lambda *limits: rng.randint(*limits)):
            yield from (issue(f"set_{name}", pick(each.low, each.high)) for name, each in SETTINGS.items())
            yield from _settings_across_a_job(script)
        for name in registers.STORED:
            yield bus_write(address_of(name), rng.getrandbits(32))
        for name in (name for name, each in REGISTERS.items() if "w" in each.access):
            yield bus_write(address_of(name), rng.getrandbits(32), rng.choice([7, 11, 13, 14, rng.randrange(15)]))
        for offset in range(0, 0x400, 4):
            name = NAMES.get(offset)
            yield _read_at(REGISTER_BASE + offset)
            if not name or "w" not in REGISTERS[name].access:
                yield bus_write(REGISTER_BASE + offset, rng.getrandbits(32))
            if offset <= registers.READABLE_BY_INSTRUCTION:
                request = issue("read_register", offset)
                yield from (Sampled(*request) if name in TIMED else request, *script.verdict())
        for bit in range(2, 32):
            yield from (_read_at(address_of("identity") ^ 1 << bit), bus_read(SMEM.start ^ 1 << bit))
            yield from (issue("read_register", 1 << bit ^ 4), *script.verdict())
        yield from (issue("set_keys", 0), bus_read(SMEM.start), 1, _read("status"), _read("fault_index"))
        yield from (bus_write(address_of("control"), registers.CLEAR_FAULT), _read("status"), _read("fault"), 1)
        yield from script.fill(TMEM[:KIB])
        yield from (_read("status") for _ in range(40))
