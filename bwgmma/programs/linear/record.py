"""A linear layer as a job for the tile."""

import numpy as np

from bwgmma.model import linear
from bwgmma.model.formats import BF16
from bwgmma.model.matrices import Matrices
from bwgmma.model.tile.config import TileConfig
from bwgmma.programs.layout import Image, Matrix, Program, fp32_bits
from bwgmma.programs.linear.schedule import Linear

ABSENT = Matrix(0, (0, 0, 0))


def check_room(config: TileConfig, what: str, tmem_kib: int, smem_kib: int = 1) -> None:
    if not config.vector:
        raise ValueError(f"this tile was built without the vector unit, which {what} needs")
    if config.tmem_kib < tmem_kib or config.smem_kib < smem_kib:
        raise ValueError(f"{what} needs {tmem_kib} KiB of TMEM and {smem_kib} of SMEM, which this tile lacks")


def linear_program(config: TileConfig, job: linear.Linear) -> Program:
    if job.pairing or job.result.bits == 8:
        check_room(config, "a gated or rotary layer, or one with a result in FP8,", 32, 8)
    check_room(config, "a product with FP32 scales, a bias or an activation", 8, 2)
    (m, n), source, image = job.sums_shape, job.source, Image()

    def place(values: np.ndarray | None) -> Matrix:
        return ABSENT if values is None else image.place_numbers(values)

    if isinstance(source, Matrices):
        k, transposed = source.a.shape[2], abs(source.b.strides[1]) < abs(source.b.strides[2])
        a, b = place(source.a), place(source.b.mT if transposed else source.b)
    else:
        k, transposed, a, b = 0, False, place(source), ABSENT
    side = job.angles if job.pairing is linear.Pairing.ROTARY else job.c
    c, a_scales, b_scales, bias = map(place, (side, job.a_scales, job.b_scales, job.bias))
    d = image.reserve((1, m, job.shape[1] * job.result.dtype.itemsize))
    record = Linear(
        m=m,
        n=n,
        k=k,
        a=a.address,
        b=b.address,
        c=c.address,
        d=d.address,
        a_stride=a.stride,
        b_stride=b.stride,
        c_stride=c.stride,
        d_stride=d.stride,
        a_format=job.product.a.port_code,
        b_format=job.product.b.port_code,
        d_format=job.result.port_code,
        b_transposed=int(transposed),
        c_bf16=int(side is not None and side.dtype == BF16.dtype),
        a_scales=a_scales.address,
        b_scales=b_scales.address,
        a_scales_stride=a_scales.stride,
        b_scales_stride=b_scales.stride,
        is_blocked=int(job.is_blocked),
        is_coarse=int(job.is_coarse),
        scale=fp32_bits(job.scale),
        bias=bias.address,
        activation=job.activation,
        pairing=job.pairing,
        rotated=job.rotated,
        angle_columns=0 if job.angles is None else job.angles.shape[1],
        tmem_bytes=config.tmem_bytes,
        smem_bytes=config.smem_bytes,
    )
    return Program(image.place_job(record), image, d, (1, *job.shape), job.result.dtype)
