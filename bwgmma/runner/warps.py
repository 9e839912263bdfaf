"""The warps of a kernel, taking turns on one CPU beside one tile."""

from array import array
from collections import deque
from dataclasses import dataclass

from bwgmma.model.tile.assembler import FIELDS, shown
from bwgmma.model.tile.isa import FAULTS, LANES, SCALAR, SMEM_BASE, TENSOR, Fault, instruction_of
from bwgmma.model.tile.memory import PAGE, GlobalMemory
from bwgmma.model.tile.registers import ISSUING, REGISTER_BASE, STOP_JOB, address_of
from bwgmma.model.tile.requests import Kind, Link, Reply, Request, bus_read, bus_write
from bwgmma.runner.cpu import ECALLS, ILLEGAL_INSTRUCTION, Cpu, Trap
from bwgmma.runner.elf import Kernel
from bwgmma.runner.errors import KernelError

WARPS, TURN = 32, 64
STACK_BYTES = 256 * 1024
WARP_CONTROL, SET_LANES, SPAWN = 0x0B, 0, 1
SYSTEM, LANE_CSR, WARP_CSR, CORE_CSR = 0x73, 0xCC0, 0xCC1, 0xCC2
EXIT, A0, A7 = 93, 10, 17
DRAIN_CYCLES = 4096
WAIT_LIMITS = range(1 << 20, 1 << 32)  # In cycles.
ISSUING_REGISTERS = tuple(map(address_of, ISSUING))


def stacks_for(kernel: Kernel) -> list[range]:
    """In the first gap between the segments that holds them, each above a page that does not exist."""
    size, start = STACK_BYTES + PAGE, 1 << 20
    for segment in sorted((where for where, _ in kernel.segments), key=lambda where: where.start):
        if segment.start < start + WARPS * size + PAGE:
            start = max(start, -(-segment.stop // PAGE) * PAGE)
    if start + WARPS * size > SMEM_BASE:
        raise ValueError("the kernel's segments leave no room for stacks below SMEM")
    return [range(start + n * size + PAGE, start + (n + 1) * size) for n in range(WARPS)]


@dataclass
class Warp:
    number: int
    pc: int
    context: object
    lanes: int = 1
    waiting: bool = False
    answer: tuple[int, int] | None = None  # A register, and what it gets before the warp goes on.


class Warps:
    """The tile's clock runs one cycle for each instruction of any warp, but stands still while it has no work.

    `limit` bounds the instructions of all warps together, and the cycles of any one wait for the tile.
    """

    def __init__(self, kernel: Kernel, memory: GlobalMemory, tile: Link, limit: int) -> None:
        self._limit, self._longest_wait = limit, min(max(limit, WAIT_LIMITS[0]), WAIT_LIMITS[-1])
        self._tile, self._stacks = tile, stacks_for(kernel)
        mapped = [*(where for where, _ in kernel.segments), *self._stacks]
        self._cpu = Cpu(memory, mapped, kernel.shortest_instruction, self._load, self._store)
        self._warps: dict[int, Warp] = {}
        self._start(0, kernel.entry)
        self._present = self._warps[0]
        self._unsent: list[Request] = []
        self._owed: deque[tuple[Warp, int]] = deque()
        self._issuers, self._pcs = array("B"), array("I")  # Of everything that the tile has counted.
        self._busy = False
        self._status: int | None = None
        self.instructions = 0

    def run(self) -> int:
        """The kernel's exit status."""
        with self._cpu.interruptible():
            return self._run()

    def _run(self) -> int:
        while self._status is None:
            if not self._warps:
                self._drain()
                raise KernelError("the last warp ended without an exit call")
            if self.instructions >= self._limit:
                places = ", ".join(f"warp {warp.number} at pc {warp.pc:#010x}" for warp in self._warps.values())
                raise KernelError(f"the kernel was stopped at the limit of {self._limit:,} instructions ({places})")
            if all(warp.waiting for warp in self._warps.values()):
                self._exchange(answers=1)
            for warp in list(self._warps.values()):
                if not warp.waiting and self._status is None:
                    self._take_turn(warp)
        self._drain()
        return self._status

    def _drain(self) -> None:
        cycles = self._longest_wait
        if all(self._exchange(cycles=DRAIN_CYCLES).busy for _ in range(0, cycles, DRAIN_CYCLES)):
            raise KernelError(f"a job was still running {cycles:,} cycles after the kernel's end")

    def _start(self, number: int, pc: int) -> None:
        self._warps[number] = Warp(number, pc, self._cpu.new_context(self._stacks[number].stop))

    def _take_turn(self, warp: Warp) -> None:
        cpu, self._present, left = self._cpu, warp, TURN
        cpu.restore(warp.context)
        if warp.answer:
            cpu[warp.answer[0]], warp.answer = warp.answer[1], None
        while left and not warp.waiting and warp.lanes and self._status is None:
            try:
                count, trap = cpu.run(warp.pc, left)
            except _Reported:
                raise
            except KernelError as error:
                raise self._error(warp.number, cpu.pc, str(error)) from None
            left, warp.pc = left - count, cpu.pc if trap is None else trap.pc + 4
            self.instructions += count
            if trap:
                self._handle(warp, trap)
            if self._busy or self._unsent:
                self._exchange(cycles=count)
            if warp.answer:  # It came at once, but the turn is over all the same.
                break
        warp.context = cpu.save()

    def _handle(self, warp: Warp, trap: Trap) -> None:
        cpu, word = self._cpu, trap.word
        opcode, funct3 = word & 0x7F, word >> 12 & 7
        rd, rs1, rs2 = (word >> shift & 31 for shift in FIELDS.values())
        if trap.cause in ECALLS and cpu[A7] == EXIT:
            self._status = cpu[A0]
        elif trap.cause in ECALLS:
            raise self._error(warp.number, trap.pc, f"system call {cpu[A7]} does not exist; only {EXIT}, exit, does")
        elif trap.cause != ILLEGAL_INSTRUCTION:
            raise self._error(warp.number, trap.pc, f"the CPU took exception {trap.cause}")
        elif opcode in (TENSOR, SCALAR):
            self._send(Request(Kind.INSTRUCTION, word, warp.lanes, cpu[rs1], cpu[rd], *[cpu[rs2]] * LANES), trap.pc)
            if (instruction := instruction_of(word)) and instruction.answers:
                warp.waiting = True
                self._owed.append((warp, rd if instruction.writes else 0))
        elif (opcode, funct3) == (WARP_CONTROL, SET_LANES):
            warp.lanes = cpu[rs1] % 2**LANES
            if not warp.lanes:
                del self._warps[warp.number]
        elif (opcode, funct3) == (WARP_CONTROL, SPAWN):
            for number in (n for n in range(WARPS) if cpu[rs1] >> n & 1 and n != warp.number):
                if number in self._warps:
                    raise self._error(warp.number, trap.pc, f"warp {number} is already running")
                self._start(number, cpu[rs2])
        elif opcode == SYSTEM and funct3 & 2 and not rs1 and word >> 20 in (LANE_CSR, WARP_CSR, CORE_CSR):
            cpu[rd] = warp.number if word >> 20 == WARP_CSR else 0
        else:
            raise self._error(warp.number, trap.pc, "the instruction is illegal")

    def _send(self, request: Request, pc: int) -> None:
        self._unsent.append(request)
        offset = request.word - SMEM_BASE
        if request.kind == Kind.INSTRUCTION or offset < REGISTER_BASE or offset in ISSUING_REGISTERS:
            self._issuers.append(self._present.number)
            self._pcs.append(pc)

    def _store(self, offset: int, size: int, value: int) -> None:
        strobes, data = 2**size - 1 << offset % 4, value % 256**size << 8 * (offset % 4)
        for word in range(2 if strobes >> 4 else 1):
            self._send(
                bus_write(
                    SMEM_BASE + (offset & ~3) + 4 * word, data >> 32 * word & 2**32 - 1, strobes >> 4 * word & 0xF
                ),
                self._cpu.pc,
            )
        if offset >= REGISTER_BASE:
            self._on_bus(offset)

    def _load(self, offset: int, size: int) -> int:
        data = 0
        for n, address in enumerate(range(offset & ~3, offset + size, 4)):
            self._send(bus_read(SMEM_BASE + address), self._cpu.pc)
            data |= self._on_bus(address) << 32 * n
        return data >> 8 * (offset % 4) & 256**size - 1

    def _on_bus(self, offset: int) -> int:
        if (value := self._exchange().bus[-1]) is None:
            raise self._error(
                self._present.number, self._cpu.pc, f"the tile refused this access to {SMEM_BASE + offset:#010x}"
            )
        return value

    def _exchange(self, *, answers: int = 0, cycles: int = 0) -> Reply:
        requests, self._unsent = self._unsent, []
        try:
            reply = self._tile.exchange(requests, answers=answers, cycles=cycles, most=self._longest_wait)
        except TimeoutError as error:
            raise _Reported(f"the kernel was stopped while it waited for the tile: {error}") from None
        self._busy = reply.busy
        if reply.interrupt and self._has_faulted(reply):
            stop = bus_write(address_of("control"), STOP_JOB)
            while self._tile.exchange([stop], cycles=DRAIN_CYCLES).busy:  # An earlier copy may yet fail.
                pass
            cause, index = (
                value or 0
                for value in self._tile.exchange([bus_read(address_of(name)) for name in ("fault", "fault_index")]).bus
            )
            why = FAULTS[Fault(cause)] if cause else "it was cleared before it could be read"
            raise self._error(self._issuers[index], self._pcs[index], f"tile fault {Fault(cause).name}: {why}")
        for words in reply.answers:
            warp, register = self._owed.popleft()
            warp.waiting, warp.answer = False, (register, words[0])
        return reply

    def _has_faulted(self, reply: Reply) -> bool:
        """A job's end can raise the line too. The emulated CPU takes no interrupts, so that is left to a poll."""
        look = self._tile.exchange([bus_read(address_of(name)) for name in ("fault", "interrupts")])
        reply.answers += look.answers
        fault, job_may_raise_it = look.bus
        return bool(fault) or not job_may_raise_it

    def _error(self, warp: int, pc: int, cause: str) -> KernelError:
        return _Reported(f"warp {warp} at pc {pc:#010x} ({shown(self._cpu.word_at(pc))}): {cause}")


class _Reported(KernelError):
    """One that needs no place added to it."""
