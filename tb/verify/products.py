"""Holds a user's array to a rule, and finds its simplest failure. A dot unit is an array of one row and one column."""

from dataclasses import dataclass

import numpy as np

from bwgmma.model import dot
from bwgmma.model.config import TILE_N
from bwgmma.model.matrices import Matrices, pack
from bwgmma.model.profiles import GPUS, PROFILES, Exact, Product
from bwgmma.model.rounding import encode
from bwgmma.tb.benches import dot_cases
from bwgmma.tb.benches.bench import show
from bwgmma.tb.benches.dot_edges import directed_dots
from bwgmma.tb.benches.products import directed_tiles
from bwgmma.tb.sim.job import Job
from bwgmma.tb.verify.port_map import PortMap
from bwgmma.tb.verify.shrinking import complexity, simpler_cases
from bwgmma.tb.verify.subject import Subject, Verdict, both_nan

MAX_SHRINKING_STEPS = 100
SIZES = {"icarus": 8, "verilator": 64}  # Of results, below each of which a bit walks through every place.
Place = tuple[int, int]  # A row and a column of the result.


@dataclass(frozen=True)
class Operations:
    """Codes a [n, rows, products] and b [n, products, columns], and c [n, rows, columns] in its own dtype."""

    a: np.ndarray
    b: np.ndarray
    c: np.ndarray

    def __getitem__(self, chosen: np.ndarray | slice) -> "Operations":
        return Operations(self.a[chosen], self.b[chosen], self.c[chosen])

    def dots_at(self, place: Place) -> dot_cases.Cases:
        row, column = place
        return self.a[:, row], self.b[:, :, column], self.c[:, row, column]


def port_widths(port_map: PortMap, product: Product) -> dict[str, int]:
    rows, columns = port_map.shape
    rows_at_once, columns_at_once = (1, 1) if port_map.holds_b else (rows, columns)
    sums = rows_at_once * columns * product.c.bits
    return {
        "a": rows_at_once * port_map.products * product.a.storage_bits,
        "b": columns_at_once * port_map.products * product.b.storage_bits,
        "c": sums,
        "d": sums,
    }


def verify_products(subject: Subject, product: Product, count: int) -> Verdict:
    cases = _cases(subject, product, count)
    got = subject.examine(_job(subject.port_map, cases, product), len(cases.c))
    got, wanted = got.view(product.c.code_dtype).reshape(cases.c.shape), _expected(cases, product)
    matches = [
        name
        for name, other in _alternatives(product).items()
        if not subject.differ(got, _expected(cases, other), product.c).any()
    ]
    wrong, is_nan = subject.differ(got, wanted, product.c), both_nan(got, wanted, product.c)
    if not wrong.any():
        return Verdict(wrong.size, 0, matches)

    telling = wrong & ~is_nan if (wrong & ~is_nan).any() else wrong
    _, row, column = np.argwhere(telling)[0].tolist()
    failing = np.flatnonzero(telling[:, row, column])
    simplest = failing[complexity(*cases[failing].dots_at((row, column)), product).argmin()]
    shrunk = _shrunk(
        subject, cases[simplest : simplest + 1], (row, column), product, bool(is_nan[simplest, row, column])
    )
    shown = cases[: simplest + 1] if shrunk is None else shrunk
    replay = subject.play(_job(subject.port_map, shown, product), waves="failure")
    result = replay.results.view(product.c.code_dtype).reshape(shown.c.shape)[-1, row, column]

    lines = [f"row {row}, column {column}"] if subject.port_map.unit == "mma" else []
    lines += _described(shown[-1:], (row, column), result, product)
    if shrunk is None:
        lines.append("It is right by itself: other rows, columns or earlier inputs reach this result.")
    cycle = replay.cycles[row - cases.c.shape[1] if subject.port_map.holds_b else -1]
    return Verdict(wrong.size, int(wrong.sum()), matches, int((wrong & is_nan).sum()), lines, int(cycle), replay.waves)


def _cases(subject: Subject, product: Product, count: int) -> Operations:
    rng, port_map = np.random.default_rng(subject.seed), subject.port_map
    parts = [_on_diagonals(dot_cases.random_cases(rng, count, product, port_map.products), *port_map.shape)]
    if port_map.unit == "dot":
        parts.append(_on_diagonals(directed_dots(product, port_map.products, SIZES[subject.simulator]), 1, 1))
    elif subject.simulator == "icarus":
        parts.append(_on_diagonals(directed_dots(product, port_map.products), *port_map.shape))
    else:
        parts.append(_directed_in_every_place(product, port_map.products, *port_map.shape))
    cases = Operations(*(np.concatenate(each) for each in zip(*parts, strict=True)))
    return cases[rng.permutation(len(cases.c))]


def _on_diagonals(dots: dot_cases.Cases, rows: int, columns: int) -> tuple[np.ndarray, ...]:
    """Each dot product once, in a row and a column that move along from one operation to the next."""
    at_once = min(rows, columns)
    number = np.arange(-(-len(dots[2]) // at_once))[:, None]
    in_row = (number * at_once + np.arange(rows) % at_once) % len(dots[2])
    in_column = (number * at_once + (number + np.arange(columns)) % at_once) % len(dots[2])
    return dots[0][in_row], dots[1][in_column].mT, dots[2][in_row][..., None].repeat(columns, axis=2)


def _directed_in_every_place(product: Product, length: int, rows: int, columns: int) -> tuple[np.ndarray, ...]:
    single_rows, c = directed_tiles(product, length)
    in_turn = np.arange(columns) % TILE_N
    return single_rows.a.repeat(rows, axis=1), single_rows.b[..., in_turn], c[..., in_turn].repeat(rows, axis=1)


def _job(port_map: PortMap, cases: Operations, product: Product) -> Job:
    operations, rows, columns = cases.c.shape
    b = cases.b.mT if port_map.b_transposed else cases.b
    transfers, b_transfers = (operations * rows, operations * columns) if port_map.holds_b else (operations, operations)
    b_bytes = pack(b.reshape(b_transfers, -1), product.b.storage_bits)
    values = {
        "i_a": pack(cases.a.reshape(transfers, -1), product.a.storage_bits),
        "i_c": cases.c.reshape(transfers, -1),
    }
    if not port_map.holds_b:
        return Job({"i": transfers, "o": transfers}, values | {"i_b": b_bytes})
    if "last" in port_map.ports:
        values["i_last"] = np.arange(rows) == rows - 1
    return Job({"b": b_transfers, "i": transfers, "o": transfers}, values | {"b_data": b_bytes})


def _expected(cases: Operations, product: Product) -> np.ndarray:
    a, b, missing = cases.a, cases.b, -cases.a.shape[-1] % product.rule.group
    if missing and isinstance(product.rule, Exact):
        # The golden model fills a short group with +0, which costs a sum of -0 its sign. 0 x -1 changes nothing.
        minus_one = encode(-np.ones(1), product.b)[0] << product.b.ignored_bits
        a = np.pad(a, ((0, 0), (0, 0), (0, missing)))
        b = np.pad(b, ((0, 0), (0, missing), (0, 0)), constant_values=minus_one)
    return dot.gemm(Matrices(a, b), cases.c, product).view(product.c.code_dtype)


def _alternatives(product: Product) -> dict[str, Product]:
    found = {product.rule.name: product}
    for name, profile in PROFILES.items():
        rules = dict(profile.rules)
        if (
            name not in GPUS
            and (rule := rules.get(product.a))
            and rule == rules.get(product.b)
            and product.c in rule.accumulators
        ):
            found[name] = Product(product.a, product.b, product.c, rule, product.saturate)
    return found


def _shrunk(subject: Subject, case: Operations, place: Place, product: Product, is_nan: bool) -> Operations | None:
    """The simplest operation found that fails at this place, with +0 everywhere else; None if the case needs more.

    Unless `is_nan`, it must be wrong by more than a NaN's code.
    """
    (row, column), best, dots = place, None, case.dots_at(place)
    for _ in range(MAX_SHRINKING_STEPS):
        alone = Operations(
            *(np.zeros((len(dots[2]), *each.shape[1:]), each.dtype) for each in (case.a, case.b, case.c))
        )
        alone.a[:, row], alone.b[:, :, column], alone.c[:, row, column] = dots
        results = subject.play(_job(subject.port_map, alone, product)).results
        got = results.view(product.c.code_dtype).reshape(alone.c.shape)[:, row, column]
        wanted = _expected(alone, product)[:, row, column]
        failing = np.flatnonzero((got != wanted) & (is_nan | ~both_nan(got, wanted, product.c)))
        if not failing.size:
            break
        n = failing[complexity(*dots, product)[failing].argmin()]
        best = alone[n : n + 1]
        dots = simpler_cases(dots[0][n], dots[1][n], dots[2][n : n + 1], product)
        if not len(dots[2]):
            break
    return best


def _described(case: Operations, place: Place, result: np.generic, product: Product) -> list[str]:
    [a], [b], c = case.dots_at(place)
    lines = [f"k = {k}: a {show(a[k], product.a)}, b {show(b[k], product.b)}" for k in np.flatnonzero(a | b)]
    return [
        *lines,
        f"c {show(c, product.c)}",
        f"design   {show(result, product.c)}",
        f"expected {show(_expected(case, product)[0][place], product.c)}",
    ]
