"""Arrays to transfers and back, for each unit. Nothing here computes: it only pads, orders and repeats."""

from bwgmma.tb.sim.operations.convert import converter_ports, run_convert, run_convert_words
from bwgmma.tb.sim.operations.products import dot_ports, for_ports, gemm_job, run_dot, run_gemm
from bwgmma.tb.sim.operations.softmax import SoftmaxRows, run_softmax, softmax_job

__all__ = [
    "SoftmaxRows",
    "converter_ports",
    "dot_ports",
    "for_ports",
    "gemm_job",
    "run_convert",
    "run_convert_words",
    "run_dot",
    "run_gemm",
    "run_softmax",
    "softmax_job",
]
