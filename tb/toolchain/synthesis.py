"""A design as gates, from Yosys. docs/performance.md states the method and its limits."""

import re
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from bwgmma.rtl.export.design import Design
from bwgmma.rtl.export.structure import Structure
from bwgmma.tb.cost.liberty import Library
from bwgmma.tb.cost.netlist import Netlist, flattened, levels_of, read_blif
from bwgmma.tb.errors import ToolError
from bwgmma.tb.toolchain import process, tools
from bwgmma.tb.toolchain.cache import cached, digest

MAPPING = ("strash", "dc2", "&get -n", "&dch", "&nf", "&put")
SIZING = ("topo", "buffer -p", "upsize", "dnsize", "stime -p")
LOAD_FF = 5
FREE_RUNNING = {"o_ready": 1, "rst": 0}
SILENCE_SECONDS = 3 * 3600
AT_ONCE = 2
FLOP = "$_DFF_P_"
TRANSISTORS = {"$_NAND_": 4, "$_NOR_": 4, "$_NOT_": 2, FLOP: 16}
WRITE = "write_blif -icells -conn -impltf -cname mapped.blif"
PART = "part"  # The name of whatever is being synthesised, so that two units share the results for a module.


@dataclass(frozen=True)
class Gates:
    """A mapping to NAND, NOR, NOT and plain flops. The transistors include the flops'."""

    transistors: int
    flops: int
    depth: int


@dataclass(frozen=True)
class Cells:
    """A mapping to a cell library, in its unit of area. The delay is ABC's, of the slowest part by itself."""

    area: float
    delay_ns: float


class Mapped:
    """A design's parts as gates of one kind."""

    def __init__(self, top: str, parts: dict[str, Netlist], logs: list[Path]) -> None:
        self.top, self.parts, self.logs = top, parts, logs

    @cached_property
    def flat(self) -> Netlist:
        return flattened(self.top, self.parts)

    def census(self, module: str) -> Counter[str]:
        """The cells and the closed modules in one instance of a part, by their types."""
        if module not in self.parts:
            return Counter([module])
        own = Counter({kind: len(cells.nets) for kind, cells in self.parts[module].cells.items()})
        return sum((self.census(box.module) for box in self.parts[module].boxes), own)

    def blocks(self) -> dict[str, Counter[str]]:
        """The census of each instance in the top module that was synthesised by itself, and of all the `rest`."""
        found = {box.path: self.census(box.module) for box in self.parts[self.top].boxes if box.module in self.parts}
        return found | {"rest": self.census(self.top) - sum(found.values(), Counter())}


class Synthesis:
    """Deep RAMs and clock gates stay black boxes. `tied` holds input ports at constant values. Results are cached.

    With `by_module`, each instance in the top module is synthesised by itself, and so is each module that occurs
    more than once. Otherwise the whole design is flattened.
    """

    def __init__(self, design: Design, tied: Mapping[str, int] | None = None, *, by_module: bool = False) -> None:
        self._design, self._tool = design, tools.find(tools.YOSYS)
        self._tied = {name: value for name, value in (tied or {}).items() if name in ("rst", *design.inputs)}
        self.structure = structure = Structure(design.text, design.top)
        self.deep_rams = [ram for ram in structure.deep_rams if ram.module in design.ram_modules]
        shallow = {ram.module for ram in structure.rams} - {ram.module for ram in self.deep_rams}
        self._closed = {*design.ram_modules, *structure.clock_gates} - shallow
        reached = structure.counts_below(design.top, self._closed)
        self._parts = (
            [x for x in parts_of(structure) if x in reached and x not in self._closed] if by_module else [design.top]
        )

    def gates(self) -> Gates:
        census, flat = (mapped := self.to_gates()).census(self._design.top), mapped.flat
        logic = [cells for kind, cells in flat.cells.items() if kind != FLOP]
        outputs = np.concatenate([np.zeros(0, np.int32), *(cells.at("Y") for cells in logic)])
        pairs = [np.stack([x.at("A"), x.at("B" if "B" in x.pins else "A")], axis=1) for x in logic]
        depth = levels_of(flat.size, outputs, np.concatenate([np.zeros((0, 2), np.int32), *pairs])).max()
        return Gates(transistors_of(census), census[FLOP], int(depth))

    def netlist(self) -> str:
        """The Verilog of the gates that `gates` counts, with the closed modules as they were."""

        def make(folder: Path, source: Path) -> None:
            # With whole vectors, a simulator would pass one on for each bit that changes.
            self._yosys(folder, f"read_rtlil {_beside(source)}/mapped.il", "splitnets", "write_verilog -noattr gates.v")

        texts = [self.structure.modules[name] for name in sorted(self._closed)]
        for part in self._parts:
            source = self._part_in_gates(part)
            folder = cached(f"synthesis/{source.name}-verilog", lambda folder, source=source: make(folder, source))
            texts.append(self._with_names(part, (folder / "gates.v").read_text()))
        return "".join(texts)

    def cells(self, liberty: Path) -> Cells:
        library = Library(liberty)
        mapped = self.to_cells(library)
        area = sum(library.areas.get(kind, 0) * count for kind, count in mapped.census(mapped.top).items())
        pattern = re.compile(r"^ABC: WireLoad.*Delay *= *([\d.]+)", re.MULTILINE)
        delays = [float(found) for log in mapped.logs for found in pattern.findall(log.read_text())[-1:]]
        if not delays:
            raise ToolError(f"ABC gave no delay for {liberty}")
        return Cells(area=area, delay_ns=round(max(delays) / 1000, 3))

    def to_gates(self) -> Mapped:
        return self._mapped(self._part_in_gates)

    def to_cells(self, library: Library) -> Mapped:
        text = library.path.read_bytes()
        driver = next((name for name in library.cells if re.fullmatch(r"BUF_?X2|[a-z0-9_]*_buf_2", name)), None)
        files = {
            "cells.lib": text,
            "pins.constr": (f"set_driving_cell {driver}\n" * bool(driver) + f"set_load {LOAD_FF}\n").encode(),
            "map.abc": "\n".join((*MAPPING, *SIZING, "")).encode(),
        }
        commands = ["dfflibmap -liberty cells.lib", "abc -liberty cells.lib -constr pins.constr -script ./map.abc"]
        return self._mapped(lambda part: self._map(part, files, *commands, "opt_clean -purge"))

    def _part_in_gates(self, part: str) -> Path:
        commands = ["async2sync", f"dfflegalize -cell {FLOP} x", "abc -g cmos2 -script ./map.abc", "opt_clean -purge"]
        return self._map(part, {"map.abc": "\n".join((*MAPPING, "")).encode()}, *commands, "write_rtlil mapped.il")

    def _mapped(self, map_part: Callable[[str], Path]) -> Mapped:
        largest_first = sorted(self._parts, key=lambda part: -len(self._text_of(part)[0]))
        with process.workers(AT_ONCE) as pool:
            folders = dict(zip(largest_first, pool.map(map_part, largest_first), strict=True))
        is_module = self.structure.modules.__contains__
        parts = {
            x: read_blif(self._with_names(x, (folders[x] / "mapped.blif").read_text()), is_module) for x in self._parts
        }
        return Mapped(self._design.top, parts, [folder / "yosys.log" for folder in folders.values()])

    def _map(self, part: str, files: dict[str, bytes], *commands: str) -> Path:
        source = self._read(part)

        def make(folder: Path) -> None:
            for name, content in files.items():
                (folder / name).write_bytes(content)
            self._yosys(folder, f"read_rtlil {_beside(source)}/gates.il", *commands, WRITE)
            for name in files:
                (folder / name).unlink()

        return cached(f"synthesis/{source.name}-{digest(files, commands, WRITE)}", make)

    def _text_of(self, part: str) -> tuple[str, list[str]]:
        """The part's modules with numbers for names, and their real names."""
        closed, modules = {*self._closed, *self._parts} - {part}, self.structure.modules
        names = list(self.structure.counts_below(part, closed))
        text = "".join(f"(* blackbox *) {self.structure.header(x)}" if x in closed else modules[x] for x in names)
        numbered = {name: f"{PART}{n}" for n, name in enumerate(names)}
        return re.sub(rf"\b{self._design.top}\w*", lambda found: numbered.get(found[0], found[0]), text), names

    def _with_names(self, part: str, text: str) -> str:
        names = self._text_of(part)[1]
        return re.sub(
            rf"^(module |  |\.subckt ){PART}(\d+)\b", lambda x: x[1] + names[int(x[2])], text, flags=re.MULTILINE
        )

    def _read(self, part: str) -> Path:
        text, top, tied = self._text_of(part)[0], f"{PART}0", self._tied if part == self._design.top else {}
        ties = [f"delete -port w:{name}; connect -nomap -nounset -set {name} {value}" for name, value in tied.items()]
        commands = [
            "read_verilog design.v",
            *(["proc", f"cd {top}", *ties, "cd"] if ties else []),
            f"synth -flatten -noshare -noabc -top {top}",
            "delete t:$scopeinfo t:$print t:$check",
            "setattr -unset init",
            "opt_clean -purge",
            "write_rtlil gates.il",
        ]

        def make(folder: Path) -> None:
            process.notice(f"synthesising {part}; later runs will use the cache")
            (folder / "design.v").write_text(text)
            self._yosys(folder, *commands)

        return cached(f"synthesis/{digest(self._tool, commands, text)}", make)

    def _yosys(self, folder: Path, *commands: str) -> None:
        command = [self._tool.path, "-q", "-l", "yosys.log", "-p", "; ".join(commands)]
        process.run(command, cwd=folder, env=self._tool.environment(), silence=SILENCE_SECONDS)


def parts_of(structure: Structure) -> list[str]:
    """The top module, its instances' modules, and those that occur more than once. RAMs go with what holds them."""
    apart = {*structure.instances[structure.top].values(), *(x for x, count in structure.counts.items() if count > 1)}
    apart -= {ram.module for ram in structure.rams}
    return [structure.top, *(module for module in structure.modules if module in apart)]


def transistors_of(census: Mapping[str, int]) -> int:
    return sum(each * census.get(kind, 0) for kind, each in TRANSISTORS.items())


def _beside(folder: Path) -> str:
    """Yosys would split a whole path at its spaces."""
    return f"../{folder.name}"
