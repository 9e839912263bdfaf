"""An open FP8 tensor unit. Every function gives the same bits on the golden model and on the RTL."""

from bwgmma import _startup as _startup
from bwgmma.backend import Backend, Model
from bwgmma.conversion import convert, dequantize_mx, quantize_mx
from bwgmma.language.model import LanguageModel, load_model
from bwgmma.model.builds import PRESETS
from bwgmma.model.config import ConvertConfig, DotConfig, MmaConfig, SoftmaxConfig, VectorConfig
from bwgmma.model.profiles import custom
from bwgmma.model.tile.config import TileConfig
from bwgmma.packing import compress, pack, prune, unpack
from bwgmma.probabilities import attention, softmax
from bwgmma.products import dot, gemm
from bwgmma.recipes import quantize
from bwgmma.scaled_array import Quantized
from bwgmma.simulator import Simulator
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
