"""`bwgmma gemm`."""

import math
from typing import Any

import numpy as np

from bwgmma import arguments, files
from bwgmma.cli import common
from bwgmma.cli.operands import Operand, add_format_options, errors, read_operand
from bwgmma.model.formats import BF16, FP16, FP32, FP64, SCALE_BLOCK
from bwgmma.model.profiles import Runs, profile_of
from bwgmma.model.rounding import widen
from bwgmma.operands import product_shape
from bwgmma.packing import compress
from bwgmma.products import RESULT_FORMATS, gemm


def register(commands: Any) -> None:
    parser = common.add_command(commands, "gemm", run)
    parser.add_argument("a", metavar="A", help=common.FILE_HELP)
    parser.add_argument("b", metavar="B", help="likewise")
    parser.add_argument("-c", "--c", metavar="C", help="an addend that broadcasts to the result")
    common.add_data_options(parser)
    parser.add_argument("--scale", type=float, default=1.0, help="a power of two that multiplies A @ B")
    add_format_options(parser, "ab")
    parser.add_argument("--a-scales", metavar="FILE", help="block scales [M, blocks]")
    parser.add_argument("--b-scales", metavar="FILE", help="block scales [blocks, N]")
    parser.add_argument("--sparse", action="store_true", help="A has at most two non-zeros in each four: skip the rest")
    parser.add_argument("--saturate", action="store_true", help="an integer sum saturates, and does not wrap")
    parser.add_argument("--accumulate", choices=common.names((FP32, FP16)), help="the format of the running sum")
    parser.add_argument("--to", choices=common.names(RESULT_FORMATS), help="convert the result")
    common.add_tile_options(parser)


def run(options: common.Options) -> None:
    """D = scale * (A @ B) + C.

    float32 and float64 operands are quantised to E4M3, each with a power-of-two scale of its own.
    """
    a_stored, b_stored = common.read(options.a), common.read(options.b)
    files.check_writable(options.output, len(product_shape(a_stored.shape, b_stored.shape)))
    arguments.power_of_two("scale", options.scale)
    profile, backend = profile_of(options.profile), common.backend_for(options)
    a = read_operand(options.a, a_stored, options.a_format, "--a-format")
    b = read_operand(options.b, b_stored, options.b_format, "--b-format")
    c = options.c and _read_addend(options.c, a)
    scales = [location and common.read_scales(location) for location in (options.a_scales, options.b_scales)]
    scale = options.scale * a.scale * b.scale
    if not 0 < scale < math.inf:
        raise ValueError("the product of A and B lies far outside the range of float32")
    stored, positions = compress(a.codes) if options.sparse else (a.codes, None)
    d = gemm(
        stored,
        b.codes,
        c,
        scale=scale,
        profile=profile,
        a_format=a.fmt.name,
        b_format=b.fmt.name,
        a_scales=scales[0],
        b_scales=scales[1],
        positions=positions,
        saturate=options.saturate,
        accumulate=options.accumulate,
        to=options.to,
        backend=backend,
    )

    def float64(left: np.ndarray, right: np.ndarray) -> np.ndarray:
        with np.errstate(all="ignore"):
            if options.a_scales:
                is_short = scales[0].shape[-1] > -(-stored.shape[-1] // SCALE_BLOCK)
                blocks = np.arange(left.shape[-1]) // ((Runs.run if is_short else SCALE_BLOCK) << options.sparse)
                left = left * np.abs(widen(scales[0])).take(blocks, -1, mode="clip")
                right = right * np.abs(widen(scales[1])).take(blocks, -min(right.ndim, 2), mode="clip")
            return options.scale * (left @ right) + (0 if c is None else widen(c))

    # Against float64 on the files' numbers, and on the rounded operands that the hardware saw.
    accuracy = errors(d, float64(a.given, b.given))
    accuracy["accumulation_error"] = errors(d, float64(a.rounded, b.rounded))["relative_error"]
    work = common.work_done(options, backend, d.size * stored.shape[-1])
    common.deliver(options, d, "d", backend, **work, a_scale=a.scale, b_scale=b.scale, **accuracy)


def _read_addend(location: str, a: Operand) -> np.ndarray:
    stored = common.read(location)
    if a.fmt.is_integer:
        return arguments.integers(location, stored, np.dtype(np.int32))
    if stored.dtype == np.uint16:
        common.note(f"{location}: read as bf16 codes")
        return stored.view(BF16.dtype)
    values = arguments.floats(location, stored)[0]
    return values if a.fmt == FP64 else common.without_float64(location, values)
