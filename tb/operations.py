"""Arrays to transfers and back, for each unit. Nothing here computes: it only pads, orders and repeats."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from bwgmma.model.config import TILE_K, TILE_M, TILE_N, ConvertConfig, SoftmaxConfig
from bwgmma.model.formats import Format
from bwgmma.model.softmax_constants import OUT_SCALE_BITS
from bwgmma.tb.errors import SimulationError
from bwgmma.tb.job import Job
from bwgmma.tb.simulation import Simulation


def pad(array: np.ndarray, *multiples: int, fill: float = 0) -> np.ndarray:
    """The array with its last axes extended to these multiples."""
    lead = array.ndim - len(multiples)
    extra = [(0, -size % multiple) for size, multiple in zip(array.shape[lead:], multiples, strict=True)]
    return np.pad(array, [(0, 0)] * lead + extra, constant_values=fill)


def run_dot(simulation: Simulation, a: np.ndarray, b: np.ndarray, c: np.ndarray) -> np.ndarray:
    """E4M3 codes a, b [n, K] and float32 c [n]. Each result returns as the next group's C."""
    a_groups, b_groups = (
        pad(x, TILE_K).reshape(len(c), -1, TILE_K).swapaxes(0, 1).reshape(-1, TILE_K) for x in (a, b)
    )
    count = len(a_groups)
    job = Job({"i": count, "o": count}, {"i_a": a_groups, "i_b": b_groups, "i_c": c}, ("i_c", "o_d"))
    return simulation.run(job)["o_d"][-len(c) :].view("<f4")[:, 0]


def run_gemm(
    simulation: Simulation, a: np.ndarray, b: np.ndarray, c: np.ndarray, rows: int = TILE_M
) -> np.ndarray:
    """E4M3 codes a [batch, M, K], b [batch, K, N] and float32 c [batch, M, N], `rows` of A to a tile of B.

    K is the outermost loop, so that a result is back long before it is needed as C.
    """
    batch, m, n = c.shape
    a_tiles, b_tiles, c_tiles = _tiles(a, rows, TILE_K), _tiles(b, TILE_K, TILE_N), _tiles(c, rows, TILE_N)
    order = (b_tiles.shape[1], *c_tiles.shape[:3])  # k, batch, m, n
    a_rows = np.broadcast_to(a_tiles.transpose(2, 0, 1, 3, 4)[:, :, :, None], (*order, rows, TILE_K))
    b_rows = np.broadcast_to(b_tiles.swapaxes(0, 1)[:, :, None], (*order, TILE_K, TILE_N))
    values = {
        "b_data": b_rows.reshape(-1, TILE_K),
        "i_a": a_rows.reshape(-1, TILE_K),
        "i_c": c_tiles.reshape(-1, TILE_N),
        "i_last": np.arange(rows) == rows - 1,
    }
    count = len(values["i_a"])
    job = Job({"b": len(values["b_data"]), "i": count, "o": count}, values, ("i_c", "o_d"))
    d_tiles = simulation.run(job)["o_d"][-len(values["i_c"]) :].view("<f4").reshape(c_tiles.shape)
    return d_tiles.swapaxes(2, 3).reshape(batch, c_tiles.shape[1] * rows, -1)[:, :m, :n]


def _tiles(matrices: np.ndarray, height: int, width: int) -> np.ndarray:
    """[batch, tile row, tile column, height, width]"""
    padded = pad(matrices, height, width)
    return padded.reshape(len(padded), -1, height, padded.shape[-1] // width, width).swapaxes(2, 3)


@dataclass(frozen=True)
class SoftmaxRows:
    """Rows of one length that share their settings."""

    scores: np.ndarray  # float32 [rows, length]
    fmt: Format
    scale: float = 1.0
    out_exponent: int = 0


def run_softmax(simulation: Simulation, groups: Sequence[SoftmaxRows]) -> list[np.ndarray]:
    """The codes of each group, all sent back to back. Rows are filled up with -Inf, which has no effect."""
    assert isinstance(simulation.config, SoftmaxConfig)
    lanes = simulation.config.lanes
    scores = [
        pad(group.scores, lanes, fill=-np.inf).reshape(len(group.scores), -1, lanes) for group in groups
    ]
    counts = [rows.size // lanes for rows in scores]
    last = np.concatenate(
        [np.tile(np.arange(rows.shape[1]) == rows.shape[1] - 1, len(rows)) for rows in scores]
    )
    settings = {
        "i_scale": np.array([group.scale for group in groups], np.float32),
        "i_out_scale": np.array([group.out_exponent % 2**OUT_SCALE_BITS for group in groups], np.uint8),
        "i_format": np.array([group.fmt.port_code for group in groups], np.uint8),
    }
    values = {
        "i_scores": np.concatenate([rows.reshape(-1, lanes) for rows in scores]),
        "i_last": last,
        **{name: np.repeat(each, counts) for name, each in settings.items()},
    }
    outputs = simulation.run(Job({"i": len(last), "o": len(last)}, values))
    if not np.array_equal(outputs["o_last"][:, 0], last):
        raise SimulationError("softmax did not end its rows where their scores ended")
    return [
        part.view(group.fmt.code_dtype)[:, :lanes].reshape(len(group.scores), -1)[:, : group.scores.shape[1]]
        for group, part in zip(groups, np.split(outputs["o_p"], np.cumsum(counts)[:-1]), strict=True)
    ]


def run_convert_words(
    simulation: Simulation, x: np.ndarray, **fields: np.ndarray | int
) -> tuple[np.ndarray, np.ndarray]:
    """The instruction form: float32 x [transfers, lanes] to words and each transfer's error flag.

    `fields` are the other input ports without their prefix, as one value or one a transfer; the rest are 0.
    """
    values = {"i_x": x}
    for name, bits in simulation.design.inputs.items():
        if name not in ("i_x", "i_valid", "o_ready"):
            given = np.atleast_1d(fields.pop(name.removeprefix("i_"), 0))
            if name in ("i_random", "i_dest"):
                values[name] = np.broadcast_to(
                    given.astype(np.uint32), x.shape if given.ndim > 1 else x[:1].shape
                )
            else:
                values[name] = given.astype(f"u{-(-bits // 8)}")
    if fields:
        raise ValueError(f"this converter has no port for {', '.join(fields)}")
    outputs = simulation.run(Job({"i": len(x), "o": len(x)}, values))
    return outputs["o_y"].view("<u4"), outputs["o_error"][:, 0].astype(bool)


def run_convert(
    simulation: Simulation,
    x: np.ndarray,
    fmt: Format,
    rounding: int,
    saturate: int,
    *,
    random: np.ndarray | None = None,
    seed: int | None = None,
    offset: int = 0,
) -> np.ndarray:
    """The codes of a flat float32 array. With `seed`, the unit's own generator gives the random bits."""
    assert isinstance(simulation.config, ConvertConfig)
    lanes = simulation.config.lanes
    fields: dict[str, np.ndarray | int] = {
        "format": fmt.port_code,
        "rounding": rounding,
        "saturate": saturate,
    }
    skipped = 0 if seed is None else offset % lanes  # The generator starts at a multiple of the lanes.
    rows = pad(np.pad(x, (skipped, 0)), lanes).reshape(-1, lanes)
    if seed is not None:
        index = np.arange(len(rows), dtype=np.uint64) * np.uint64(lanes) + np.uint64(offset - skipped)
        fields |= {"seeded": 1, "seed": seed, "index": index}
    elif random is not None:
        fields["random"] = pad(random, lanes).reshape(-1, lanes)
    words, errors = run_convert_words(simulation, rows, **fields)
    if errors.any():
        raise SimulationError(f"this build of the converter refused {fmt.name} in that mode")
    return words.reshape(-1)[skipped : skipped + len(x)].astype(np.uint8)
