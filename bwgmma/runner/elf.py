"""Reading a kernel."""

import itertools
from dataclasses import dataclass
from pathlib import Path

from elftools.common.exceptions import ELFError
from elftools.elf.elffile import ELFFile
from elftools.elf.sections import SymbolTableSection

from bwgmma.model.tile.isa import SMEM_BASE

COMPRESSED_FLAG = 1
LARGEST_IMAGE = 1 << 30


@dataclass(frozen=True)
class Kernel:
    entry: int
    segments: list[tuple[range, bytes]]  # What the bytes leave of a range is zeros.
    symbols: dict[str, range]
    shortest_instruction: int

    def symbol(self, name: str) -> range:
        if name not in self.symbols:
            raise ValueError(f"the kernel has no symbol {name!r}")
        where = self.symbols[name]
        if not where or not any(where.start in segment and where[-1] in segment for segment, _ in self.segments):
            raise ValueError(f"the symbol {name!r} has no size, or lies outside the kernel's memory")
        return where


def read_kernel(path: Path) -> Kernel:
    try:
        with path.open("rb") as file:
            return _parse(ELFFile(file))
    except ELFError as error:
        raise ValueError(f"cannot read {path}: it is damaged or not an ELF file ({error})") from None
    except OSError as error:
        raise ValueError(f"cannot read {path}: {error.strerror}") from None
    except (ValueError, OverflowError) as error:
        raise ValueError(f"cannot run {path}: {error}") from None


def _parse(elf: ELFFile) -> Kernel:
    if (elf["e_machine"], elf.elfclass, elf.little_endian) != ("EM_RISCV", 32, True):
        raise ValueError(
            f"it is for {elf.elfclass}-bit {str(elf['e_machine']).removeprefix('EM_')}, not for 32-bit RISC-V"
        )
    loaded = [segment for segment in elf.iter_segments("PT_LOAD") if segment["p_memsz"]]
    if elf["e_type"] != "ET_EXEC" or not loaded:
        raise ValueError("it is not a linked, position-dependent executable")
    if sum(segment["p_memsz"] for segment in loaded) > LARGEST_IMAGE:
        raise ValueError(f"its segments are past the limit of {LARGEST_IMAGE:,} bytes")
    at_run_time, images = [], []
    # Some linkers leave every physical address at 0.
    physical = "p_paddr" if any(segment["p_paddr"] for segment in loaded) or not elf["e_entry"] else "p_vaddr"
    for segment in loaded:
        used, stored = (range(segment[key], segment[key] + segment["p_memsz"]) for key in ("p_vaddr", physical))
        for where in (used, stored):
            if where.stop > SMEM_BASE:
                raise ValueError(f"a segment at {where.start:#x} reaches SMEM, which starts at {SMEM_BASE:#x}")
        if segment["p_filesz"] > len(used) or len(data := segment.data()) != segment["p_filesz"]:
            raise ValueError("it is cut short")
        # The bytes go to the physical address, as in Spike. The program's own start copies them to where it uses them.
        images.append((stored, data))
        at_run_time += [(used, b"")] * (used != stored)
    filled = sorted((where.start, where.start + len(data)) for where, data in images if data)
    for (_, end), (start, _) in itertools.pairwise(filled):
        if start < end:
            raise ValueError(f"two segments are loaded at the physical address {start:#x}")
    if not any(start <= elf["e_entry"] < end for start, end in filled):
        raise ValueError(
            f"nothing is loaded at its entry, {elf['e_entry']:#x}; segments go to their physical addresses"
        )
    tables = [section for section in elf.iter_sections() if isinstance(section, SymbolTableSection)]
    symbols = {
        symbol.name: range(symbol["st_value"], symbol["st_value"] + symbol["st_size"])
        for table in tables
        for symbol in table.iter_symbols()
    }
    return Kernel(elf["e_entry"], images + at_run_time, symbols, 2 if elf["e_flags"] & COMPRESSED_FLAG else 4)
