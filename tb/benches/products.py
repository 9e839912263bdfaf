"""Random and directed cases for the dot unit and the array."""

import dataclasses
import itertools
from collections import defaultdict

import numpy as np

from bwgmma.model import dot as model
from bwgmma.model.config import TILE_K, TILE_M, TILE_N, DotConfig, MmaConfig
from bwgmma.model.formats import E2M1, FP32, INT32
from bwgmma.model.matrices import Matrices
from bwgmma.model.profiles import Product, Runs, ScaleFormat
from bwgmma.model.rounding import decode
from bwgmma.tb.benches import dot_cases
from bwgmma.tb.benches.bench import Index, Run, show
from bwgmma.tb.benches.dot_edges import EVERY_SIZE, directed_dots
from bwgmma.tb.sim import operations
from bwgmma.tb.sim.simulation import Simulation

SHARING_ROWS = 8  # Of A, for each B of the directed cases.
SLOW_STRIDE = 181  # Icarus gets one directed case in so many. A prime, so that they fall into all lanes.


def describe(operands: Matrices, c: np.ndarray, product: Product, index: Index) -> str:
    batch, m, n = index
    lines = [
        f"{product.a.name} x {product.b.name} + {product.c.name} under {product.rule.name}",
        f"a {show(operands.a[batch, m], product.a)}",
        f"b {show(operands.b[batch, :, n], product.b)}",
        f"c {show(c[index], product.c)}",
    ]
    if operands.scales:
        lines.append(
            f"scales {show(operands.scales[0][batch, m], None)} and {show(operands.scales[1][batch, :, n], None)}"
        )
    if operands.positions is not None:
        lines.append(f"positions {operands.positions[batch, m]}")
    return "\n".join(lines)


def products_of(config: DotConfig) -> list[Product]:
    """Everything that a build can compute."""
    choices = itertools.product(config.formats, config.formats, (*config.accumulators, INT32), (False, True))
    return list(dict.fromkeys(product for choice in choices if (product := config.product(*choice))))


def random_dots(
    rng: np.random.Generator, count: int, product: Product, *, scales: bool = False, groups: int = 1
) -> tuple[Matrices, np.ndarray]:
    length = groups * product.rule.group
    operands, c = as_dots(dot_cases.random_cases(rng, count, product, length))
    return (with_scales(rng, operands) if scales and product.rule.takes_scales else operands), c


def with_scales(rng: np.random.Generator, operands: Matrices) -> Matrices:
    (batch, m, k), n = operands.a.shape, operands.b.shape[2]
    blocks = -(-k // operands.scale_block)
    scales = dot_cases.random_scales(rng, batch, m, blocks), dot_cases.random_scales(rng, batch, blocks, n)
    return dataclasses.replace(operands, scales=scales)


def with_run_scales(rng: np.random.Generator, operands: Matrices, fmt: ScaleFormat, block: int = Runs.run) -> Matrices:
    (batch, m, k), n = operands.a.shape, operands.b.shape[2]
    a, b = (dot_cases.run_scales(rng, fmt, batch, rows, -(-k // block)) for rows in (m, n))
    return dataclasses.replace(operands, scales=(a, b.mT), scale_block=block)


def random_runs(
    rng: np.random.Generator, count: int, product: Product, fmt: ScaleFormat, groups: int = 1
) -> tuple[Matrices, np.ndarray]:
    """As `random_dots`, with a scale for each 16 elements and a C that suits the scaled sum."""
    a, b = dot_cases.run_operands(rng, count, groups * product.rule.group)
    operands = with_run_scales(rng, Matrices(a[:, None], b[..., None]), fmt)
    assert operands.scales is not None
    scales = operands.scales[0][:, 0].astype(float) * operands.scales[1][..., 0].astype(float)
    terms = (decode(a, E2M1) * decode(b, E2M1)).reshape(count, -1, Runs.run).sum(axis=-1) * np.abs(scales)
    return operands, dot_cases.addends(rng, terms.sum(axis=-1), product.c)[:, None, None]


def dots_for(
    rng: np.random.Generator, count: int, config: DotConfig, product: Product, groups: int = 1
) -> list[tuple[Matrices, np.ndarray]]:
    """`count` cases or a few more, shared among the kinds of scales that the build takes."""
    formats = config.scale_formats(product.a)
    if config.has_runs(product.a):
        return [random_runs(rng, -(-count // len(formats)), product, fmt, groups) for fmt in formats]
    return [random_dots(rng, count, product, scales=bool(formats), groups=groups)]


def check_dot(
    run: Run, unit: Simulation, operands: Matrices, c: np.ndarray, product: Product, wanted: np.ndarray | None = None
) -> None:
    run.observe(operands, c, product)
    d = operations.run_dot(unit, operands, c, product)
    wanted = model.gemm(operands, c, product) if wanted is None else wanted
    run.compare("dot", d, wanted, product.c, lambda index: describe(operands, c, product, index), unit)


def as_dots(cases: dot_cases.Cases) -> tuple[Matrices, np.ndarray]:
    a, b, c = cases
    return Matrices(a[:, None], b[..., None]), c[:, None, None]


def run_dot(run: Run) -> None:
    config, default = DotConfig(), model.DEFAULT
    unit, (worked, results) = run.simulation(config), dot_cases.worked()
    quick, count = run.at_full_rate(config), 20 if run.is_slow else 20_000
    check_dot(run, quick, *random_dots(run.rng, count, default), default)
    run.check_cycles("one result a cycle", quick.cycles, count + quick.design.latency)
    if run.is_slow:
        a, b, c = (each[run.seed % SLOW_STRIDE :: SLOW_STRIDE] for each in directed_dots())
    else:
        a, b, c = directed_dots(sizes=EVERY_SIZE)
    check_dot(run, quick, *as_dots((a, b, c)), default)
    check_dot(run, unit, *as_dots(worked), default, results[:, None, None])
    check_dot(run, unit, *random_dots(run.rng, 200 if run.is_slow else 2000, default), default)


def check_gemm(
    run: Run,
    what: str,
    array: Simulation,
    operands: Matrices,
    c: np.ndarray,
    product: Product = model.DEFAULT,
    *,
    wanted: np.ndarray | None = None,
    rows: int = TILE_M,
    transposed: bool = False,
) -> np.ndarray:
    """The RTL's result for a batch of matrices, after comparing it with `wanted` or the golden model's."""
    run.observe(operands, c, rows)
    d = operations.run_gemm(array, operands, c, product, rows, transposed)
    wanted = model.gemm(operands, c, product) if wanted is None else wanted
    run.compare(what, d, wanted, product.c, lambda index: describe(operands, c, product, index), array)
    return d


def run_mma(run: Run) -> None:
    rng = run.rng
    if run.is_slow:
        array = run.simulation(MmaConfig(dot_units=2), language="2012")
        check_gemm(run, "tile", array, *random_tiles(rng, 1, TILE_M, TILE_K))
        check_gemm(run, "short tiles", array, *random_tiles(rng, 2, 3, 2 * TILE_K), rows=3)
        return
    quick, count = run.at_full_rate(MmaConfig()), 60
    check_gemm(run, "tiles", quick, *random_tiles(rng, count, TILE_M, TILE_K))
    first_b = TILE_N + 1
    run.check_cycles("16 cycles an operation", quick.cycles, first_b + TILE_M * count + quick.design.latency)
    check_gemm(run, "short tiles", quick, *random_tiles(rng, 20, 1, TILE_K), rows=1)
    check_gemm(run, "long tiles", quick, *random_tiles(rng, 1, 70, TILE_K), rows=70)
    check_gemm(run, "directed", quick, *sharing_b(*directed_tiles()), rows=SHARING_ROWS)
    array = run.simulation(MmaConfig())
    check_gemm(run, "chains", array, *random_tiles(rng, 4, TILE_M, 5 * TILE_K))
    check_gemm(run, "short chains", array, *random_tiles(rng, 2, 1, 3 * TILE_K), rows=1)
    check_gemm(run, "long chains", array, *random_tiles(rng, 1, 40, 2 * TILE_K), rows=40)

    # Each corner case takes a place on a diagonal, so that it meets one dot unit after another.
    worked, _ = dot_cases.worked()
    cases = dot_cases.random_cases(rng, 60 * TILE_M - len(worked[2]))
    a, b, c = (np.concatenate(pair).reshape(60, TILE_M, -1) for pair in zip(worked, cases, strict=True))
    check_gemm(run, "corners", array, Matrices(a, b.mT), np.repeat(c, TILE_N, axis=2))


def directed_tiles(product: Product = model.DEFAULT, length: int = TILE_K) -> tuple[Matrices, np.ndarray]:
    """Single rows of A, [n, 1, length]. Each directed dot product is in all columns at once, so in every dot unit.

    Then each column in turn holds the only NaN, Inf or -0, which must not reach its neighbours.
    """
    a, b, c = directed_dots(product, length)
    alone = np.eye(TILE_N, dtype=bool)
    parts = [(a, np.repeat(b[..., None], TILE_N, axis=2), np.repeat(c[:, None], TILE_N, axis=1))]
    if not product.c.is_integer:
        results = model.dot(a, b, c, product)
        kinds = (np.isnan(results), np.isinf(results), (results == 0) & np.signbit(results))
        for found in filter(len, map(np.flatnonzero, kinds)):
            for n in found[[0, -1]]:  # The first is due to the products where it can be, and the last to C.
                parts.append((np.tile(a[n], (TILE_N, 1)), b[n][:, None] * alone[:, None], np.where(alone, c[n], 0)))
    a, b, c = (np.concatenate(each) for each in zip(*parts, strict=True))
    return Matrices(a[:, None], b), c[:, None]


def sharing_b(operands: Matrices, c: np.ndarray) -> tuple[Matrices, np.ndarray]:
    """Single rows of A, gathered by their B, since loading it takes most of a single row's cycles. Some repeat."""
    groups = defaultdict(list)
    for n, b in enumerate(operands.b):
        groups[b.tobytes()].append(n)
    order = np.concatenate([np.resize(each, (-(-len(each) // SHARING_ROWS), SHARING_ROWS)) for each in groups.values()])
    return Matrices(operands.a[order, 0], operands.b[order[:, 0]]), c[order, 0]


def random_tiles(
    rng: np.random.Generator,
    batch: int,
    m: int,
    k: int,
    product: Product = model.DEFAULT,
    *,
    n: int = TILE_N,
    sparse: bool = False,
) -> tuple[Matrices, np.ndarray]:
    """No two rows or columns are alike, so a transposed or permuted tile cannot pass."""
    binades = 8 if product.c == FP32 else 3  # So that few sums overflow.
    a = dot_cases.finite_codes(rng, batch, m, k, fmt=product.a, binades=binades)
    b = dot_cases.finite_codes(rng, batch, k << sparse, n, fmt=product.b, binades=binades)
    positions = rng.integers(0, 4, a.shape, np.uint8) if sparse else None
    return Matrices(a, b, positions=positions), dot_cases.addends(
        rng, decode(a, product.a) @ decode(b[:, :k], product.b), product.c
    )
