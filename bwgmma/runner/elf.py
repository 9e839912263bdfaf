"""Reading a kernel."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from elftools.common.exceptions import ELFError
from elftools.elf.elffile import ELFFile
from elftools.elf.sections import SymbolTableSection

from bwgmma.model.tile.isa import SMEM_BASE

COMPRESSED_FLAG = 1
MAX_IMAGE_BYTES = 1 << 30
# pyelftools follows every link in a file. These limits keep a damaged one from taking time without end.
MAX_SEGMENTS, MAX_SECTIONS = 64, 4096
MAX_NAME_BYTES = 16  # Of all symbols together, for each byte of the file. Names may share their ends.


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
    except OSError as error:
        raise ValueError(f"cannot read {path}: {error.strerror}") from None
    except ValueError as error:
        raise ValueError(f"cannot run {path}: {error}") from None
    except Exception as error:  # Not every error of the library is an ELFError.
        raise ValueError(f"cannot read {path}: it is damaged or not an ELF file ({error})") from None


def _parse(elf: ELFFile) -> Kernel:
    if (elf["e_machine"], elf.elfclass, elf.little_endian) != ("EM_RISCV", 32, True):
        raise ValueError(
            f"it is for {elf.elfclass}-bit {str(elf['e_machine']).removeprefix('EM_')}, not for 32-bit RISC-V"
        )
    if elf.num_segments() > MAX_SEGMENTS or elf.num_sections() > MAX_SECTIONS:
        raise ValueError(f"it is past the limit of {MAX_SEGMENTS} segments and {MAX_SECTIONS:,} sections")
    loaded = [segment for segment in elf.iter_segments("PT_LOAD") if segment["p_memsz"]]
    if elf["e_type"] != "ET_EXEC" or not loaded:
        raise ValueError("it is not a linked, position-dependent executable")
    if sum(segment["p_memsz"] for segment in loaded) > MAX_IMAGE_BYTES:
        raise ValueError(f"its segments are past the limit of {MAX_IMAGE_BYTES:,} bytes")
    at_run_time, images = [], []
    # Some linkers leave every physical address at 0.
    physical = "p_paddr" if any(segment["p_paddr"] for segment in loaded) or not elf["e_entry"] else "p_vaddr"
    for segment in loaded:
        used, stored = (range(segment[key], segment[key] + segment["p_memsz"]) for key in ("p_vaddr", physical))
        for where in (used, stored):
            if where.stop > SMEM_BASE:
                raise ValueError(f"a segment at {where.start:#x} reaches SMEM, which starts at {SMEM_BASE:#x}")
        if segment["p_filesz"] > len(used):
            raise ValueError(f"the segment at {used.start:#x} has more bytes than room")
        if segment["p_filesz"] and segment["p_offset"] + segment["p_filesz"] > elf.stream_len:
            raise ELFError("it is cut short")
        # The bytes go to the physical address, as in Spike. The program's own start copies them to where it uses them.
        images.append((stored, segment.data()))
        at_run_time += [(used, b"")] * (used != stored)
    filled = sorted((where.start, where.start + len(data)) for where, data in images if data)
    for (_, end), (start, _) in itertools.pairwise(filled):
        if start < end:
            raise ValueError(f"two segments are loaded at the physical address {start:#x}")
    if not any(start <= elf["e_entry"] < end for start, end in filled):
        raise ValueError(
            f"nothing is loaded at its entry, {elf['e_entry']:#x}; segments go to their physical addresses"
        )
    if elf["e_entry"] % 2:
        raise ValueError(f"its entry, {elf['e_entry']:#x}, is odd, and no instruction starts there")
    shortest = 2 if elf["e_flags"] & COMPRESSED_FLAG else 4
    return Kernel(elf["e_entry"], images + at_run_time, dict(_symbols(elf)), shortest)


def _symbols(elf: ELFFile) -> Iterator[tuple[str, range]]:
    """A file has at most one table of each type."""
    tables = {each["sh_type"]: each for each in elf.iter_sections() if isinstance(each, SymbolTableSection)}
    room = MAX_NAME_BYTES * elf.stream_len
    for table in tables.values():
        for symbol in table.iter_symbols():
            if (room := room - len(symbol.name)) < 0:
                raise ELFError("the names of its symbols overlap")
            yield symbol.name, range(symbol["st_value"], symbol["st_value"] + symbol["st_size"])
