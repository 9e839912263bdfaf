"""An open FP8 tensor unit. Every function gives the same bits on the golden model and on the RTL."""

import importlib
from typing import TYPE_CHECKING, Any

from bwgmma import _startup as _startup
from bwgmma.api.attention import attention
from bwgmma.api.convert import convert, dequantize_mx, quantize_mx
from bwgmma.api.dot import dot
from bwgmma.api.gemm import gemm
from bwgmma.api.packing import compress, pack, prune, unpack
from bwgmma.api.quantize import quantize
from bwgmma.api.quantized import Quantized
from bwgmma.api.softmax import softmax
from bwgmma.backends import Backend, Estimator, Model
from bwgmma.model.builds import PRESETS
from bwgmma.model.config import ConvertConfig, DotConfig, MmaConfig, SoftmaxConfig, VectorConfig
from bwgmma.model.profiles import custom
from bwgmma.model.tile.config import TileConfig
from bwgmma.networks.language.model import LanguageModel, load_model
from bwgmma.networks.network import Network, load_network

if TYPE_CHECKING:
    from bwgmma.backends.rtl import Simulator
    from bwgmma.tb.errors import SimulationError, ToolError

# These load when they are first used, so that the golden model's users need nothing of the testbenches.
_LATE = {"Simulator": "backends.rtl", "SimulationError": "tb.errors", "ToolError": "tb.errors"}

__all__ = [
    "PRESETS",
    "Backend",
    "ConvertConfig",
    "DotConfig",
    "Estimator",
    "LanguageModel",
    "MmaConfig",
    "Model",
    "Network",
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
    "load_network",
    "pack",
    "prune",
    "quantize",
    "quantize_mx",
    "softmax",
    "unpack",
]


def __getattr__(name: str) -> Any:
    if name not in _LATE:
        raise AttributeError(f"module 'bwgmma' has no attribute {name!r}")
    return getattr(importlib.import_module(f"bwgmma.{_LATE[name]}"), name)
