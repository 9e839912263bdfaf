"""How each library packs its codes and orders its scales. Each function gives arguments for `with_scales`."""

import contextlib
import json
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from bwgmma.api.packing import unpack
from bwgmma.api.quantized import NARROW_SCALES
from bwgmma.checkpoints.naming import parameter_name
from bwgmma.model.formats import E2M1, E2M3, E3M2, E4M3

TORCHAO_TYPES = ("Float8Tensor", "MXTensor", "NVFP4Tensor", "Int8Tensor", "IntxUnpackedToInt8Tensor")
TORCHAO_FP6 = {"fp6_e2m3": E2M3, "fp6_e3m2": E3M2}
BLOCK_KEYS = ("group_size", "block_structure", "weight_block_size", "block_size")
Parts = dict[str, np.ndarray]


def stated_block_sizes(settings: Any) -> list[int]:
    """All the sizes of blocks and groups that a checkpoint's `quantization_config` names."""
    if not isinstance(settings, dict):
        return []
    found = [size for each in settings.values() for size in stated_block_sizes(each)]
    for value in map(settings.get, BLOCK_KEYS):
        found += value if isinstance(value, list) else [value]
    return [size for size in found if type(size) is int and size > 0]


def _bit_fields(data: np.ndarray, bits: int, count: int) -> np.ndarray:
    """The first `count` fields along the last axis, from the lowest bit of its first byte on."""
    stream = np.unpackbits(np.ascontiguousarray(data).view(np.uint8), axis=-1, count=bits * count, bitorder="little")
    return np.packbits(stream.reshape(*data.shape[:-1], count, bits), axis=-1, bitorder="little")[..., 0]


def from_compressed_tensors(parts: Parts) -> Parts:
    """`weight_packed` is bytes of FP4 or E2M3, or words of integers with an offset of half their range."""
    parts = dict(parts)
    data, scales, shape = parts["codes"], parts["scales"], parts.pop("shape", None)
    if data.dtype == np.uint8:
        is_fp6 = data.ndim and scales.ndim and data.shape[-1] == 24 * scales.shape[-1]
        codes = _bit_fields(data, 6, 32 * scales.shape[-1]).view(E2M3.dtype) if is_fp6 else unpack(data, E2M1.name)
        return parts | {"codes": codes}
    if data.dtype != np.int32 or data.ndim < 2 or shape is None or shape.shape != (data.ndim,):
        return parts
    length = int(shape[-1])
    widths = [bits for bits in range(1, 9) if -(-length * bits // 32) == data.shape[-1]]
    if len(widths) != 1:
        raise ValueError(f"{data.shape[-1]} words do not say how wide each of {length} integers is")

    def integers(words: np.ndarray, count: int) -> np.ndarray:
        return (_bit_fields(words, widths[0], count) - np.uint8(1 << (widths[0] - 1))).view(np.int8)

    if (zeros := parts.get("zero_points")) is not None and zeros.dtype == np.int32 and zeros.ndim == data.ndim:
        parts["zero_points"] = integers(zeros.mT, data.shape[-2]).mT
    return parts | {"codes": integers(data, length)}


def from_modelopt(parts: Parts) -> Parts:
    """Bytes with float scales for twice their rows are 4-bit integers, of two rows each."""
    data, scales = parts["codes"], parts["scales"]
    if data.dtype != np.uint8 or scales.itemsize == 1 or data.ndim < 2 or "factor" in parts:
        return parts
    if scales.shape[:-1] != (*data.shape[:-2], 2 * data.shape[-2]):
        return parts
    nibbles = np.stack([data << 4, data], axis=-2).view(np.int8) >> 4
    return parts | {"codes": nibbles.reshape(*scales.shape[:-1], data.shape[-1])}


def torchao_fields(name: str, metadata: Mapping[str, str]) -> dict[str, Any]:
    if (text := metadata.get(parameter_name(name))) is None:
        return {}
    with contextlib.suppress(ValueError, RecursionError):
        match json.loads(text):
            case {"_type": str(kind), "_data": dict(fields)} if kind in TORCHAO_TYPES:
                return fields
    raise ValueError(f"{name} is none of torchao's {', '.join(TORCHAO_TYPES)}")


def from_torchao(parts: Parts, fields: dict[str, Any]) -> Parts:
    codes, scales = parts["codes"], parts["scales"]
    if codes.dtype == np.uint8:
        element = str(fields.get("elem_dtype"))
        if element in TORCHAO_FP6:
            codes = codes.view(TORCHAO_FP6[element].dtype)
        elif "float4" in element or scales.dtype == E4M3.dtype:
            codes = unpack(codes, E2M1.name)
    if scales.dtype not in NARROW_SCALES or not codes.ndim:
        return parts | {"codes": codes}
    rows = math.prod(codes.shape[:-1])
    columns = codes.shape[-1] // [*stated_block_sizes(fields), NARROW_SCALES[scales.dtype]][0]
    down, across = -(-rows // 128), -(-columns // 4)
    # cuBLAS wants the scales in pieces of 128 x 4, each stored as 32 x 16. Plain scales never have that shape.
    if fields.get("is_swizzled_scales", scales.shape[-2:] == (32 * down, 16 * across)):
        if scales.size != 512 * down * across:
            raise ValueError(f"swizzled scales {scales.shape} do not fit a tensor {codes.shape}")
        pieces = scales.reshape(down, across, 32, 4, 4).transpose(0, 3, 2, 1, 4)
        scales = pieces.reshape(128 * down, 4 * across)[:rows, :columns]
    scales = scales.reshape(*codes.shape[:-1], columns) if scales.size == rows * columns else scales
    return parts | {"codes": codes, "scales": scales}
