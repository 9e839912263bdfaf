"""Matrices to the transfers of the dot unit and the array, and back."""

import numpy as np

from bwgmma.model.config import TILE_M, TILE_N, DotConfig, MmaConfig
from bwgmma.model.dot.scales import scale_codes
from bwgmma.model.matrices import Matrices, pack, pad
from bwgmma.model.profiles import Product, ScaleFormat
from bwgmma.rtl.export.design import Design
from bwgmma.tb.sim.job import Index, Job, as_bytes
from bwgmma.tb.sim.simulation import Simulation


def for_ports(design: Design, values: dict[str, np.ndarray | int]) -> dict[str, np.ndarray]:
    """Each value at the width of its port. A build that has no port for a setting has only one choice."""
    fitted = {}
    for name, value in values.items():
        if bits := design.inputs.get(name):
            fitted[name] = pad(
                as_bytes(np.array([value], np.uint8) if isinstance(value, int) else value), -(-bits // 8)
            )
    return fitted


def _dot_of(simulation: Simulation) -> DotConfig:
    config = simulation.config
    assert isinstance(config, DotConfig | MmaConfig)
    return config if isinstance(config, DotConfig) else config.dot


def _settings(product: Product, b_stream: str) -> dict[str, np.ndarray | int]:
    formats = {"i_a_format": product.a, b_stream + "format": product.b, "i_c_format": product.c}
    return {**{name: fmt.port_code for name, fmt in formats.items()}, "i_saturate": int(product.saturate)}


def _scales(dot: DotConfig, operands: Matrices, product: Product) -> tuple[np.ndarray, np.ndarray, int, ScaleFormat]:
    """Codes [batch, M, count] and [batch, count, N], how many of them a group has, and their format."""
    (batch, m, k), n, group = operands.a.shape, operands.b.shape[2], product.rule.group
    per_group = dot.scale_count(product.a)
    if operands.scales:
        return *scale_codes(operands, group // per_group, group), per_group, ScaleFormat.of(operands.scales[0])
    fmt, count = ScaleFormat.E4M3 if dot.has_runs(product.a) else ScaleFormat.E8M0, -(-k // group) * per_group
    return np.full((batch, m, count), fmt.one, np.uint8), np.full((batch, count, n), fmt.one, np.uint8), per_group, fmt


def _words(c: np.ndarray) -> np.ndarray:
    return c.view(f"u{c.itemsize}").astype("<u4")


def dot_ports(dot: DotConfig, operands: Matrices, c: np.ndarray, product: Product) -> dict[str, np.ndarray | int]:
    """The dot unit's inputs for a batch of single results, one group of them all after another."""
    group, count = product.rule.group, len(c)

    def by_group(codes: np.ndarray, size: int) -> np.ndarray:
        return pad(codes.reshape(count, -1), size).reshape(count, -1, size).swapaxes(0, 1).reshape(-1, size)

    a_scales, b_scales, per_group, scale_format = _scales(dot, operands, product)
    return {
        "i_a": pack(by_group(operands.a, group), product.a.storage_bits),
        "i_b": pack(by_group(operands.b, group), product.b.storage_bits),
        "i_c": _words(c.reshape(-1)),
        "i_a_scale": by_group(a_scales, per_group),
        "i_b_scale": by_group(b_scales, per_group),
        "i_scale_format": scale_format,
        **_settings(product, "i_b_"),
    }


def run_dot(simulation: Simulation, operands: Matrices, c: np.ndarray, product: Product) -> np.ndarray:
    """A batch of single results, c [n, 1, 1]. Each returns as the next group's C."""
    values = for_ports(simulation.design, dot_ports(_dot_of(simulation), operands, c, product))
    count = len(values["i_a"])
    job = Job({"i": count, "o": count}, values, ("i_c", "o_d"), lambda index: count - len(c) + index[0])
    words = simulation.run(job)["o_d"][-len(c) :]
    return words.view("<u4").astype(product.c.code_dtype).view(c.dtype).reshape(c.shape)


def gemm_job(
    dot: DotConfig,
    design: Design,
    operands: Matrices,
    c: np.ndarray,
    product: Product,
    rows: int = TILE_M,
    transposed: bool = False,
) -> Job:
    """A batch of products on the array, `rows` of A to a tile of B.

    K is the outermost loop, so that a result is back long before it is needed as C.
    """
    group, sparse = product.rule.group, operands.positions is not None
    c_tiles = _tiles(_words(c), rows, TILE_N)
    order = (-(-operands.a.shape[2] // group), *c_tiles.shape[:3])  # k, batch, m, n

    def by_row(values: np.ndarray, width: int) -> np.ndarray:
        tiles = _tiles(values, rows, width).transpose(2, 0, 1, 3, 4)[:, :, :, None]
        return np.broadcast_to(tiles, (*order, rows, width)).reshape(-1, width)

    def by_tile(values: np.ndarray, height: int, by_columns: bool) -> np.ndarray:
        tiles = np.broadcast_to(_tiles(values, height, TILE_N).swapaxes(0, 1)[:, :, None], (*order, height, TILE_N))
        return (tiles.mT if by_columns else tiles).reshape(-1, height)

    a_scales, b_scales, per_group, scale_format = _scales(dot, operands, product)
    values = {
        "b_data": pack(by_tile(operands.b, group << sparse, transposed), product.b.storage_bits),
        "b_scale": by_tile(b_scales, per_group, True),
        "b_transposed": int(transposed),
        "b_sparse": int(sparse),
        "i_a": pack(by_row(operands.a, group), product.a.storage_bits),
        "i_a_scale": by_row(a_scales, per_group),
        "i_scale_format": scale_format,
        "i_positions": 0 if operands.positions is None else pack(by_row(operands.positions, group), 2),
        "i_c": c_tiles.reshape(-1, TILE_N),
        "i_last": np.arange(rows) == rows - 1,
        **_settings(product, "b_"),
    }
    ports = for_ports(design, values)
    count = len(ports["i_a"])

    def transfer_of(index: Index) -> int:
        batch, m, n = index
        return int(np.ravel_multi_index((order[0] - 1, batch, m // rows, n // TILE_N, m % rows), (*order, rows)))

    return Job({"b": len(ports["b_data"]), "i": count, "o": count}, ports, ("i_c", "o_d"), transfer_of)


def run_gemm(
    simulation: Simulation,
    operands: Matrices,
    c: np.ndarray,
    product: Product,
    rows: int = TILE_M,
    transposed: bool = False,
) -> np.ndarray:
    """The results of `gemm_job`, in the shape of C."""
    batch, m, n = c.shape
    job = gemm_job(_dot_of(simulation), simulation.design, operands, c, product, rows, transposed)
    words = simulation.run(job)["o_d"][-len(job.values["i_c"]) :].view("<u4")
    d_tiles = words.reshape(batch, -(-m // rows), -1, rows, TILE_N)
    d = d_tiles.swapaxes(2, 3).reshape(batch, d_tiles.shape[1] * rows, -1)[:, :m, :n]
    return d.astype(product.c.code_dtype).view(c.dtype)


def _tiles(matrices: np.ndarray, height: int, width: int) -> np.ndarray:
    """[batch, tile row, tile column, height, width]"""
    padded = pad(matrices, height, width)
    return padded.reshape(len(padded), -1, height, padded.shape[-1] // width, width).swapaxes(2, 3)
