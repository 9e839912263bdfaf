"""Mapped gates as arrays of net numbers. Nets 0 and 1 are those constants."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

CONSTANTS = {"$false": 0, "$true": 1, "$undef": 0}


class Cells(NamedTuple):
    """All of one type."""

    pins: tuple[str, ...]
    nets: np.ndarray  # [cells, pins]

    def at(self, pin: str) -> np.ndarray:
        return self.nets[:, self.pins.index(pin)]


class Box(NamedTuple):
    """An instance of a module, with the net at each bit of its ports."""

    path: str
    module: str
    nets: dict[str, int]

    def port(self, name: str) -> np.ndarray:
        return bits_of(self.nets, name)


def bits_of(nets: Mapping[str, int], port: str) -> np.ndarray:
    names = [port] if port in nets else [f"{port}[{n}]" for n in range(sum(x.startswith(f"{port}[") for x in nets))]
    return np.array([nets[name] for name in names], np.int32)


@dataclass
class Netlist:
    size: int = 2
    inputs: dict[str, int] = field(default_factory=dict)
    outputs: dict[str, int] = field(default_factory=dict)
    cells: dict[str, Cells] = field(default_factory=dict)
    boxes: list[Box] = field(default_factory=list)
    owners: list[tuple[int, str]] = field(default_factory=list)  # Once flattened: each instance's first net and path.

    def owner(self, net: int) -> str:
        return next(path for first, path in reversed(self.owners) if net >= first)


def read_blif(text: str, is_module: Callable[[str], bool]) -> Netlist:
    """One model, as Yosys' `write_blif -icells -conn -impltf -cname` gives it."""
    numbers: dict[str, int] = defaultdict(lambda: len(numbers), CONSTANTS)
    netlist, same, pins, rows, pending = Netlist(), {}, {}, defaultdict(list), None
    for keyword, *words in filter(None, map(str.split, text.splitlines())):
        if keyword == ".subckt":
            connections = {pin: numbers[net] for pin, _, net in (word.partition("=") for word in words[1:])}
            if is_module(words[0]):
                pending = words[0], connections
                continue
            order = pins.setdefault(words[0], tuple(connections))
            rows[words[0]].append([connections[pin] for pin in order])
        elif keyword == ".cname" and pending:
            netlist.boxes.append(Box(words[0], *pending))
            pending = None
        elif keyword == ".conn":
            same[numbers[words[1]]] = numbers[words[0]]
        elif keyword in (".inputs", ".outputs"):
            getattr(netlist, keyword[1:]).update((name, numbers[name]) for name in words)
    netlist.size = len(numbers)
    netlist.cells = {kind: Cells(pins[kind], np.array(each, np.int32)) for kind, each in rows.items()}
    return _joined(netlist, same)


def flattened(top: str, parts: Mapping[str, Netlist]) -> Netlist:
    """The boxes that remain are those of other modules than the parts."""
    whole, same, gathered = Netlist(), {}, defaultdict(list)

    def place(part: Netlist, path: str) -> list[int]:
        numbers = np.arange(part.size, dtype=np.int32) + whole.size
        numbers[:2] = 0, 1
        whole.owners.append((whole.size, path))
        whole.size += part.size
        for kind, cells in part.cells.items():
            order = whole.cells.setdefault(kind, cells).pins
            gathered[kind].append(numbers[cells.nets[:, [cells.pins.index(pin) for pin in order]]])
        nets = numbers.tolist()
        for box in part.boxes:
            outer, name = {pin: nets[net] for pin, net in box.nets.items()}, f"{path}.{box.path}".lstrip(".")
            if box.module not in parts:
                whole.boxes.append(Box(name, box.module, outer))
                continue
            child = parts[box.module]
            inner = place(child, name)
            same.update((inner[net], outer[pin]) for pin, net in child.inputs.items() if pin in outer)
            same.update((outer[pin], inner[net]) for pin, net in child.outputs.items() if pin in outer)
        return nets

    nets = place(parts[top], "")
    whole.inputs, whole.outputs = (
        {x: nets[net] for x, net in each.items()} for each in (parts[top].inputs, parts[top].outputs)
    )
    whole.cells = {kind: Cells(whole.cells[kind].pins, np.concatenate(each)) for kind, each in gathered.items()}
    return _joined(whole, same)


def _joined(netlist: Netlist, same: Mapping[int, int]) -> Netlist:
    """Each key of `same` becomes the net that drives it."""
    driver = np.arange(netlist.size, dtype=np.int32)
    driver[list(same)] = list(same.values())
    while (driver != driver[driver]).any():
        driver = driver[driver]

    def renamed(nets: dict[str, int]) -> dict[str, int]:
        return {name: int(driver[net]) for name, net in nets.items()}

    netlist.outputs = renamed(netlist.outputs)
    netlist.cells = {kind: Cells(cells.pins, driver[cells.nets]) for kind, cells in netlist.cells.items()}
    netlist.boxes = [box._replace(nets=renamed(box.nets)) for box in netlist.boxes]
    return netlist


def levels_of(size: int, outputs: np.ndarray, inputs: np.ndarray) -> np.ndarray:
    """For each net, the most gates on a path to it. The gates drive `outputs` from `inputs` [gates, pins]."""
    levels = np.zeros(size, np.int16)
    while (moved := (reached := levels[inputs].max(axis=1, initial=0) + 1) != levels[outputs]).any():
        if reached.max() > 1000:
            raise ValueError("the gates have a loop")
        levels[outputs[moved]] = reached[moved]
    return levels
