"""Reading a kernel."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from elftools.common.exceptions import ELFError
from elftools.elf.elffile import ELFFile

from bwgmma.model.tile.isa import SMEM_BASE

COMPRESSED_FLAG = 1
LARGEST_IMAGE = 1 << 30
SYMBOL_TABLES = ("SHT_SYMTAB", "SHT_DYNSYM")
LONGEST_NAME = 1 << 10  # Of a symbol that can be looked up.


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
    headers = _table(elf, elf.structs.Elf_Phdr, elf["e_phoff"], elf["e_phnum"], elf["e_phentsize"])
    loaded = [segment for segment in headers if segment["p_type"] == "PT_LOAD" and segment["p_memsz"]]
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
        if segment["p_filesz"] > len(used):
            raise ValueError(f"the segment at {used.start:#x} has more bytes than room")
        data = _bytes(elf, segment["p_offset"], segment["p_filesz"])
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
    if elf["e_entry"] % 2:
        raise ValueError(f"its entry, {elf['e_entry']:#x}, is odd, and no instruction starts there")
    shortest = 2 if elf["e_flags"] & COMPRESSED_FLAG else 4
    return Kernel(elf["e_entry"], images + at_run_time, dict(_symbols(elf)), shortest)


def _symbols(elf: ELFFile) -> Iterator[tuple[str, range]]:
    """A file has at most one table of each type."""
    sections = _table(elf, elf.structs.Elf_Shdr, elf["e_shoff"], elf.num_sections(), elf["e_shentsize"])
    for table in {each["sh_type"]: each for each in sections if each["sh_type"] in SYMBOL_TABLES}.values():
        link, stride = table["sh_link"], table["sh_entsize"]
        if not stride or link >= len(sections) or sections[link]["sh_type"] != "SHT_STRTAB":
            raise ELFError("a symbol table has no entry size or no names")
        names = _bytes(elf, sections[link]["sh_offset"], sections[link]["sh_size"])
        for symbol in _table(elf, elf.structs.Elf_Sym, table["sh_offset"], table["sh_size"] // stride, stride):
            start, address = symbol["st_name"], symbol["st_value"]
            if (end := names.find(0, start, start + LONGEST_NAME + 1)) >= 0:
                yield names[start:end].decode(errors="replace"), range(address, address + symbol["st_size"])


def _table(elf: ELFFile, entry: Any, start: int, count: int, stride: int) -> list[Any]:
    """Plain records. The library's own objects follow every link and size in a file, unchecked."""
    if count and stride < entry.sizeof():
        raise ELFError("a table's entries are too short")
    data = _bytes(elf, start, count * stride)
    return [entry.parse(data[n * stride : (n + 1) * stride]) for n in range(count)]


def _bytes(elf: ELFFile, start: int, size: int) -> bytes:
    if size and start + size > elf.stream_len:
        raise ELFError("it is cut short")
    elf.stream.seek(start)
    return elf.stream.read(size)
