"""RV32 warps on Unicorn. What the emulator does not know comes back to the caller as a trap."""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import unicorn
from unicorn import riscv_const
from unicorn.unicorn_py3.unicorn import Uc, UcError

from bwgmma.model.tile.isa import SMEM_BASE, WORD
from bwgmma.model.tile.memory import PAGE, GlobalMemory
from bwgmma.runner.errors import KernelError

ILLEGAL_INSTRUCTION, ECALLS = 2, (8, 9, 11)
STACK_POINTER = 2
CODE_CACHE_BYTES = 64 << 20  # Unicorn would reserve 1 GiB, and ends the process where it may not.
NOWHERE = 1  # No instruction has an odd address.


@dataclass(frozen=True)
class Trap:
    cause: int
    pc: int
    word: int


class Cpu:
    """One register file at a time. Accesses from SMEM's base up go to `load` and `store`."""

    def __init__(
        self,
        memory: GlobalMemory,
        mapped: Iterable[range],
        shortest_instruction: int,
        load: Callable[[int, int], int],
        store: Callable[[int, int, int], None],
    ) -> None:
        self._memory, self._shortest = memory, shortest_instruction
        self._load = load
        self._load_error: Exception | None = None
        self._uc: Any = Uc(unicorn.UC_ARCH_RISCV, unicorn.UC_MODE_RISCV32)
        self._uc.ctl_set_tcg_buffer_size(CODE_CACHE_BYTES)
        end = 0
        for each in sorted(mapped, key=lambda each: each.start):
            start, end = max(each.start // PAGE * PAGE, end), max(-(-each.stop // PAGE) * PAGE, end)
            if end > start:
                self._uc.mem_map_ptr(start, end - start, unicorn.UC_PROT_ALL, memory.bytes.ctypes.data + start)
        self._uc.mmio_map(
            SMEM_BASE,
            WORD + 1 - SMEM_BASE,
            self._on_load,
            None,
            lambda _uc, offset, size, value, _: store(offset, size, value),
            None,
        )
        self._uc.hook_add(unicorn.UC_HOOK_INTR, self._on_trap)
        self._uc.hook_add(unicorn.UC_HOOK_BLOCK, self._on_block)
        self._uc.hook_add(unicorn.UC_HOOK_MEM_UNMAPPED, self._on_unmapped)
        self._blank = self._uc.context_save()
        self._trap: Trap | None = None
        self._missing: int | None = None
        self._entered = self._block_end = 0
        self._is_interrupted = False

    @contextlib.contextmanager
    def interruptible(self) -> Iterator[None]:
        """A KeyboardInterrupt is lost if it is raised in a callback of the emulator, so `run` raises it later."""
        is_main = threading.current_thread() is threading.main_thread()
        if not is_main or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
            yield
            return
        signal.signal(signal.SIGINT, self._on_interrupt)
        try:
            yield
        finally:
            signal.signal(signal.SIGINT, signal.default_int_handler)
            if self._is_interrupted:
                raise KeyboardInterrupt from None

    def _on_interrupt(self, *_: object) -> None:
        self._is_interrupted = True

    def new_context(self, stack: int) -> object:
        present = self.save()
        self.restore(self._blank)
        self[STACK_POINTER] = stack
        context = self.save()
        self.restore(present)
        return context

    def save(self) -> object:
        return self._uc.context_save()

    def restore(self, context: object) -> None:
        self._uc.context_restore(context)

    def __getitem__(self, register: int) -> int:
        return self._uc.reg_read(riscv_const.UC_RISCV_REG_X0 + register) & WORD

    def __setitem__(self, register: int, value: int) -> None:
        if register:
            self._uc.reg_write(riscv_const.UC_RISCV_REG_X0 + register, value)

    @property
    def pc(self) -> int:
        return self._uc.reg_read(riscv_const.UC_RISCV_REG_PC) & WORD

    def word_at(self, address: int) -> int:
        return int.from_bytes(self._memory.read(address, 4).tobytes(), "little")

    def run(self, pc: int, limit: int) -> tuple[int, Trap | None]:
        """How many instructions ran, and the trap at which they stopped early, if any."""
        if self._is_interrupted:
            raise KeyboardInterrupt
        self._trap, self._entered = None, 0
        try:
            self._uc.emu_start(pc, NOWHERE, count=limit)
        except UcError as error:
            cause = str(error) if self._missing is None else f"there is no memory at {self._missing:#010x}"
            raise KernelError(cause) from None
        if self._load_error:
            raise self._load_error
        trap = self._last_trap()
        if trap is None:
            return limit, None
        not_reached = max(self._block_end - trap.pc - 4, 0)
        return min(max((self._entered - not_reached) // self._shortest, 1), limit), trap

    def _last_trap(self) -> Trap | None:
        return self._trap

    def _on_load(self, uc: Any, offset: int, size: int, _: object) -> int:
        """It must return a number, or ctypes prints a traceback. So `run` raises its error."""
        try:
            return 0 if self._load_error else self._load(offset, size)
        except Exception as error:
            self._load_error = error
            uc.emu_stop()
            return 0

    def _on_trap(self, uc: Any, cause: int, _: object) -> None:
        pc = self.pc - 4  # Unicorn has already stepped past it.
        self._trap = Trap(cause, pc, self.word_at(pc))
        uc.emu_stop()

    def _on_block(self, _uc: object, address: int, size: int, _: object) -> None:
        self._entered, self._block_end = self._entered + size, address + size

    def _on_unmapped(self, _uc: object, _access: int, address: int, *_: object) -> bool:
        self._missing = address
        return False
