"""The record of one instruction."""

from dataclasses import dataclass

from bwgmma.model.tile.config import TileConfig
from bwgmma.model.tile.effects import Access, Check, Transfer


@dataclass(frozen=True)
class Instruction:
    """R-type. `rd`, `rs1` and `rs2` say what each operand's value means, if it is read."""

    name: str
    opcode: int
    funct3: int
    funct7: int
    summary: str
    rs1: str = ""
    rs2: str = ""
    rd: str = ""
    writes: str = ""  # What the answer puts in rd.
    waits: bool = False
    flags: tuple[tuple[str, int], ...] = ()  # Fields at the low end of funct7, with their widths.
    engine: str = ""  # Empty if the front end does all that there is to do.
    sources: tuple[Access, ...] = ()
    destination: Access | None = None  # It may be read as well.
    transfer: Transfer | None = None
    checks: tuple[Check, ...] = ()
    fp32_operand: str = ""  # The register for which C takes a float, as its bits.
    only_from_host: bool = False

    @property
    def engines(self) -> set[str]:
        """The scalar engine gives every answer, so that answers keep their order."""
        return {self.engine, "scalar" if self.answers else ""} - {""}

    @property
    def accesses(self) -> dict[str, Access]:
        return {each.name: each for each in (*self.sources, self.destination) if each}

    def sources_in(self, config: TileConfig) -> list[Access]:
        """Those that this build can make. Asking for another is a fault of the format."""
        return [each for each in self.sources if each.is_built(config)]

    @property
    def answers(self) -> bool:
        return bool(self.writes) or self.waits

    @property
    def may_be_in_job(self) -> bool:
        """Nothing in a job could take an answer."""
        return not (self.answers or self.only_from_host)

    @property
    def bits(self) -> int:
        """The word with x0 for every register and all flags clear."""
        return self.funct7 << 25 | self.funct3 << 12 | self.opcode

    @property
    def fixed(self) -> int:
        """The mask of the bits that select it."""
        return (0x7F >> (free := sum(width for _, width in self.flags)) << free) << 25 | 0x707F

    def flag_fields(self) -> dict[str, range]:
        """The bits of the word that hold each flag."""
        fields, low = {}, 25
        for name, width in self.flags:
            fields[name], low = range(low, low + width), low + width
        return fields

    def with_flags(self, flags: dict[str, int]) -> int:
        fields = self.flag_fields()
        for name, value in flags.items():
            if name not in fields:
                raise ValueError(f"{self.name} has no flag {name!r}")
            if not 0 <= value < 2 ** len(fields[name]):
                raise ValueError(f"{name} must be from 0 to {2 ** len(fields[name]) - 1}, not {value}")
        return self.bits | sum(value << fields[name].start for name, value in flags.items())

    def flags_of(self, word: int) -> dict[str, int]:
        return {name: (word >> bits.start) % 2 ** len(bits) for name, bits in self.flag_fields().items()}
