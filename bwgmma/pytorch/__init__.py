"""bwgmma for PyTorch tensors. Only this package imports torch, which is not a dependency."""

from bwgmma.model.profiles import custom
from bwgmma.pytorch.cycles import count_cycles
from bwgmma.pytorch.float_attention import quantized_attention
from bwgmma.pytorch.functions import (
    attention,
    compress,
    convert,
    dequantize_mx,
    dot,
    gemm,
    pack,
    prune,
    quantize,
    quantize_mx,
    softmax,
    unpack,
)
from bwgmma.pytorch.huggingface import register_attention
from bwgmma.pytorch.macs import count_macs
from bwgmma.pytorch.swap import Linear, replace_linear
from bwgmma.pytorch.tensors import SHARED, to_numpy, to_torch

__all__ = [
    "SHARED",
    "Linear",
    "attention",
    "compress",
    "convert",
    "count_cycles",
    "count_macs",
    "custom",
    "dequantize_mx",
    "dot",
    "gemm",
    "pack",
    "prune",
    "quantize",
    "quantize_mx",
    "quantized_attention",
    "register_attention",
    "replace_linear",
    "softmax",
    "to_numpy",
    "to_torch",
    "unpack",
]
