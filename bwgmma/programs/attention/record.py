"""The record of attention."""

import copy

import numpy as np

from bwgmma.graph.buffers import View
from bwgmma.graph.graph import Operation
from bwgmma.model.attention import Attention, Bias
from bwgmma.model.formats import BF16
from bwgmma.model.matrices import pack, pad
from bwgmma.model.tile.constants import FRAGMENT, MOST_KEYS
from bwgmma.programs.attention.plan import FEW_QUERIES, FP32_LOG, MASK_KEYS_LOG
from bwgmma.programs.attention.schedule import AttentionJob
from bwgmma.programs.job import STEP, round_up
from bwgmma.programs.layout import Image, Target, fp32_bits


def attention_records(job: Attention, operation: Operation, image: Image, target: Target) -> list[AttentionJob]:
    (heads, queries, head_size), (key_heads, keys, value_size) = job.q.shape, job.v.shape
    group = heads // key_heads
    # One block must serve every length of a cache.
    block = min(job.block, job.k.buffer.rows if isinstance(job.k, View) else keys)
    if block > MOST_KEYS:
        raise ValueError(f"the tile takes blocks of up to {MOST_KEYS} keys, not {job.block}")
    if job.bias and not target.tile.vector:
        raise ValueError("this tile was built without the vector unit, which adds the bias")
    fields = _place_bias(image, job.bias, block, group) if job.bias else {"key_heads": key_heads}
    for name, array in (("q", job.q), ("k", job.k), ("v", job.v), ("out", operation.results[0])):
        placed = image.place(array)
        fields |= placed.fields(name) | {f"{name}_head_stride": placed.batch_stride}
        fields[f"{name}_batch_stride"] = placed.batch_stride * len(array) // fields.get("batch", 1)
    if job.mask is not None:
        visible = job.mask & job.in_reach(np.arange(queries), np.arange(keys)) if queries <= FEW_QUERIES else job.mask
        fields |= image.place(pack(_in_blocks(visible, block, 1 << MASK_KEYS_LOG), 1)).fields("mask")
    record = AttentionJob(
        group=group,
        queries=queries,
        keys=keys,
        head_size=head_size,
        value_size=value_size,
        q_format=job.scores.a.port_code,
        k_format=job.scores.b.port_code,
        v_format=job.values.b.port_code,
        scale=fp32_bits(job.scale),
        diagonal=keys if job.diagonal is None else job.diagonal,
        window=job.window,
        block=block,
        out_bf16=int(operation.results[0].dtype == BF16.dtype),
        tmem_bytes=target.tile.tmem_bytes,
        smem_bytes=target.tile.smem_bytes,
        **fields,
    )
    planned = copy.copy(record)
    planned.plan()
    if planned.spare_bytes < 0:
        room = f"{target.tile.tmem_kib} KiB of TMEM"
        raise ValueError(f"blocks of {round_up(block, STEP)} keys do not fit {room} here; use a smaller block")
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
    placed = image.place(_in_blocks(bias.matrices[used], block, FRAGMENT >> FP32_LOG).astype("<f4"))
    return {
        "batch": len(index) // heads,
        "key_heads": heads // group,
        "bias": placed.address,
        "bias_stride": placed.stride if placed.shape[1] > 1 else 0,
        "bias_head_stride": head_step * placed.batch_stride,
        "bias_batch_stride": batch_step * placed.batch_stride,
    }
