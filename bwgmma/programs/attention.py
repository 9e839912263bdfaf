"""Attention as a job for the tile."""

import numpy as np

from bwgmma.model.attention import Attention
from bwgmma.model.config import TILE_K, TILE_M, TILE_N
from bwgmma.model.matrices import pack, pad
from bwgmma.model.tile.config import TileConfig
from bwgmma.model.tile.isa import FRAGMENT, MOST_KEYS, STATE_BYTES
from bwgmma.programs import attention_schedule
from bwgmma.programs.layout import Image, Program

OPERAND, C_TILE, MASK_KEYS = TILE_M * TILE_K, 4 * TILE_M * TILE_N, 8 * FRAGMENT


def attention_program(config: TileConfig, job: Attention) -> Program:
    (heads, queries, head_size), (_, keys, value_size), image = job.q.shape, job.v.shape, Image()
    block = min(job.block, keys)
    if block > MOST_KEYS:
        raise ValueError(f"the tile takes blocks of up to {MOST_KEYS} keys, not {job.block}")
    _check_room(config, job, block)
    q, k, v = map(image.place, (job.q, job.k, job.v))
    out = image.reserve((heads, queries, 4 * value_size))
    record = attention_schedule.Attention(
        batch=1,
        heads=heads,
        queries=queries,
        keys=keys,
        head_size=head_size,
        value_size=value_size,
        q=q.address,
        k=k.address,
        v=v.address,
        out=out.address,
        q_stride=q.stride,
        k_stride=k.stride,
        v_stride=v.stride,
        out_stride=out.stride,
        q_head_stride=q.batch_stride,
        k_head_stride=k.batch_stride,
        v_head_stride=v.batch_stride,
        out_head_stride=out.batch_stride,
        q_format=job.scores.a.port_code,
        k_format=job.scores.b.port_code,
        v_format=job.values.b.port_code,
        scale=int(np.float32(job.scale).view(np.uint32)),
        diagonal=keys if job.diagonal is None else job.diagonal,
        block=block,
        tmem_bytes=config.tmem_bytes,
        smem_bytes=config.smem_bytes,
    )
    if job.mask is not None:
        in_blocks = pad(pad(job.mask, block).reshape(heads, queries, -1, block), MASK_KEYS)
        mask = image.place(pack(in_blocks.reshape(heads, queries, -1), 1))
        record.mask, record.mask_stride = mask.address, mask.stride
    return Program(image.place_job(record), image, out, (heads, queries, value_size), np.dtype(np.float32))


def _check_room(config: TileConfig, job: Attention, block: int) -> None:
    """For one buffer each of the scores, P, the output, Q and the mask."""
    chunks, q_tiles, out_tiles = -(-block // TILE_K), -(-job.q.shape[2] // TILE_K), -(-job.v.shape[2] // TILE_N)
    mask = 0 if job.mask is None else TILE_M * FRAGMENT * -(-block // MASK_KEYS)
    if (2 * chunks + out_tiles) * C_TILE + STATE_BYTES + (chunks + q_tiles) * OPERAND + mask > config.tmem_bytes:
        raise ValueError(
            f"blocks of {chunks * TILE_K} keys do not fit {config.tmem_kib} KiB of TMEM here; use a smaller block"
        )
