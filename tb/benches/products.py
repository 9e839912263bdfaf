"""Random and directed cases for the dot unit and the array."""

import numpy as np

from bwgmma.model import dot as model
from bwgmma.model.config import TILE_K, TILE_M, TILE_N, DotConfig, MmaConfig
from bwgmma.model.formats import E4M3, FP32
from bwgmma.model.rounding import decode
from bwgmma.tb import operations
from bwgmma.tb.benches import dot_cases
from bwgmma.tb.benches.bench import Run, show
from bwgmma.tb.simulation import Simulation


def describe(a: np.ndarray, b: np.ndarray, c: np.ndarray) -> str:
    return f"a {show(a, E4M3)}\nb {show(b, E4M3)}\nc {show(c, FP32)}"


def run_dot(run: Run) -> None:
    worked, results = dot_cases.worked()
    a, b, c = dot_cases.random_cases(run.rng, 500 if run.is_slow else 20_000)
    wanted = np.concatenate([results, model.dot(a, b, c).view(np.uint32)])
    a, b, c = (np.concatenate(pair) for pair in zip(worked, (a, b, c), strict=True))
    d = operations.run_dot(run.simulation(DotConfig()), a, b, c)
    run.compare("dot", d, wanted, FP32, lambda n: describe(a[n], b[n], c[n]))


def check_gemm(
    run: Run,
    what: str,
    array: Simulation,
    a: np.ndarray,
    b: np.ndarray,
    c: np.ndarray,
    *,
    wanted: np.ndarray | None = None,
    rows: int = TILE_M,
) -> np.ndarray:
    """The RTL's result for a batch of matrices, after comparing it with `wanted` or the model's."""
    d = operations.run_gemm(array, a, b, c, rows)
    wanted = model.gemm(a, b, c) if wanted is None else wanted
    run.compare(what, d, wanted, FP32, lambda i: describe(a[i[0], i[1]], b[i[0], :, i[2]], c[i]))
    return d


def run_mma(run: Run) -> None:
    rng = run.rng
    if run.is_slow:
        array = run.simulation(MmaConfig(dot_units=2), language="2012")
        check_gemm(run, "tile", array, *_random_tiles(rng, 1, TILE_M, TILE_K))
        check_gemm(run, "short tiles", array, *_random_tiles(rng, 2, 3, 2 * TILE_K), rows=3)
        return
    array = run.simulation(MmaConfig())
    check_gemm(run, "tiles", array, *_random_tiles(rng, 60, TILE_M, TILE_K))
    check_gemm(run, "chains", array, *_random_tiles(rng, 4, TILE_M, 5 * TILE_K))
    check_gemm(run, "short tiles", array, *_random_tiles(rng, 20, 1, TILE_K), rows=1)
    check_gemm(run, "long tiles", array, *_random_tiles(rng, 2, 70, TILE_K), rows=70)

    # Each corner case takes a place on a diagonal, so that it meets one dot unit after another.
    worked, _ = dot_cases.worked()
    cases = dot_cases.random_cases(rng, 60 * TILE_M - len(worked[2]))
    a, b, c = (np.concatenate(pair).reshape(60, TILE_M, -1) for pair in zip(worked, cases, strict=True))
    check_gemm(run, "corners", array, a, b.swapaxes(1, 2), np.repeat(c, TILE_N, axis=2))


def _random_tiles(rng: np.random.Generator, batch: int, m: int, k: int) -> dot_cases.Cases:
    """No two rows or columns are alike, so a transposed or permuted tile cannot pass."""
    a, b = dot_cases.finite_codes(rng, batch, m, k), dot_cases.finite_codes(rng, batch, k, TILE_N)
    return a, b, dot_cases.addends(rng, decode(a, E4M3) @ decode(b, E4M3))
