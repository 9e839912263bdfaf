"""Random jobs for the sequencer. Each comes to an end, and reads no register that it has not written."""

import random

from bwgmma.model.tile import jobs, registers
from bwgmma.model.tile.config import KIB, TileConfig
from bwgmma.model.tile.isa import FRAGMENT, INSTRUCTIONS, SETTINGS, SMEM_BASE, WORD
from bwgmma.model.tile.jobs import Op, encode
from bwgmma.model.tile.registers import address_of
from bwgmma.model.tile.requests import bus_read, bus_write, issue
from bwgmma.tb.benches.directed import Requests, shape

JOBS = range(0x6000_0000, 0x6000_2000)
SLOT = 2 * KIB
RECORD_WORDS, PROGRAM_WORDS = 8, 120
COUNTER, OPERANDS = 127, (126, 125, 124)
ARITHMETIC = [op for op in Op if op >= Op.ADD]
CONDITIONS = [Op.JUMP, Op.IF_EQUAL, Op.IF_UNEQUAL, Op.IF_LESS, Op.IF_NOT_LESS]


def load_constant(register: int, value: int) -> list[int]:
    """Any word, in three."""
    high, low = divmod((value + 2**31) % 2**32 - 2**31, 1 << 12)
    return [
        encode(Op.CONSTANT, d=register, constant=high),
        encode(Op.SHIFT_LEFT + jobs.IMMEDIATE, d=register, a=register, immediate=12),
        encode(Op.OR + jobs.IMMEDIATE, d=register, a=register, immediate=low),
    ]


def issuing(name: str, a: int = 0, b: int = 0, **flags: int) -> int:
    return encode(Op.ISSUE, d=INSTRUCTIONS[name].with_flags(flags) >> jobs.PLACE.stop, a=a, b=b)


class JobWriter:
    """The tile itself writes each job to global memory, just before it runs it. `data` may be read."""

    def __init__(self, rng: random.Random, config: TileConfig, data: range) -> None:
        self._rng, self._config, self._data = rng, config, data

    def chain(self, length: int) -> Requests:
        """One or two jobs of about `length` words, and a look at how they ended."""
        rng, following = self._rng, (0, 0, 0)
        yield issue("set_store_stride", 0)
        for record in rng.sample(JOBS[::SLOT], rng.choice([1, 1, 2])):
            record += rng.choice([0, SLOT // 2 + 7 * FRAGMENT])
            words = [*following, *(self._value() for _ in range(RECORD_WORDS - 3)), *self._program(length)]
            words += [0] * (-len(words) % jobs.WORDS_A_FRAGMENT)
            yield from (issue("store_word", SMEM_BASE + 4 * n, word) for n, word in enumerate(words))
            yield issue("copy_out", SMEM_BASE, record, shape(1, 4 * len(words)))
            sizes = jobs.job_sizes(RECORD_WORDS, len(words) - RECORD_WORDS)
            following = self._spoilt(record, record + 4 * RECORD_WORDS, sizes)
        if rng.random() < 0.7:
            yield issue("run_job", *following)
        else:
            names = ("job_record", "job_program", "job_start")
            yield from (bus_write(address_of(name), value) for name, value in zip(names, following, strict=True))
        yield issue("copy_out", 0, JOBS.start, shape(1, FRAGMENT))  # It must wait, and has the host's stride.
        yield bus_read(SMEM_BASE)  # This waits for the job, which the registers do not.
        setting = f"setting_{rng.choice(list(SETTINGS))}"
        yield from (bus_read(address_of(name)) for name in (*registers.JOB_FAULT, setting))
        yield issue("read_register", registers.REGISTERS[rng.choice(list(registers.JOB_FAULT))].offset)
        yield bus_read(SMEM_BASE)
        if rng.random() < 0.9:
            yield bus_write(address_of("control"), registers.ACKNOWLEDGE_JOB)

    def _spoilt(self, record: int, program: int, sizes: int) -> tuple[int, int, int]:
        if self._rng.random() < 0.85:
            return record, program, sizes
        return self._rng.choice(
            [
                (record + 4, program, sizes),
                (record, program + 8, sizes),
                (JOBS.stop - FRAGMENT, program, sizes),
                (record, JOBS.start - FRAGMENT, sizes),
                (jobs.JOB_LIMIT, program, sizes),
                (record, SMEM_BASE, sizes),
                (record, program, sizes & 0xFFFF),
                (record, program, sizes | 0x100_0000),
                (record, program, sizes | jobs.MOST_RECORD_FRAGMENTS),
                (record, program, sizes >> 17 << 16 | sizes & 0xFFFF),
            ]
        )

    def _value(self) -> int:
        return self._rng.choice([0, 1, WORD, 1 << 31, self._rng.getrandbits(5), *[self._rng.getrandbits(32)] * 3])

    def _program(self, length: int) -> list[int]:
        """Pieces that a jump may pass over. The first three registers are left for the next job."""
        rng, words = self._rng, list[int]()
        while len(words) < min(length, PROGRAM_WORDS - 40):
            make = rng.choices([self._sums, self._shown, self._work, self._nonsense], [4, 4, 2, 0.15])[0]
            piece, kind = make(), rng.random()
            if kind < 0.3:
                a, b = rng.choices(range(3, RECORD_WORDS), k=2)
                words.append(encode(rng.choice(CONDITIONS), a=a, b=b, target=len(words) + 1 + len(piece)))
            elif kind < 0.45:
                words.append(encode(Op.CONSTANT, d=COUNTER, constant=rng.randint(1, 3)))
                piece += [encode(Op.SUBTRACT + jobs.IMMEDIATE, d=COUNTER, a=COUNTER, immediate=1)]
                piece += [
                    encode(Op.CONSTANT, d=OPERANDS[0]),
                    encode(Op.IF_LESS, a=OPERANDS[0], b=COUNTER, target=len(words)),
                ]
            words += piece
        return [*words, encode(Op.HOLD, a=2), encode(Op.END, a=0, b=1)]

    def _sums(self) -> list[int]:
        def one() -> int:
            op, (d, a, b) = self._rng.choice(ARITHMETIC), self._rng.choices(range(3, RECORD_WORDS), k=3)
            if self._rng.random() < 0.6:
                return encode(op, d=d, a=a, b=b)
            return encode(op + jobs.IMMEDIATE, d=d, a=a, immediate=self._rng.randrange(-4096, 4096))

        return [one() for _ in range(self._rng.randint(1, 6))]

    def _shown(self) -> list[int]:
        address = 4 * self._rng.randrange(self._config.tmem_bytes // 4)
        value = self._rng.randrange(3, RECORD_WORDS)
        return [encode(Op.CONSTANT, d=OPERANDS[0], constant=address), issuing("store_word", OPERANDS[0], value)]

    def _work(self) -> list[int]:
        """Some of it depends on settings that the job has not set."""
        rng = self._rng
        name, values = rng.choice(
            [
                ("bwgmma_zero", (0, SMEM_BASE, KIB)),
                ("multiply_tiles", (0, SMEM_BASE, KIB)),
                ("copy_in", (FRAGMENT * rng.randrange(64), rng.choice(self._data[:KIB:FRAGMENT]), shape(3, 32))),
                ("set_load_stride", (FRAGMENT * rng.randrange(8),)),
                ("set_b_transposed", (1,)),
                ("set_store_stride", (3,)),
            ]
        )
        loads = [
            word for register, value in zip(OPERANDS, values, strict=False) for word in load_constant(register, value)
        ]
        if len(values) == 1:
            return [*loads, issuing(name, OPERANDS[0])]
        return [*loads, encode(Op.HOLD, a=OPERANDS[2]), issuing(name, *OPERANDS[:2])]

    def _nonsense(self) -> list[int]:
        rng = self._rng
        forbidden = rng.choice(["run_job", "clear_fault", "load_word", "read_register", "convert_word"])
        no_op = rng.choice([op for op in range(Op.ADD) if op not in set(Op)])
        far = encode(Op.JUMP, target=rng.choice([PROGRAM_WORDS, jobs.PROGRAM_WORDS - 1]))
        return rng.choice(
            [[issuing(forbidden)], [no_op], [far], [*load_constant(COUNTER, 999), issuing("set_keys", COUNTER)]]
        )
