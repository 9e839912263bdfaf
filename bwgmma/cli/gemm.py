"""`bwgmma gemm`."""

import math
from typing import Any

import numpy as np

from bwgmma import arguments, files, float64
from bwgmma.cli import common
from bwgmma.cli.inputs import Inputs, add_input_options, as_floats, without_float64
from bwgmma.cli.operands import accuracy, add_format_options, note_scales, operand_from, read_stored
from bwgmma.float64 import Error, Factor
from bwgmma.model.formats import BF16, FP16, FP32, FP64
from bwgmma.model.profiles import profile_of
from bwgmma.model.rounding import widen
from bwgmma.operands import block_scales, product_shape
from bwgmma.packing import compress
from bwgmma.products import RESULT_FORMATS, gemm
from bwgmma.quantized import Operand, scale_options, with_room_for_fp16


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
    add_input_options(parser)


def run(options: common.Options) -> None:
    """D = scale * (A @ B) + C.

    float32 and float64 operands are quantised to E4M3, each with a power-of-two scale of its own.
    """
    inputs = Inputs(options)
    a_stored, b_stored = (read_stored(inputs, options, name) for name in "ab")
    inputs.count("the result", shape := product_shape(a_stored.shape, b_stored.shape))
    exponent = arguments.power_of_two("scale", options.scale)
    profile, backend = profile_of(options.profile), common.backend_for(options)
    c_stored = options.c and inputs.read(options.c)
    a_scales, b_scales = (
        location and inputs.read_scales(location) for location in (options.a_scales, options.b_scales)
    )
    outputs = inputs.outputs()
    matrices = [files.locate(each)[0] for each in (options.a, options.b, options.c) if each]
    outputs.add_array("d", options.output, len(shape), successor_of=matrices)
    common.add_trace_to(outputs, options)
    outputs.check()

    a, b = operand_from(options, "a", a_stored), operand_from(options, "b", b_stored)
    if options.accumulate == FP16.name:
        a, b = with_room_for_fp16(a, b)
    note_scales(options, a=a, b=b)
    c = _addend(options.c, c_stored, a) if options.c else None
    stored, positions = compress(a.codes) if options.sparse else (a.codes, None)
    d = gemm(
        stored,
        b.codes,
        c,
        **scale_options(a, b, options.scale),
        profile=profile,
        a_format=a.fmt.name,
        b_format=b.fmt.name,
        a_scales=a_scales,
        b_scales=b_scales,
        positions=positions,
        saturate=options.saturate,
        accumulate=options.accumulate,
        to=options.to,
        backend=backend,
    )

    columns = b.codes[:, None] if b.codes.ndim == 1 else b.codes
    stored_b = (*columns.shape[:-2], stored.shape[-1], columns.shape[-1])
    scales, block = block_scales(a_scales, b_scales, np.atleast_2d(stored).shape, stored_b, -2)
    a_scales, b_scales = scales or (None, None)

    def error_against(left: Factor, right: Factor, exponent: int) -> Error:
        results = float64.as_batch(d, stored, columns)
        addends = np.broadcast_to(np.int8(0) if c is None else c, shape).reshape(results.shape)
        error = Error()
        for part, sums in float64.products(left, right, block << options.sparse):
            with np.errstate(all="ignore"):
                error.add(results[part], np.ldexp(sums, exponent) + widen(addends[part]))
        return error

    # Against float64 on the files' numbers, and on the rounded operands that the hardware saw.
    error = error_against(Factor(a.given, None, a_scales), Factor(b.given, None, b_scales), exponent)
    rounded = Factor(a.codes, a.fmt, a_scales), Factor(b.codes, b.fmt, b_scales)
    advice = ": an fp16 sum of these codes does so on a GPU too; try --accumulate fp32" * (
        options.accumulate == FP16.name
    )
    common.deliver(
        options,
        outputs,
        {"d": d},
        backend,
        **common.work_done(backend, d.size * stored.shape[-1]),
        a_scale=math.ldexp(1, a.exponent),
        b_scale=math.ldexp(1, b.exponent),
        **accuracy(error, d.size, advice),
        accumulation_error=error_against(*rounded, exponent + a.exponent + b.exponent).relative,
    )


def _addend(location: str, stored: np.ndarray, a: Operand) -> np.ndarray:
    if a.fmt.is_integer:
        return arguments.integers(location, stored, np.dtype(np.int32))
    if stored.dtype == np.uint16:
        common.note(f"{location}: read as bf16 codes")
        return stored.view(BF16.dtype)
    values = as_floats(location, stored, None, "`convert --from FORMAT --to fp32`")
    return values if a.fmt == FP64 else without_float64(location, values)
