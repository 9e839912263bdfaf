"""Random programs on the tile. Every answer, both memories, global memory and the status must be the model's."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from bwgmma.model.config import DotConfig
from bwgmma.model.formats import E4M3, FP16
from bwgmma.model.tile import registers
from bwgmma.model.tile.assembler import disassemble
from bwgmma.model.tile.config import KIB, TileConfig
from bwgmma.model.tile.isa import SMEM_BASE, instruction_of
from bwgmma.model.tile.machine import TileModel
from bwgmma.model.tile.memory import GlobalMemory
from bwgmma.model.tile.requests import Kind, Reply, Request, bus_read, bus_write, issue
from bwgmma.tb.benches import programs
from bwgmma.tb.benches.bench import Index, Run
from bwgmma.tb.benches.directed import shape
from bwgmma.tb.benches.programs import CODES, ProgramWriter
from bwgmma.tb.errors import SimulationError
from bwgmma.tb.sim.tile.link import TileLink

DUMP = 0x4000_0000
TINY = TileConfig(1, lanes=1, tmem_kib=8, smem_kib=2)
SMALL = TileConfig(1, DotConfig((E4M3, FP16)), lanes=1, tmem_kib=8, smem_kib=2, reset_format=FP16, vector=False)
BETWEEN_CHECKS = 4000


def show(request: Request) -> str:
    if request.kind == Kind.INSTRUCTION:
        rs2 = ",".join(f"{word:X}" for word in request.rs2)
        name = disassemble(request.word).split()[0]
        return f"{name} rs1={request.rs1:X} rs2={rs2} rd={request.rd:X} mask={request.mask:X}"
    return f"bus {Kind(request.kind).name.lower()} {request.word:X} data={request.rs1:X} strobes={request.mask:X}"


def owes_answer(request: Request) -> bool:
    return request.kind == Kind.INSTRUCTION and bool((found := instruction_of(request.word)) and found.answers)


def memory_for(config: TileConfig) -> GlobalMemory:
    return GlobalMemory([*programs.RANGES, range(DUMP, DUMP + config.tmem_bytes + config.smem_bytes)])


def compare_replies(
    run: Run, requests: Sequence[Request], got: Reply, wanted: Reply, link: TileLink | None = None
) -> None:
    """With the `link` whose last reply `got` is, a mismatch gives its own cycle."""
    if len(got.answers) != len(wanted.answers):
        raise SimulationError(f"the tile gave {len(got.answers)} answers, and owed {len(wanted.answers)}")

    def history(is_counted: Callable[[Request], bool], index: Index) -> str:
        n = [n for n, request in enumerate(requests) if is_counted(request)][index[0]]
        return "\n".join(f"{k:6} {show(requests[k])}" for k in range(max(n - 12, 0), n + 1))

    answers = [np.array(each.answers, np.uint32) for each in (got, wanted)]
    run.compare(
        "answer",
        answers[0],
        answers[1],
        None,
        partial(history, owes_answer),
        cycle_of=link and (lambda i: link.answer_cycles[i[0]]),
    )
    words = [np.array([-1 if word is None else word for word in each.bus], np.int64) for each in (got, wanted)]
    if len(words[0]) != len(words[1]):
        raise SimulationError(f"the tile ended {len(words[0])} bus transfers of {len(words[1])}")
    of_the_bus = partial(history, lambda each: each.kind != Kind.INSTRUCTION)
    run.compare(
        "bus transfer", words[0], words[1], None, of_the_bus, cycle_of=link and (lambda i: link.bus_cycles[i[0]])
    )


class Comparison:
    """The RTL and the model side by side, each with a global memory of its own."""

    def __init__(self, run: Run, link: TileLink, memory: GlobalMemory, model_memory: GlobalMemory) -> None:
        self._run, self._link, self._memories = run, link, (memory, model_memory)
        self._config = link.config
        self.model = TileModel(link.config, model_memory)

    def start(self) -> None:
        """From a reset, gives every byte a value."""
        for memory in self._memories:
            for address, values in programs.first_contents(self._run.seed).items():
                memory.write(address, values)
        self._link.exchange([], reset=True)
        self.model = TileModel(self._config, self._memories[1])
        self.execute([issue("copy_in", start, CODES.start, shape(size // KIB, KIB)) for start, size in self._locals()])

    def _locals(self) -> list[tuple[int, int]]:
        return [(0, self._config.tmem_bytes), (SMEM_BASE, self._config.smem_bytes)]

    def execute(self, requests: Sequence[Request]) -> None:
        self._run.observe(requests)
        wanted = self.model.exchange(requests)
        got = self._link.exchange(requests, answers=len(wanted.answers))
        compare_replies(self._run, requests, got, wanted, self._link)

    def check_state(self) -> None:
        status = [issue("bwgmma_wait"), issue("read_register", registers.REGISTERS["instructions"].offset)]
        self.execute([*status, issue("set_store_stride", KIB)])
        self.execute([bus_read(registers.address_of(name)) for name in registers.FAULT])
        got, wanted = (np.array([side.exchange([]).interrupt]) for side in (self._link, self.model))
        self._run.compare("irq", got, wanted, None, lambda _: "after the program")
        places = (DUMP, DUMP + self._config.tmem_bytes)
        dumps = [
            issue("copy_out", start, place, shape(size // KIB, KIB))
            for (start, size), place in zip(self._locals(), places, strict=True)
        ]
        self.execute([*dumps, issue("tcgen05_cp_wait")])
        self.execute([bus_read(registers.address_of(name)) for name in registers.REGISTERS if "setting_" in name])
        zero = bus_write(registers.address_of("control"), registers.ZERO_COUNTERS)
        resting = [name for name in registers.COUNTERS if name not in ("cycles", "array_no_work")]
        self.execute([zero, *(bus_read(registers.address_of(name)) for name in (*resting, "status", "control"))])
        regions = [(f"global memory from {each.start:#x}", each) for each in programs.RANGES]
        regions += [("TMEM", range(*places)), ("SMEM", range(places[1], places[1] + self._config.smem_bytes))]
        for name, where in regions:
            got, wanted = (memory.read(where.start, len(where)).view("<u4") for memory in self._memories)
            self._run.compare(name, got, wanted, None, lambda i: f"byte offset {4 * i[0]:#x}")


def check_programs(run: Run, config: TileConfig, length: int, *, cocotb: bool = True) -> None:
    writer = ProgramWriter(config, run.seed, brief=run.is_slow)
    with (
        memory_for(config) as memory,
        memory_for(config) as model_memory,
        run.tile(config, memory, cocotb=cocotb) as link,
    ):
        comparison = Comparison(run, link, memory, model_memory)
        # A false start, cut short by a reset with all engines at work. It reads nothing that is unwritten.
        link.exchange(
            [
                issue("copy_in", 0, CODES.start, shape(4, 256)),
                issue("bwgmma_zero", KIB, SMEM_BASE, 2 * KIB),
                issue("softmax_first", 0, 2 * KIB),
            ],
            cycles=12,
        )
        comparison.start()
        comparison.execute(writer.opening())
        for done in range(0, length, BETWEEN_CHECKS):
            comparison.execute(writer.program(min(BETWEEN_CHECKS, length - done)))
            comparison.check_state()
            if run.failures:
                return


def run(run: Run) -> None:
    if run.is_slow:
        check_programs(run, TINY, 60)
    else:
        check_programs(run, TileConfig(), 8000, cocotb=False)


def run_long(run: Run) -> None:
    if run.is_slow:
        check_programs(run, SMALL, 100)
    else:
        check_programs(run, TileConfig(), 1000)
        check_programs(run, TileConfig(), 24_000, cocotb=False)
