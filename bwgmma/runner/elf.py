"""Reading a kernel."""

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
    segments = []
    for segment in loaded:
        where = range(segment["p_vaddr"], segment["p_vaddr"] + segment["p_memsz"])
        if where.stop > SMEM_BASE:
            raise ValueError(f"a segment at {where.start:#x} reaches SMEM, which starts at {SMEM_BASE:#x}")
        if segment["p_filesz"] > len(where) or len(data := segment.data()) != segment["p_filesz"]:
            raise ValueError("it is cut short")
        segments.append((where, data))
    tables = [section for section in elf.iter_sections() if isinstance(section, SymbolTableSection)]
    symbols = {
        symbol.name: range(symbol["st_value"], symbol["st_value"] + symbol["st_size"])
        for table in tables
        for symbol in table.iter_symbols()
    }
    return Kernel(elf["e_entry"], segments, symbols, 2 if elf["e_flags"] & COMPRESSED_FLAG else 4)
