"""`bwgmma gemm`."""

import math
from typing import Any

import numpy as np

from bwgmma import arguments
from bwgmma.accuracy.error import product_error
from bwgmma.api.gemm import ALL_RESULTS, gemm, result_recipe
from bwgmma.api.operands import product_shape
from bwgmma.api.packing import compress
from bwgmma.api.quantized import RECIPES
from bwgmma.cli import common
from bwgmma.cli.gemm_operands import TRANSPOSED_HINT, lay_out_scales, read_operands, round_operands
from bwgmma.cli.inputs import Inputs, add_input_options, without_float64
from bwgmma.cli.operands import Operand, accuracy, note_scales
from bwgmma.cli.scaled_output import ScaledOutput
from bwgmma.cli.tensors import ADDENDS, Tensor, add_tensor_options
from bwgmma.model.formats import E4M3, FORMATS, FP16, FP32, FP64
from bwgmma.model.profiles import profile_of
from bwgmma.model.vector_constants import ACTIVATIONS

FP16_ADVICE = ": an fp16 sum of these codes does so on a GPU too; try --accumulate fp32"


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
    a, b = read_operands(inputs)
    inputs.count("the result", shape := _shape(options, a.shape, b.shape))
    scale = arguments.factor("scale", options.scale)
    profile, backend = profile_of(options.profile), common.backend_for(options)
    c_file, bias_file = (Tensor(inputs, name) if getattr(options, name) else None for name in ADDENDS)
    outputs = inputs.outputs()
    outputs.add_array("d", options.output, len(shape), successor_of=[x.location for x in (a, b, c_file) if x])
    recipe, scaled_output = _recipe(options, a, b), None
    if to_recipe := result_recipe(FORMATS[options.to or FP32.name], options.to_recipe, recipe):
        scaled_output = ScaledOutput(
            outputs, "d", options.output, len(shape), options.to_scales, "--to-scales", to_recipe
        )
    elif options.to_scales:
        raise ValueError("--to-scales needs --to with an FP8 format or e2m1")
    common.add_trace_to(outputs, options)
    outputs.check()

    round_operands(options, a, b)
    note_scales(a, b)
    c, bias = c_file and _addend(c_file, a), bias_file and _bias(bias_file)
    stored, positions = compress(a.rounded.codes) if options.sparse else (a.rounded.codes, None)
    d = gemm(
        a.rounded.replace(codes=stored, recipe=recipe),
        b.rounded,
        c,
        scale=scale,
        rescue=None if a.exponent is None and b.exponent is None else True,  # Our scales spoil nothing.
        profile=profile,
        a_format=a.fmt.name,
        b_format=b.fmt.name,
        bias=bias,
        activation=options.activation,
        positions=positions,
        saturate=options.saturate,
        accumulate=options.accumulate,
        to=options.to,
        to_recipe=options.to_recipe,
        backend=backend,
    )

    lay_out_scales(options, a, b)
    result = d.dequantize() if scaled_output else d
    formula = options.scale, [each for each in (c, bias) if each is not None], options.activation
    error = product_error(result, a.given, b.given, *formula)
    accumulation_error = product_error(result, a.as_read(), b.as_read(), *formula)
    advice = FP16_ADVICE if options.accumulate == FP16.name else ""
    common.deliver(
        options,
        outputs,
        scaled_output.arrays(d) if scaled_output else {"d": d},
        backend,
        **({"recipe": d.recipe, **scaled_output.facts} if scaled_output else {}),
        **common.work_done(backend, math.prod(shape) * stored.shape[-1]),
        a_scale=float(a.rounded.scale),
        b_scale=float(b.rounded.scale),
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


def _recipe(options: common.Options, a: Operand, b: Operand) -> str:
    """The operands' recipe, or "" where only the shapes of their scales will tell."""
    is_nvfp4 = a.given.scales is not None and a.given.scales.dtype == E4M3.dtype
    return "nvfp4" if is_nvfp4 else options.recipe or a.given.recipe or b.given.recipe or ""


def _bias(bias: Tensor) -> np.ndarray:
    """A table may hold it as a row or as a column."""
    values = without_float64(bias.location, bias.floats())
    return values.reshape(-1) if values.size in values.shape else values


def _addend(c: Tensor, a: Operand) -> np.ndarray:
    if a.fmt.is_integer:
        return arguments.integers(c.location, c.numbers(), np.dtype(np.int32))
    return c.floats() if a.fmt == FP64 else without_float64(c.location, c.floats())
