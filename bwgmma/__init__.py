"""An open FP8 tensor unit. Every function gives the same bits on the golden model and on the RTL."""

from bwgmma import _startup as _startup
from bwgmma.api.attention import attention, softmax
from bwgmma.api.convert import convert, dequantize_mx, quantize_mx
from bwgmma.api.gemm import dot, gemm
from bwgmma.api.packing import compress, pack, prune, unpack
from bwgmma.api.quantize import quantize
from bwgmma.api.quantized import Quantized
from bwgmma.backends.model import Backend, Model
from bwgmma.backends.rtl import Simulator
from bwgmma.model.builds import PRESETS
from bwgmma.model.config import ConvertConfig, DotConfig, MmaConfig, SoftmaxConfig, VectorConfig
from bwgmma.model.profiles import custom
from bwgmma.model.tile.config import TileConfig
from bwgmma.networks.language.model import LanguageModel, load_model
from bwgmma.tb.errors import SimulationError, ToolError

__all__ = [
    "PRESETS",
    "Backend",
    "ConvertConfig",
    "DotConfig",
    "LanguageModel",
    "MmaConfig",
    "Model",
    "Quantized",
    "SimulationError",
    "Simulator",
    "SoftmaxConfig",
    "TileConfig",
    "ToolError",
    "VectorConfig",
    "attention",
    "compress",
    "convert",
    "custom",
    "dequantize_mx",
    "dot",
    "gemm",
    "load_model",
    "pack",
    "prune",
    "quantize",
    "quantize_mx",
    "softmax",
    "unpack",
]
