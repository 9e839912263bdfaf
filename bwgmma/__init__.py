"""An open FP8 tensor unit. Every function gives the same bits on the golden model and on the RTL."""

from bwgmma.backend import Backend, Model
from bwgmma.conversion import convert, quantize
from bwgmma.probabilities import softmax
from bwgmma.products import dot, gemm
from bwgmma.simulator import Simulator
from bwgmma.tb.errors import SimulationError, ToolError

__all__ = [
    "Backend",
    "Model",
    "SimulationError",
    "Simulator",
    "ToolError",
    "convert",
    "dot",
    "gemm",
    "quantize",
    "softmax",
]
