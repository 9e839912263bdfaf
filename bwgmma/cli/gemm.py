"""`bwgmma gemm`."""

import math
from typing import Any

import numpy as np

from bwgmma import arguments, files
from bwgmma.cli import common
from bwgmma.cli.operands import Operand, errors, read_operand
from bwgmma.model.formats import OPERAND_FORMATS
from bwgmma.model.rounding import widen
from bwgmma.products import PROFILES, gemm, product_shape
from bwgmma.simulator import Simulator


def register(commands: Any) -> None:
    parser = common.add_command(commands, "gemm", run)
    parser.add_argument("a", metavar="A", help=common.FILE_HELP)
    parser.add_argument("b", metavar="B", help="likewise")
    parser.add_argument("-c", "--c", metavar="C", help="an addend that broadcasts to the result")
    common.add_data_options(parser)
    parser.add_argument("--scale", type=float, default=1.0, help="a power of two that multiplies A @ B")
    parser.add_argument("--profile", choices=PROFILES, default="exact", help="default: %(default)s")
    for name in "ab":
        parser.add_argument(
            f"--{name}-format",
            choices=common.names(OPERAND_FORMATS),
            metavar="FORMAT",
            help=f"the format of {name.upper()}'s codes, or the one to round its numbers to, unscaled",
        )
    parser.add_argument("--dot-units", type=int, default=16, help="the size of the simulated array")


def run(options: common.Options) -> None:
    """D = scale * (A @ B) + C.

    float32 and float64 operands are quantised to E4M3, each with a power-of-two scale of its own.
    """
    a_stored, b_stored = common.read(options.a), common.read(options.b)
    shape = product_shape(a_stored.shape, b_stored.shape)
    files.check_writable(options.output, len(shape))
    arguments.power_of_two("scale", options.scale)
    c = options.c and common.without_float64(
        options.c, arguments.floats(options.c, common.read(options.c))[0]
    )
    a = read_operand(options.a, a_stored, options.a_format, "--a-format")
    b = read_operand(options.b, b_stored, options.b_format, "--b-format")
    scale = options.scale * a.scale * b.scale
    if not 0 < scale < math.inf:
        raise ValueError("the product of A and B lies far outside the range of float32")

    backend = common.backend_for(options, dot_units=options.dot_units)
    d = gemm(a.codes, b.codes, c, scale=scale, profile=options.profile, backend=backend)

    facts: dict[str, object] = {"macs": d.size * a_stored.shape[-1]}
    if isinstance(backend, Simulator):
        facts["macs_per_cycle"] = backend.macs_per_cycle
        facts["use_of_peak"] = d.size * a_stored.shape[-1] / (backend.cycles * backend.macs_per_cycle)
    common.deliver(
        options, d, "d", backend, **facts, a_scale=a.scale, b_scale=b.scale, **_errors(options, a, b, c, d)
    )


def _errors(
    options: common.Options, a: Operand, b: Operand, c: np.ndarray | None, d: np.ndarray
) -> dict[str, float]:
    """Against float64 on the files' numbers, and on the rounded operands that the hardware saw."""

    def float64(left: np.ndarray, right: np.ndarray) -> np.ndarray:
        with np.errstate(all="ignore"):
            return options.scale * (left @ right) + (0 if c is None else widen(c))

    accumulation = errors(d, float64(a.rounded, b.rounded))
    return errors(d, float64(a.given, b.given)) | {"accumulation_error": accumulation["relative_error"]}
