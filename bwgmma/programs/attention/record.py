"""The record of attention."""

from typing import Any

import numpy as np

from bwgmma.graph.graph import Operation
from bwgmma.model.attention import Attention, Bias
from bwgmma.model.config import TILE_K, TILE_M, TILE_N
from bwgmma.model.formats import BF16
from bwgmma.model.matrices import pack, pad
from bwgmma.model.tile.config import TileConfig
from bwgmma.model.tile.isa import FRAGMENT, MOST_KEYS, STATE_BYTES
from bwgmma.programs.attention import schedule as attention_schedule
from bwgmma.programs.attention.schedule import FEW_QUERIES
from bwgmma.programs.attention.variants import BiasedAttention, MaskedAttention, MaskedBiasedAttention
from bwgmma.programs.layout import Image, Target, fp32_bits

OPERAND, C_TILE, MASK_KEYS, BIAS_KEYS = TILE_M * TILE_K, 4 * TILE_M * TILE_N, 8 * FRAGMENT, FRAGMENT // 4
ZEROS = np.zeros(FRAGMENT, np.uint8)
SCHEDULES = ((attention_schedule.Attention, BiasedAttention), (MaskedAttention, MaskedBiasedAttention))


def attention_records(
    job: Attention, operation: Operation, image: Image, target: Target
) -> list[attention_schedule.Attention]:
    (heads, queries, head_size), (_, keys, value_size), config = job.q.shape, job.v.shape, target.tile
    block, members = min(job.block, keys), np.bincount(job.key_heads)
    if block > MOST_KEYS:
        raise ValueError(f"the tile takes blocks of up to {MOST_KEYS} keys, not {job.block}")
    if job.bias and not config.vector:
        raise ValueError("this tile was built without the vector unit, which adds the bias")
    group = int(members.max())
    shares_strips = group > 1 and queries <= FEW_QUERIES
    _check_room(config, job, block, has_mask=shares_strips or job.mask is not None)
    q, k, v, out = map(image.place, (job.q, job.k, job.v, operation.results[0]))
    fields: dict[str, Any] = {"batch": 1, "heads": heads, "group": group, "in_group": group - int(members[0])}
    if job.mask is not None:
        visible = job.mask & job.in_reach(np.arange(queries), np.arange(keys)) if shares_strips else job.mask
        mask = image.place(pack(_in_blocks(visible, block, MASK_KEYS), 1))
        fields |= {"mask": mask.address, "mask_stride": mask.stride}
    if job.window:
        zeros = image.place(ZEROS)
        fields |= {"window": job.window, "zeros": zeros.address, "earlier_queries": job.earlier_queries}
    if job.bias:
        fields |= _place_bias(image, job.bias, block, group if members.min() == group else heads)
    for name, each, count in (("q", q, 1), ("k", k, group), ("v", v, group), ("out", out, 1)):
        fields |= {name: each.address, f"{name}_stride": each.stride, f"{name}_head_stride": each.batch_stride}
        fields[f"{name}_batch_stride"] = each.batch_stride * (fields["heads"] // count)
    record = SCHEDULES[job.mask is not None][job.bias is not None](
        queries=queries,
        keys=keys,
        head_size=head_size,
        value_size=value_size,
        q_format=job.scores.a.port_code,
        k_format=job.scores.b.port_code,
        v_format=job.values.b.port_code,
        scale=fp32_bits(job.scale),
        diagonal=keys if job.diagonal is None else job.diagonal,
        block=min(job.block, MOST_KEYS),
        out_bf16=int(operation.results[0].dtype == BF16.dtype),
        tmem_bytes=config.tmem_bytes,
        smem_bytes=config.smem_bytes,
        **fields,
    )
    return [record]


def _in_blocks(rows: np.ndarray, block: int, multiple: int) -> np.ndarray:
    """With each block of keys filled up to a multiple."""
    return pad(pad(rows, block).reshape(*rows.shape[:2], -1, block), multiple).reshape(*rows.shape[:2], -1)


def _place_bias(image: Image, bias: Bias, block: int, group: int) -> dict[str, int]:
    """Each matrix once, if two strides can lead to every head's. The heads then become a batch of whole groups."""
    used, index = np.unique(bias.of_head, return_inverse=True)
    steps = np.diff(index, append=index[-1])
    heads = min(int(np.argmax(np.append(steps != steps[0], True))) + 1, len(index))
    member, head = np.divmod(np.arange(len(index)), heads)
    head_step, batch_step = int(steps[0]), int(index[heads % len(index)] - index[0])
    if len(index) % heads or heads % group or (index != member * batch_step + head * head_step).any():
        used, heads, head_step, batch_step = bias.of_head, len(index), 1, 0
    placed = image.place(np.ascontiguousarray(_in_blocks(bias.matrices[used], block, BIAS_KEYS), "<f4").view(np.uint8))
    return {
        "batch": len(index) // heads,
        "heads": heads,
        "bias": placed.address,
        "bias_stride": placed.stride if placed.shape[1] > 1 else 0,
        "bias_head_stride": head_step * placed.batch_stride,
        "bias_batch_stride": batch_step * placed.batch_stride,
    }


def _check_room(config: TileConfig, job: Attention, block: int, *, has_mask: bool) -> None:
    """For one buffer each of the scores, P, the output, Q and the mask, and a tile of the bias."""
    chunks, q_tiles, out_tiles = -(-block // TILE_K), -(-job.q.shape[2] // TILE_K), -(-job.v.shape[2] // TILE_N)
    mask = TILE_M * FRAGMENT * -(-block // MASK_KEYS) * has_mask
    wide = 2 * chunks + out_tiles + (job.bias is not None)
    if wide * C_TILE + STATE_BYTES + (chunks + q_tiles) * OPERAND + mask > config.tmem_bytes:
        raise ValueError(
            f"blocks of {chunks * TILE_K} keys do not fit {config.tmem_kib} KiB of TMEM here; use a smaller block"
        )
