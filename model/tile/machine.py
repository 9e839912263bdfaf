"""The tile at instruction level: each request takes effect whole, in order. It counts no cycles."""

from collections import deque
from collections.abc import Callable, Sequence

import numpy as np

from bwgmma.model.tile import registers
from bwgmma.model.tile.config import TileConfig
from bwgmma.model.tile.engines import Engines
from bwgmma.model.tile.isa import (
    FAULT_ANSWER,
    FRAGMENT,
    INSTRUCTIONS,
    LANES,
    SETTINGS,
    SMEM_BASE,
    WORD,
    Fault,
    instruction_of,
    reset_settings,
)
from bwgmma.model.tile.memory import GlobalMemory
from bwgmma.model.tile.registers import REGISTER_BASE, REGISTERS
from bwgmma.model.tile.requests import Answer, Kind, Reply, Request, issue
from bwgmma.model.tile.sequencer import Sequencer
from bwgmma.model.tile.spans import Refused, Span, check, require
from bwgmma.model.tile.vector import VectorInstruction
from bwgmma.model.vector_constants import Reduction

BY_OFFSET = {register.offset: register for register in REGISTERS.values()}
WORDS_AT_ONCE = 1 << 16  # Of a job, between two looks at the host's requests. An endless job can then be stopped.


class TileModel(Engines):
    """`tmem`, `smem`, `settings` and `registers` are there to be looked at.

    Where a caller gives a number of cycles, each word of a job's program stands for one.
    """

    words_at_once = WORDS_AT_ONCE

    def __init__(self, config: TileConfig, memory: GlobalMemory) -> None:
        super().__init__(config, memory)
        self.registers = dict.fromkeys(REGISTERS, 0) | registers.build_registers(config) | registers.STORED
        self._index = 0
        self._job: Sequencer | None = None
        self._host_settings, self._job_has_ended = self.settings, False
        self._behind_job: deque[tuple[Request, bool]] = deque()  # With whether each came through the window.
        self._answers: list[Answer] = []
        self._longest_wait = 0

    def exchange(self, requests: Sequence[Request], *, answers: int = 0, cycles: int = 0, most: int = 0) -> Reply:
        """Raises `TimeoutError` if a request waits for a job for more than `most` cycles."""
        reply, self._longest_wait = Reply(), most
        for request in requests:
            if request.kind == Kind.INSTRUCTION:
                self._accept(request, through_window=False)
            else:
                self._advance()
                reply.bus.append(self._access(request))
        if cycles:
            self._advance(cycles)
        self._wait_for_jobs(until=lambda: len(self._answers) >= answers)
        reply.answers, self._answers = self._answers, []
        reply.interrupt = bool(self.registers["fault"] or (self._job_has_ended and self.registers["interrupts"]))
        reply.busy = self._job is not None
        return reply

    def _accept(self, request: Request, *, through_window: bool) -> None:
        self._behind_job.append((request, through_window))
        self._advance()

    def _advance(self, cycles: int = 0) -> None:
        """Carries out what waits, until a job has had its share of words."""
        while self._job or self._behind_job:
            if self._job:
                if not self._job.run(max(self.words_at_once, cycles)):
                    return
                self._end_job(self._job)
                continue
            request, through_window = self._behind_job.popleft()
            if (answer := self.execute(request)) and through_window:
                self.registers |= {f"answer_{lane}": word for lane, word in enumerate(answer)}
            elif answer:
                self._answers.append(answer)

    def _wait_for_jobs(self, until: Callable[[], bool] = lambda: False) -> None:
        """For an answer, or an access that the tile holds open until its turn has come."""
        waited = 0
        while self._job and not until():
            if 0 < self._longest_wait < waited:
                raise TimeoutError(f"a job was still running after {self._longest_wait:,} cycles")
            self._advance()
            waited += self.words_at_once

    def _end_job(self, job: Sequencer) -> None:
        if job.fault:
            self.registers |= dict(zip(registers.JOB_FAULT, (job.fault, job.record, job.place), strict=True))
        self._job, self._job_has_ended, self.settings = None, True, self._host_settings

    def _start_with_reset_settings(self) -> None:
        self.settings = reset_settings(self.config)

    def _perform_in_job(self, request: Request) -> None:
        instruction = instruction_of(request.word)
        if instruction is None or instruction.answers or instruction.name in ("run_job", "clear_fault"):
            raise Refused(Fault.ENCODING)
        self._perform(instruction.name, request)

    def execute(self, request: Request) -> Answer | None:
        """The instruction's answer, if it owes one. A job only starts here, and runs in `exchange`."""
        instruction = instruction_of(request.word)
        try:
            if instruction is None:
                raise Refused(Fault.ENCODING)
            result = self._perform(instruction.name, request)
        except Refused as refusal:
            self._record(refusal.fault, request.word)
            result = FAULT_ANSWER
        self._count()
        if instruction is None or not instruction.answers:
            return None
        return result if isinstance(result, tuple) else (result or 0,) * LANES

    def _count(self) -> None:
        self._index = self._index + 1 & WORD
        self.registers["instructions"] = self.registers["instructions"] + 1 & WORD

    def _record(self, fault: Fault, word: int) -> None:
        if not self.registers["fault"]:
            self.registers |= {"fault": int(fault), "fault_instruction": word, "fault_index": self._index}

    def _clear_fault(self) -> None:
        self.registers |= dict.fromkeys(registers.FAULT, 0)

    def _perform(self, name: str, request: Request) -> Answer | int | None:
        rs1, rs2, rd = request.rs1, request.rs2_0, request.rd
        flags = INSTRUCTIONS[name].flags_of(request.word)
        match name:
            case "bwgmma" | "bwgmma_zero":
                self.multiply(rs1, rs2, rd, from_zero=name == "bwgmma_zero")
            case "multiply_tiles":
                self.multiply(rs1, rs2, rd, from_zero=bool(flags["zero"]), many=True)
            case "load_tiles" | "store_tiles":
                (rows, row_bytes), inward = divmod(rd, 1 << 16), name == "load_tiles"
                local, stride = self.local(rs1, rows * row_bytes), "load_stride" if inward else "store_stride"
                self.copy_tiles(local, rs2, rows, self.settings[stride], inward=inward, keep=bool(flags.get("keep")))
            case "run_job":
                if not self.registers["job_fault"]:  # A job may need what the failed one should have made.
                    self._host_settings = self.settings
                    self._job = Sequencer(
                        self.memory, self._start_with_reset_settings, self._perform_in_job, rs1, rs2, rd
                    )
            case "bwgmma_wait" | "tcgen05_cp_wait":
                pass
            case "tcgen05_cp" | "tcgen05_cb":
                self.copy(self.in_tmem(rs1, FRAGMENT), rs2, 1, 0, inward=name == "tcgen05_cp")
            case "copy_in" | "copy_out":
                rows, row_bytes = divmod(rd, 1 << 16)
                stride = self.settings["load_stride" if name == "copy_in" else "store_stride"]
                self.copy(self.local(rs1, rows * row_bytes), rs2, rows, stride, inward=name == "copy_in")
            case "tmem_ld":
                return tuple(_words(self.in_tmem(FRAGMENT * rs1, FRAGMENT)).tolist())
            case "tmem_st":
                active = [lane for lane in range(LANES) if request.mask >> lane & 1]
                _words(self.in_tmem(FRAGMENT * rs1, FRAGMENT))[active] = [request.rs2[lane] for lane in active]
            case "load_word":
                return int(_words(self.local(rs1, 4, 4))[0])
            case "store_word":
                _words(self.local(rs1, 4, 4))[0] = rs2
            case "tmem_softmax":
                self.softmax(FRAGMENT * rs1, FRAGMENT * rs2)
                return request.rs2
            case "softmax_first" | "softmax_next":
                self.online_softmax(rs1, rs2, rd if name == "softmax_next" else None)
            case "rescale" | "normalize":
                self.scale_rows(rs1, rs2, rd, divide=name == "normalize")
            case "convert_tile" | "convert_rows":
                self.convert(rs1, rs2, rd if name == "convert_rows" else None)
            case "vector_map":
                self._vector(request).map()
            case "vector_convert":
                self._vector(request).convert()
            case "vector_sum":
                self._vector(request).reduce(Reduction.SUM)
            case "vector_max":
                self._vector(request).reduce(Reduction.MAGNITUDE if flags["magnitude"] else Reduction.MAXIMUM)
            case "convert_word":
                return self.convert_word(rs1, rs2, rd, flags)
            case "read_register":
                require(rs1 % 4 == 0, Fault.MISALIGNED)
                require(rs1 in BY_OFFSET and rs1 < registers.READABLE_BY_INSTRUCTION, Fault.RANGE)
                return self.registers[BY_OFFSET[rs1].name]
            case "clear_fault":
                self._clear_fault()
            case _:
                setting = SETTINGS[name.removeprefix("set_")]
                require(bool(change := setting.changed_by(rs1)), Fault.VALUE)
                self.settings.update(change)
        return None

    def _vector(self, request: Request) -> VectorInstruction:
        return VectorInstruction(self.config, self.settings, self.tmem, request.rs1, request.rs2_0, request.rd)

    def _access(self, request: Request) -> int | None:
        """One transfer on the AXI4-Lite port."""
        offset, is_write = request.word % 2**registers.OFFSET_BITS & ~3, request.kind == Kind.WRITE
        if offset < REGISTER_BASE:
            return self._access_smem(offset, request)
        register = BY_OFFSET.get(offset - REGISTER_BASE)
        if register is None or ("w" if is_write else "r") not in register.access or (is_write and request.mask != 0xF):
            return None
        if not is_write:
            return self._read(register.name)
        self._write(register.name, request.rs1)
        return 0

    def _read(self, name: str) -> int:
        held = self.registers
        if name == "status":
            bits = {
                registers.BUSY: self._job,
                registers.FAULTED: held["fault"],
                registers.JOB_ENDED: self._job_has_ended,
            }
            return sum(bit for bit, is_set in bits.items() if is_set)
        if name.startswith("setting_"):
            return (self._host_settings if self._job else self.settings)[name.removeprefix("setting_")] & WORD
        if name.startswith("answer_") and any(through_window for _, through_window in self._behind_job):
            self._wait_for_jobs()
        return held[name]

    def _write(self, name: str, value: int) -> None:
        held = self.registers
        if name == "instruction":
            operands = (held[name] for name in ("mask", "rs1", "rd", *(f"rs2_{lane}" for lane in range(LANES))))
            self._accept(Request(Kind.INSTRUCTION, value, *operands), through_window=True)
        elif name == "job_start":
            self._accept(issue("run_job", held["job_record"], held["job_program"], value), through_window=True)
        elif name == "control":
            self._control(value)
        else:
            held[name] = value % 2 ** REGISTERS[name].bits

    def _control(self, bits: int) -> None:
        if bits & registers.CLEAR_FAULT:
            self._clear_fault()
        if bits & registers.ZERO_COUNTERS:
            self.registers["instructions"] = 0
        if bits & registers.ACKNOWLEDGE_JOB:
            self._job_has_ended = False
            self.registers |= dict.fromkeys(registers.JOB_FAULT, 0)
        if bits & registers.STOP_JOB and self._job:
            self._job.stop()
            self._advance()

    def _access_smem(self, offset: int, request: Request) -> int | None:
        result = None
        self._wait_for_jobs()
        if offset >= len(self.smem):
            self._record(Fault.RANGE, 0)
        elif request.kind == Kind.READ:
            result = int(_words(self.local(SMEM_BASE + offset, 4, 4))[0])
        else:
            for byte in range(4):
                if request.mask >> byte & 1:
                    self.smem[offset + byte] = request.rs1 >> 8 * byte & 0xFF
            result = 0
        self._count()
        return result


def _words(span: Span) -> np.ndarray:
    check(span)
    return span.data.view("<u4")
