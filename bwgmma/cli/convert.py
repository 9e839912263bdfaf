"""`bwgmma convert`."""

from typing import Any

import numpy as np

from bwgmma import arguments, files
from bwgmma.api.convert import convert, quantize_mx, spread_scales
from bwgmma.api.packing import pack, unpack
from bwgmma.api.quantize import BLOCK_AXES, quantize
from bwgmma.api.quantized import RECIPES, Quantized
from bwgmma.cli import common
from bwgmma.cli.inputs import Inputs, add_input_options, count_of
from bwgmma.cli.scaled_output import ScaledOutput
from bwgmma.cli.tensors import SOURCE, Tensor, add_tensor_options, as_number
from bwgmma.model.formats import CONVERTER_FORMATS, FORMATS, SCALE_DTYPE
from bwgmma.model.modes import Rounding, Saturate

BLOCKS = {f"{height}x{width}": (height, width) for height, width in BLOCK_AXES}


def register(commands: Any) -> None:
    parser = common.add_command(commands, "convert", run)
    parser.add_argument("x", metavar="X", help=common.FILE_HELP)
    common.add_data_options(parser)
    add_tensor_options(parser, SOURCE)
    parser.add_argument("--to", choices=common.names(CONVERTER_FORMATS), help="default: e4m3, or the recipe's")
    for option, modes, default in (("--rounding", Rounding, "nearest_even"), ("--saturate", Saturate, "finite")):
        choices = [mode.name.lower() for mode in modes]
        parser.add_argument(option, choices=choices, default=default, help="default: %(default)s")
    parser.add_argument("--random", metavar="FILE", help="one uint32 an element, for the random modes")
    parser.add_argument("--seed", type=int, help="a 32-bit seed for the built-in generator, in place of --random")
    parser.add_argument("--offset", type=int, default=0, help="the generator's index for the first element")
    parser.add_argument(
        "--scale", metavar="S", help="a power of two that divides, or multiplies when widening; or a file of MX scales"
    )
    parser.add_argument("--mx", metavar="FILE", help="quantise in MX blocks along --axis, and write their scales here")
    parser.add_argument("--recipe", choices=RECIPES, help="quantise in this recipe")
    parser.add_argument(
        "--scales", metavar="FILE", help="for a recipe's scales (default: beside the result, as NAME_scale)"
    )
    parser.add_argument("--block", choices=BLOCKS, help="of block128 (default: 1x128, and 128x128 along the axis -2)")
    parser.add_argument(
        "--scale-rounding", choices=("floor", "up"), help="of MX scales (default: up for the recipe mxfp8, else floor)"
    )
    parser.add_argument("--axis", type=int, help="that a product sums over, for blocks and recipes (default: the last)")
    parser.add_argument("--packed", action="store_true", help="write bytes, with two FP4 codes in each")
    add_input_options(parser)


def run(options: common.Options) -> None:
    """Round an array to another format.

    If the input has scales, the numbers that it stands for are rounded.
    """
    if options.mx and (options.random or options.offset or options.scale or options.saturate != "finite"):
        raise ValueError("--mx takes none of --random, --offset, --scale and --saturate")
    if options.recipe and (options.random or options.mx or options.scale or options.saturate != "finite"):
        raise ValueError("--recipe takes none of --random, --mx, --scale and --saturate")
    if not options.recipe and (options.scales or options.block):
        raise ValueError("--scales and --block need --recipe")
    options.to = options.to or RECIPES[options.recipe or "tensor"][0].name
    inputs, fmt = Inputs(options), FORMATS[options.to]
    x = _numbers(inputs, options)
    inputs.count("the result", x.shape)
    has_nowhere_for_inf = fmt.nan_code is None and options.saturate != "all" and not (options.recipe or options.mx)
    if has_nowhere_for_inf and count_of(np.isinf, x):
        raise ValueError(f"{options.x} holds Inf, which {fmt.name} lacks; --saturate all makes it the largest number")
    # CSV has no types, so whole numbers of any type will do for the random words.
    random = options.random and arguments.integers(options.random, inputs.read(options.random), np.dtype(np.uint32))
    scale = options.scale and _scale(inputs, options, x)
    outputs, backend = inputs.outputs(), common.backend_for(options)
    outputs.add_array("y", options.output, x.ndim, successor_of=[options.x])
    if options.packed:
        outputs.packed["y"] = options.to
    scaled_output = (options.recipe or options.mx) and ScaledOutput(
        outputs, "y", options.output, x.ndim, options.mx or options.scales, "--scales", options.recipe
    )
    outputs.check()

    settings = {"rounding": options.rounding, "seed": options.seed, "backend": backend}
    if scaled_output:
        result = _quantized(options, x, settings)
        more, facts = scaled_output.arrays(result), {"recipe": result.recipe} if options.recipe else {}
        y, facts = more.pop("y"), facts | scaled_output.facts
    else:
        y = convert(
            x, options.to, random=random, offset=options.offset, saturate=options.saturate, scale=scale, **settings
        )
        outside = count_of(lambda x: np.isfinite(x) & ((np.abs(x) > fmt.largest) | ((x < 0) & (not fmt.signed))), x)
        more, facts = {}, {} if options.scale else {"out_of_range": outside}
    common.deliver(options, outputs, {"y": _packed(options, y) if options.packed else y, **more}, backend, **facts)


def _quantized(options: common.Options, x: np.ndarray, settings: dict[str, Any]) -> Quantized:
    if options.recipe:
        layout = {"axis": options.axis, "block": BLOCKS.get(options.block), "scale_rounding": options.scale_rounding}
        return quantize(x, options.to, recipe=options.recipe, offset=options.offset, **layout, **settings)
    rule = options.scale_rounding or "floor"
    return Quantized(*quantize_mx(x, options.to, axis=_axis(options), scale_rounding=rule, **settings))


def _numbers(inputs: Inputs, options: common.Options) -> np.ndarray:
    tensor = Tensor(inputs, SOURCE, options.x)
    if not (tensor.has_scales and options.scale):
        return tensor.floats()
    found = tensor.given
    is_mx = found.scales is not None and found.scales.dtype == SCALE_DTYPE
    is_mx = is_mx and found.scale == 1 and found.input_scales is None
    if is_mx and as_number(options.scale) is None and FORMATS[options.to].bits > 8:
        return found.codes  # The converter itself then applies the scales that the option names.
    raise ValueError(f"{options.x} has scales of its own; leave out --scale, or drop them with --from-scales 1")


def _axis(options: common.Options) -> int:
    return -1 if options.axis is None else options.axis


def _scale(inputs: Inputs, options: common.Options, x: np.ndarray) -> float | np.ndarray:
    if (number := as_number(options.scale)) is not None:
        return number
    return spread_scales(inputs.read_scales(options.scale), x.shape, _axis(options))


def _packed(options: common.Options, y: np.ndarray) -> np.ndarray:
    data = pack(y)
    if 8 * data.size > y.size * FORMATS[options.to].storage_bits:
        common.warn("the last axis is odd, so packing added a +0 to each row")
    # A safetensors file holds the same bytes either way, and with their type it also says what they are.
    return unpack(data, options.to) if files.locate(options.output)[0].suffix.lower() == ".safetensors" else data
