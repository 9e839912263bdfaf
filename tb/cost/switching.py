"""A mapped netlist, cycle by cycle, with the energy of every net that changes. Glitches and wires are not in it."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from bwgmma.rtl.export.structure import RamShape
from bwgmma.tb.cost.cell_power import powers_of
from bwgmma.tb.cost.liberty import Library, truth_table
from bwgmma.tb.cost.netlist import Box, Netlist, bits_of, levels_of
from bwgmma.tb.cost.technology import Fitting

MAX_INPUTS = 6  # So that a truth table is one word.


@dataclass(frozen=True)
class Functions:
    outputs: np.ndarray
    inputs: np.ndarray  # [functions, MAX_INPUTS]
    tables: np.ndarray

    @classmethod
    def joined(cls, parts: list["Functions"]) -> "Functions":
        return cls(*(np.concatenate([getattr(x, name) for x in parts]) for name in ("outputs", "inputs", "tables")))

    def __getitem__(self, some: np.ndarray) -> "Functions":
        return Functions(self.outputs[some], self.inputs[some], self.tables[some])

    def of(self, values: np.ndarray) -> np.ndarray:
        rows = values[self.inputs] @ (1 << np.arange(MAX_INPUTS, dtype=np.uint8))
        return (self.tables >> rows).astype(np.uint8) & 1


def require_power(library: Library) -> None:
    if library.supply <= 0 or not next(library.group.below("internal_power"), None):
        raise ValueError(f"{library.path} lacks a `nom_voltage` or tables of `internal_power`, which energy needs")


def clock_joules(netlist: Netlist, library: Library) -> dict[int, float]:
    """For each clock's net, what the flops on it take in a cycle."""
    joules: dict[int, float] = defaultdict(float)
    for power, cells in powers_of(netlist, library):
        for flop in power.cell.each("ff"):
            for pin in power.cell.each("pin"):
                if pin.name == flop.get("clocked_on"):
                    cycle = 2 * power.input_joules(pin)
                    for net, count in zip(*np.unique(cells.at(pin.name), return_counts=True), strict=True):
                        joules[int(net)] += cycle * int(count)
    return dict(joules)


class Circuit:
    """It powers up with zeros. `joules` adds up the `logic`, the `clock` and the accesses to the `rams` with macros."""

    def __init__(
        self, netlist: Netlist, library: Library, rams: Mapping[str, RamShape], fittings: Mapping[str, Fitting]
    ) -> None:
        self._netlist, self._size = netlist, netlist.size
        logic, self._flops = self._functions(library)
        levels = levels_of(self._size, logic.outputs, logic.inputs)[logic.outputs]
        self._levels = [logic[levels == level] for level in np.unique(levels)]
        self._weights, self._clock = self._net_joules(library), sum(clock_joules(netlist, library).values())
        self._rams = [_Ram(box, rams[box.module], fittings.get(box.module)) for box in netlist.boxes]
        self._values = np.zeros(self._size, np.uint8)
        self._values[1] = 1
        self._before = self._values.copy()
        self.joules: dict[str, float] = dict.fromkeys(("logic", "clock", "rams"), 0.0)

    def _functions(self, library: Library) -> tuple[Functions, Functions]:
        """Of the outputs of all cells, and of the flops' next states. Each state gets a net of its own."""
        logic, flops = [], []
        for kind, cells in self._netlist.cells.items():
            cell, count = library.cells[kind], len(cells.nets)
            used = [pin for pin in cell.each("pin") if pin.name in cells.pins]
            nets = {pin.name: cells.at(pin.name) for pin in used if pin.get("direction") == "input"}
            wanted = [(logic, cells.at(pin.name), pin.get("function")) for pin in used if pin.name not in nets]
            for flop in cell.each("ff"):
                for name, inversion in zip(flop.arguments, ("", "!"), strict=False):
                    nets[name], self._size = (
                        np.arange(self._size, self._size + count, dtype=np.int32),
                        self._size + count,
                    )
                    wanted.append((flops, nets[name], f"{inversion}({flop.get('next_state')})"))
            for found, outputs, function in wanted:
                names = [name for name in nets if name in function]
                if len(names) > MAX_INPUTS:
                    raise ValueError(f"the cell {kind} has more than {MAX_INPUTS} inputs, which is not implemented")
                inputs = np.zeros((count, MAX_INPUTS), np.int32)
                for n, name in enumerate(names):
                    inputs[:, n] = nets[name]
                found.append(Functions(outputs, inputs, np.full(count, truth_table(function, names), np.uint64)))
        return Functions.joined(logic), Functions.joined(flops)

    def _net_joules(self, library: Library) -> np.ndarray:
        loads, joules = np.zeros(self._size), np.zeros(self._size)
        pins = [
            (power, pin, cells.at(pin.name))
            for power, cells in powers_of(self._netlist, library)
            for pin in power.cell.each("pin")
            if pin.name in cells.pins
        ]
        for power, pin, nets in pins:
            if pin.get("direction") == "input":
                np.add.at(loads, nets, pin.number("capacitance") * library.farads)
                np.add.at(joules, nets, power.input_joules(pin))
        for power, pin, nets in pins:
            if pin.get("direction") == "output":
                joules[nets] += power.internal_joules(pin, loads[nets])
        return joules

    def port(self, name: str) -> np.ndarray:
        return bits_of(self._netlist.inputs | self._netlist.outputs, name)

    def __getitem__(self, nets: np.ndarray) -> np.ndarray:
        return self._values[nets]

    def __setitem__(self, nets: np.ndarray, bits: np.ndarray | int) -> None:
        self._values[nets] = bits

    def settle(self) -> None:
        for level in self._levels:
            self._values[level.outputs] = level.of(self._values)

    def tick(self) -> None:
        """Counts the cycle that has settled, and ends it."""
        values = self._values
        self.joules["logic"] += float(self._weights[values != self._before].sum())
        self.joules["clock"] += self._clock
        self._before = values.copy()
        self.joules["rams"] += sum(ram.tick(self._before, values) for ram in self._rams)
        values[self._flops.outputs] = self._flops.of(self._before)


class _Ram:
    def __init__(self, box: Box, shape: RamShape, fitting: Fitting | None) -> None:
        self._words, self._joules = (
            np.zeros((shape.words, shape.width), np.uint8),
            fitting.access_joules if fitting else 0,
        )
        self._nets = {name: box.port(name) for name in ("write_enable", "write_data", "read_enable", "read_data")}
        self._nets |= {
            f"{x}_address": box.port(f"{x}_address" if shape.ports > 1 else "address") for x in ("read", "write")
        }

    def tick(self, before: np.ndarray, after: np.ndarray) -> float:
        bits = {name: before[nets] for name, nets in self._nets.items()}
        read_at, write_at = (int(x @ 2 ** np.arange(len(x))) for x in (bits["read_address"], bits["write_address"]))
        if reads := bits["read_enable"].any():
            after[self._nets["read_data"]] = self._words[read_at]
        if writes := bits["write_enable"].any():
            chosen = np.repeat(bits["write_enable"], self._words.shape[1] // len(bits["write_enable"]))
            np.copyto(self._words[write_at], bits["write_data"], where=chosen.astype(bool))
        return self._joules * (int(reads) + int(writes))
