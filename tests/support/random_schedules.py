"""Random small schedules, which use all of the language and give the optimiser many chances to go wrong."""

import importlib.util
import random

FIELDS = ("self.x", "self.y", "self.z")
VARIABLES = (*FIELDS, "self.early", "self.late", "u", "v")
SETTINGS = ("load_stride", "store_stride", "extent", "factor", "vector_rows")
SOURCE = """
from dataclasses import dataclass
from bwgmma.programs.job import Address, Job, piece, provably, rarely, round_up, state

@dataclass(kw_only=True)
class Random(Job):
    place: Address
    x: int
    y: int
    z: int
    early: int = state(3)
    late: int = state()
    lazy: int = state()
    is_planned: int = state(0)

    def run(self):
        u = v = self.late = 1
        if not u:
            self.lazy = 0
{run}
        self.tile.copy_in(u, v, self.late)

    def helper(self, u, v=2):
{helper}
        return u
"""


class Writer:
    """Values stay from 0 to 255, so that Python's numbers and the sequencer's agree."""

    def __init__(self, seed):
        self.rng, self.may_call = random.Random(seed), False

    def one_of(self, *ways):
        return self.rng.choice(ways)()

    def leaf(self):
        return self.rng.choice([*VARIABLES, "0", "1", "2", "8"])

    def value(self, depth=2):
        if not depth or self.rng.random() < 0.4:
            return self.leaf()
        a, b = self.value(depth - 1), self.value(depth - 1)
        return self.one_of(
            lambda: f"({a} {self.rng.choice('+-*&|^')} {b} & 255)",
            lambda: f"({a} + 1 & 255)",
            lambda: f"({a} {self.rng.choice(['>>', '//', '%'])} {self.rng.choice([1, 2, 4])})",
            lambda: f"({a} + 0x12345678 >> 3 & 255)",
            lambda: f"{self.rng.choice(['min', 'max'])}({a}, {b})",
            lambda: f"({a} if {self.test(depth - 1)} else {b})",
            lambda: f"({a} {self.rng.choice(['and', 'or'])} {b})",
            lambda: f"int({self.test(0)})" if depth < 2 else f"(round_up({a}, 4) & 255)",
            lambda: f"self.helper({a}, v={b})" if self.may_call and depth == 2 else a,
        )

    def test(self, depth=1):
        a, b = self.value(depth), self.value(depth)
        return self.one_of(
            lambda: f"{a} {self.rng.choice(['<', '<=', '==', '!=', '>', '>='])} {b}",
            lambda: f"{self.leaf()} < {a} <= {b}",
            lambda: f"{a} in (1, {b})",
            lambda: f"not {a}",
            lambda: "bool(self.place)",
            lambda: f"self.helper({a})" if self.may_call and depth else b,
            lambda: f"({self.test(0)} {self.rng.choice(['and', 'or'])} not {b})" if depth else a,
        )

    def block(self, depth, in_loop):
        return ["    " + line for _ in range(self.rng.randint(1, 4)) for line in self.statement(depth, in_loop)]

    def statement(self, depth, in_loop):
        if not depth or self.rng.random() < 0.5:
            return self.simple_statement(in_loop)
        test, turns = self.rng.choice(["{}", "rarely({})"]).format(self.test()), f"turns_{depth}"
        bounds = self.rng.choice(["{} & 3", "1, {} & 7, 2", "{} & 3, 0, -1", "1"]).format(self.leaf())
        return self.one_of(
            lambda: [f"if {test}:", *self.block(depth - 1, in_loop)],
            lambda: [f"if {test}:", *self.block(depth - 1, in_loop), "else:", *self.block(depth - 1, in_loop)],
            lambda: [f"for {self.rng.choice(VARIABLES)} in range({bounds}):", *self.block(depth - 1, True)],
            lambda: [f"{turns} = 3", f"while {turns} and {test}:", f"    {turns} -= 1", *self.block(depth - 1, True)],
        )

    def simple_statement(self, in_loop):
        target, setting = self.rng.choice(VARIABLES), self.rng.choice(SETTINGS)
        leaves = ["break", "continue"] if in_loop else ["pass"]
        return self.one_of(
            lambda: [f"{target} = {self.value()}"],
            lambda: [f"{target} = {self.leaf()}"],
            lambda: [f"{target} ^= {self.value()}"],
            lambda: [f"self.tile.set_{setting}({self.rng.choice(['1', '2', f'({self.leaf()} & 15) + 1'])})"],
            lambda: [f"self.tile.set_{self.rng.choice(SETTINGS[:4])}({self.leaf()})", "self.tile.copy_in(0, 0, u)"],
            lambda: [f"self.tile.load_tiles({self.value()}, self.place, {self.leaf()}, keep=not {self.leaf()})"],
            lambda: [f"self.tile.vector_map(0, {self.value()}, {self.rng.choice(['0', '8', self.leaf()])})"],
            lambda: [f"self.tile.copy_out(piece(self.x, 0, 8), self.place, {self.value()})"],
            lambda: ["if self.place:", f"    self.place += {self.leaf()}"],
            lambda: [f"if {self.test()}:", f"    {self.rng.choice([*leaves, 'return' + ' v' * (not self.may_call)])}"],
            lambda: ["if not self.is_planned:", f"    self.lazy = {self.value()}", "    self.is_planned = 1"],
            lambda: ["if self.is_planned:", f"    {target} = self.lazy"],
        )

    def function(self, depth, statements):
        return "\n".join("    " + line for _ in range(statements) for line in self.block(depth, False))


def random_schedule(seed, folder):
    """Its class. The compiler reads source from files."""
    writer, path = Writer(seed), folder / f"schedule_{seed}.py"
    helper = writer.function(1, 1)
    writer.may_call = True
    path.write_text(SOURCE.format(helper=helper, run="        self.tile.store_word(0, 0)\n" + writer.function(3, 2)))
    spec = importlib.util.spec_from_file_location(path.stem, path)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module.Random
