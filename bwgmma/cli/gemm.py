"""`bwgmma gemm`."""

import dataclasses
import math
from typing import Any

import numpy as np

from bwgmma import arguments, files
from bwgmma.api.gemm import ALL_RESULTS, gemm, result_recipe
from bwgmma.api.operands import product_shape
from bwgmma.api.packing import compress
from bwgmma.api.quantized import RECIPES, Quantized
from bwgmma.api.scaled_operands import Operand, with_room_for_fp16
from bwgmma.cli import common
from bwgmma.cli.factors import TRANSPOSED_HINT, Stored, factors_from, read_factors
from bwgmma.cli.gemm_error import errors_of
from bwgmma.cli.inputs import Inputs, add_input_options, as_floats, without_float64
from bwgmma.cli.operands import accuracy, note_scales
from bwgmma.cli.scales import ScaledOutput
from bwgmma.cli.tensors import ADDENDS, Tensor, add_tensor_options
from bwgmma.model.formats import E4M3, FORMATS, FP16, FP32, FP64
from bwgmma.model.profiles import profile_of
from bwgmma.model.vector_constants import ACTIVATIONS


def register(commands: Any) -> None:
    parser = common.add_command(commands, "gemm", run)
    parser.add_argument("a", metavar="A", help=common.FILE_HELP)
    parser.add_argument("b", metavar="B", help="likewise")
    parser.add_argument("-c", "--c", metavar="C", help="an addend that broadcasts to the result")
    common.add_data_options(parser)
    parser.add_argument("--scale", type=float, default=1.0, help="multiplies A @ B")
    parser.add_argument("--b-transposed", action="store_true", help="B is [N, K], as in checkpoints; so are its scales")
    parser.add_argument("--recipe", choices=RECIPES, help="how to quantise operands that are wider than a byte")
    parser.add_argument("--bias", metavar="FILE", help="N numbers, added to each row")
    parser.add_argument("--activation", choices=ACTIVATIONS, help="applied last")
    parser.add_argument("--sparse", action="store_true", help="A has at most two non-zeros in each four: skip the rest")
    parser.add_argument("--saturate", action="store_true", help="an integer sum saturates, and does not wrap")
    parser.add_argument("--accumulate", choices=common.names((FP32, FP16)), help="the format of the running sum")
    parser.add_argument("--to", choices=common.names(ALL_RESULTS), help="convert the result; FP8 and FP4 get scales")
    parser.add_argument("--to-recipe", choices=RECIPES, help="of such a result (default: the operands')")
    parser.add_argument("--to-scales", metavar="FILE", help="for its scales (default: beside it, as NAME_scale)")
    add_tensor_options(parser, "a", "b", *ADDENDS)
    common.add_tile_options(parser)
    add_input_options(parser)


def run(options: common.Options) -> None:
    """D = activation(scales * (A @ B) + C + bias).

    Without --recipe, float32 and float64 operands are quantised to E4M3, each with a power-of-two scale of its own.
    The scales that a file or its checkpoint keeps for a tensor are applied. --a-scales are [M, 1] or [M, blocks],
    and --b-scales are [1, N], [blocks, N] or [blocks, N / 128].
    """
    inputs = Inputs(options)
    a_stored, b_stored = read_factors(inputs, options)
    inputs.count("the result", shape := _shape(options, a_stored.values.shape, b_stored.values.shape))
    scale = arguments.factor("scale", options.scale)
    profile, backend = profile_of(options.profile), common.backend_for(options)
    c_stored, bias_stored = (getattr(options, name) and Tensor.of(inputs, options, name).numbers() for name in ADDENDS)
    outputs = inputs.outputs()
    matrices = [files.locate(each)[0] for each in (options.a, options.b, options.c) if each]
    outputs.add_array("d", options.output, len(shape), successor_of=matrices)
    recipe, scaled_output = _recipe(options, a_stored, b_stored), None
    if to_recipe := result_recipe(FORMATS[options.to or FP32.name], options.to_recipe, recipe):
        scaled_output = ScaledOutput(
            outputs, "d", options.output, len(shape), options.to_scales, "--to-scales", to_recipe
        )
    elif options.to_scales:
        raise ValueError("--to-scales needs --to with an FP8 format or e2m1")
    common.add_trace_to(outputs, options)
    outputs.check()

    a, b = factors_from(options, a_stored, b_stored)
    if options.accumulate == FP16.name:
        left, right = with_room_for_fp16(a.operand, b.operand)
        a, b = dataclasses.replace(a, operand=left), dataclasses.replace(b, operand=right)
    note_scales(options, a=a.operand, b=b.operand)
    c = _addend(options.c, c_stored, a.operand) if options.c else None
    bias = _bias(options.bias, bias_stored) if options.bias else None
    stored, positions = compress(a.operand.codes) if options.sparse else (a.operand.codes, None)
    d = gemm(
        Quantized(stored, a.scales, a.factor, recipe, None),
        Quantized(b.operand.codes, b.scales, b.factor, recipe, None),
        c,
        scale=scale,
        rescue=True if a.operand.is_quantized or b.operand.is_quantized else None,  # Our scales spoil nothing.
        profile=profile,
        a_format=a.operand.fmt.name,
        b_format=b.operand.fmt.name,
        bias=bias,
        activation=options.activation,
        positions=positions,
        saturate=options.saturate,
        accumulate=options.accumulate,
        to=options.to,
        to_recipe=options.to_recipe,
        backend=backend,
    )

    error, accumulation_error = errors_of(options, d.dequantize() if scaled_output else d, a, b, c, bias)
    advice = ": an fp16 sum of these codes does so on a GPU too; try --accumulate fp32" * (
        options.accumulate == FP16.name
    )
    common.deliver(
        options,
        outputs,
        scaled_output.arrays(d) if scaled_output else {"d": d},
        backend,
        **({"recipe": d.recipe, **scaled_output.facts} if scaled_output else {}),
        **common.work_done(backend, math.prod(shape) * stored.shape[-1]),
        a_scale=float(a.factor),
        b_scale=float(b.factor),
        **accuracy(error, math.prod(shape), advice),
        accumulation_error=accumulation_error.relative,
    )


def _shape(options: common.Options, a: tuple[int, ...], b: tuple[int, ...]) -> tuple[int, ...]:
    try:
        return product_shape(a, b)
    except ValueError as error:
        if options.b_transposed or len(b) < 2 or a[-1:] != b[-1:] or b[-1] == b[-2]:
            raise
        raise ValueError(f"{error}; {TRANSPOSED_HINT}") from None


def _recipe(options: common.Options, a: Stored, b: Stored) -> str:
    """The operands' recipe, or "" where only the shapes of their scales will tell."""
    is_nvfp4 = a.scales is not None and a.scales.dtype == E4M3.dtype
    return "nvfp4" if is_nvfp4 else options.recipe or a.recipe or b.recipe or ""


def _bias(location: str, stored: np.ndarray) -> np.ndarray:
    """A table may hold it as a row or as a column."""
    values = without_float64(location, as_floats(location, stored, None, "--bias-format"))
    return values.reshape(-1) if values.size in values.shape else values


def _addend(location: str, stored: np.ndarray, a: Operand) -> np.ndarray:
    if a.fmt.is_integer:
        return arguments.integers(location, stored, np.dtype(np.int32))
    values = as_floats(location, stored, None, "--c-format")
    return values if a.fmt == FP64 else without_float64(location, values)
