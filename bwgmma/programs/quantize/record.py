"""Quantisation as one job for the tile, or as two."""

import dataclasses

import numpy as np

from bwgmma.model.config import TILE_K
from bwgmma.model.formats import BF16
from bwgmma.model.quantization import Quantization
from bwgmma.model.tile.config import TileConfig
from bwgmma.model.tile.settings import SETTINGS
from bwgmma.programs.layout import Image, Program, fp32_bits
from bwgmma.programs.linear.record import check_room
from bwgmma.programs.quantize.schedule import Quantize


def quantize_programs(config: TileConfig, job: Quantization) -> tuple[Program, Program]:
    """One start and one image, with the codes as their result and with the scales."""
    (rows, columns), how, norm, image = job.x.shape, job.how, job.norm, Image()
    check_room(config, "a norm" if norm else "quantisation with FP32 scales", 32 if norm else 8)
    _check_conversion(config, job)
    group = min(job.group or columns, columns)
    x, groups = image.place_numbers(job.x), -(-columns // group)
    codes, scales = image.reserve((1, rows, columns)), image.reserve((1, groups, 4 * rows))
    record = Quantize(
        x=x.address,
        codes=codes.address,
        scales=scales.address,
        x_stride=x.stride,
        codes_stride=codes.stride,
        scales_stride=scales.stride,
        rows=rows,
        columns=columns,
        group=group,
        x_bf16=int(job.x.dtype == BF16.dtype),
        format=how.fmt.port_code,
        inverse_largest=fp32_bits(1 / how.fmt.largest),
        rounding=how.rounding,
        seed=how.seed or 0,
        random_row=how.offset // TILE_K,
        tmem_bytes=config.tmem_bytes,
    )
    if norm:
        record.weight = image.place_numbers(norm.weight).address
        record.bias = 0 if norm.bias is None else image.place_numbers(norm.bias).address
        record.epsilon, record.inverse_columns = fp32_bits(norm.epsilon), fp32_bits(1 / columns)
    chain = shared_by_all_rows(record, image.reserve(scales.shape).address) if job.is_shared else [record]
    start = image.place_chain(chain)
    return (
        Program(start, image, codes, (1, rows, columns), how.fmt.dtype),
        Program(start, image, scales, (1, groups, rows), np.dtype(np.float32)),
    )


def shared_by_all_rows(record: Quantize, workspace: int) -> list[Quantize]:
    """The jobs that give all rows one scale. The workspace takes a number for each row."""
    return [dataclasses.replace(record, codes=0, scales=workspace), dataclasses.replace(record, shared=workspace)]


def _check_conversion(config: TileConfig, job: Quantization) -> None:
    how, blocks = job.how, -(-job.x.shape[1] // TILE_K)
    if how.fmt not in config.converter.formats:
        raise ValueError(f"this tile's converter was built without {how.fmt.name}")
    if not how.rounding.is_random:
        return
    if not config.generator:
        raise ValueError("this tile was built without the generator, which random rounding needs")
    if (
        blocks > SETTINGS["random_pitch"].high
        or how.offset // TILE_K + blocks * len(job.x) > SETTINGS["random_row"].high
    ):
        raise ValueError("the tile rounds at random only rows of less than 2^21 elements, and indices below 2^36")
