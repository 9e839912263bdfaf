"""The tile at instruction level: each request takes effect whole, in order. It counts no cycles."""

from collections.abc import Sequence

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
)
from bwgmma.model.tile.memory import GlobalMemory
from bwgmma.model.tile.registers import REGISTER_BASE, REGISTERS
from bwgmma.model.tile.requests import Answer, Kind, Reply, Request
from bwgmma.model.tile.spans import Refused, Span, check, require

BY_OFFSET = {register.offset: register for register in REGISTERS.values()}


class TileModel(Engines):
    """`tmem`, `smem`, `settings` and `registers` are there to be looked at."""

    def __init__(self, config: TileConfig, memory: GlobalMemory) -> None:
        super().__init__(config, memory)
        self.registers = dict.fromkeys(REGISTERS, 0) | registers.build_registers(config) | registers.WINDOW_RESET
        self._index = 0

    def exchange(self, requests: Sequence[Request], *, answers: int = 0, cycles: int = 0) -> Reply:
        reply = Reply()
        for request in requests:
            if request.kind != Kind.INSTRUCTION:
                reply.bus.append(self._access(request))
            elif (answer := self.execute(request)) is not None:
                reply.answers.append(answer)
        reply.interrupt = bool(self.registers["fault"])
        return reply

    def execute(self, request: Request) -> Answer | None:
        """The instruction's answer, if it owes one."""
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
        match name:
            case "bwgmma" | "bwgmma_zero":
                self.multiply(rs1, rs2, rd, from_zero=name == "bwgmma_zero")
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
            case "convert_word":
                return self.convert_word(rs1, rs2, rd, INSTRUCTIONS[name].flags_of(request.word))
            case "read_register":
                require(rs1 % 4 == 0, Fault.MISALIGNED)
                require(rs1 in BY_OFFSET and rs1 < registers.READABLE_BY_INSTRUCTION, Fault.RANGE)
                return self.registers[BY_OFFSET[rs1].name]
            case "clear_fault":
                self._clear_fault()
            case _:
                setting = SETTINGS[name.removeprefix("set_")]
                value = rs1 - (rs1 >> 31 << 32) if setting.low < 0 else rs1
                require(setting.low <= value <= setting.high, Fault.VALUE)
                self.settings[setting.name] = value
        return None

    def _access(self, request: Request) -> int | None:
        """One transfer on the AXI4-Lite port."""
        offset, is_write = request.word % 2**registers.OFFSET_BITS & ~3, request.kind == Kind.WRITE
        if offset < REGISTER_BASE:
            return self._access_smem(offset, request)
        register = BY_OFFSET.get(offset - REGISTER_BASE)
        if register is None or ("w" if is_write else "r") not in register.access or (is_write and request.mask != 0xF):
            return None
        held = self.registers
        if not is_write:
            return 2 * bool(held["fault"]) if register.name == "status" else held[register.name]
        if register.name == "instruction":
            operands = (held[name] for name in ("mask", "rs1", "rd", *(f"rs2_{lane}" for lane in range(LANES))))
            if answer := self.execute(Request(Kind.INSTRUCTION, request.rs1, *operands)):
                held |= {f"answer_{lane}": word for lane, word in enumerate(answer)}
        elif register.name == "control":
            if request.rs1 & registers.CLEAR_FAULT:
                self._clear_fault()
            if request.rs1 & registers.ZERO_COUNTERS:
                held["instructions"] = 0
        else:
            held[register.name] = request.rs1 % 2**LANES if register.name == "mask" else request.rs1
        return 0

    def _access_smem(self, offset: int, request: Request) -> int | None:
        result = None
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
