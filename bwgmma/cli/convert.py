"""`bwgmma convert`."""

from typing import Any

import numpy as np

from bwgmma import arguments, files
from bwgmma.cli import common
from bwgmma.cli.inputs import Inputs, add_input_options, add_source_format, count_of
from bwgmma.cli.scales import ScaledOutput, with_scales_beside
from bwgmma.conversion import convert, quantize_mx, spread_scales
from bwgmma.model.formats import CONVERTER_FORMATS, FORMATS
from bwgmma.model.modes import Rounding, Saturate
from bwgmma.packing import pack, unpack
from bwgmma.recipes import BLOCK_AXES, quantize
from bwgmma.scaled_array import RECIPES

BLOCKS = {f"{height}x{width}": (height, width) for height, width in BLOCK_AXES}


def register(commands: Any) -> None:
    parser = common.add_command(commands, "convert", run)
    parser.add_argument("x", metavar="X", help=common.FILE_HELP)
    common.add_data_options(parser)
    add_source_format(parser)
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
    parser.add_argument("--scale-rounding", choices=("floor", "up"), help="of MX scales (default: floor)")
    parser.add_argument("--axis", type=int, help="that a product sums over, for blocks and recipes (default: the last)")
    parser.add_argument("--packed", action="store_true", help="write bytes, with two FP4 codes in each")
    add_input_options(parser)


def run(options: common.Options) -> None:
    """Round an array to another format."""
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
    # CSV has no types, so whole numbers of any type will do for the random words.
    random = options.random and arguments.integers(options.random, inputs.read(options.random), np.dtype(np.uint32))
    scale = options.scale and _scale(inputs, options, x)
    outputs, backend = inputs.outputs(), common.backend_for(options)
    outputs.add_array("y", options.output, x.ndim, successor_of=[files.locate(options.x)[0]])
    if options.mx:
        outputs.add_array("scales", options.mx, x.ndim)
    scaled_output = options.recipe and ScaledOutput(
        outputs, "y", options.output, x.ndim, options.scales, "--scales", options.recipe
    )
    outputs.check()

    settings = {"rounding": options.rounding, "seed": options.seed, "backend": backend}
    if scaled_output:
        layout = {"axis": options.axis, "block": BLOCKS.get(options.block), "scale_rounding": options.scale_rounding}
        result = quantize(x, options.to, recipe=options.recipe, offset=options.offset, **layout, **settings)
        more, facts = scaled_output.arrays(result), {"recipe": result.recipe, **scaled_output.facts}
        y = more.pop("y")
    elif options.mx:
        rule = options.scale_rounding or "floor"
        y, scales = quantize_mx(x, options.to, axis=_axis(options), scale_rounding=rule, **settings)
        more, facts = {"scales": scales}, {"scales": options.mx}
    else:
        y = convert(
            x, options.to, random=random, offset=options.offset, saturate=options.saturate, scale=scale, **settings
        )
        outside = count_of(lambda x: np.isfinite(x) & ((np.abs(x) > fmt.largest) | ((x < 0) & (not fmt.signed))), x)
        more, facts = {}, {} if options.scale else {"out_of_range": outside}
        if fmt.nan_code is None and options.saturate != "all" and (infinite := count_of(np.isinf, x)):
            common.warn(f"{infinite:,} values are Inf, and became the largest number of {fmt.name}")
    common.deliver(options, outputs, {"y": _packed(options, y) if options.packed else y, **more}, backend, **facts)


def _numbers(inputs: Inputs, options: common.Options) -> np.ndarray:
    """Scales beside the input apply unless `--scale` replaces them, or narrow codes just become other narrow codes."""
    stored = inputs.read_codes(options.x, options.source, options.from_packed, ("--from", "--from-packed"))
    if options.source or stored.dtype != np.uint8:
        stored = inputs.as_source(options.x, stored)
    if not options.scale and (options.recipe or options.mx or FORMATS[options.to].bits > 8):
        found = with_scales_beside(inputs, options.x, stored)
        if found and found.codes.dtype != np.uint8:
            return found.dequantize()
    return inputs.as_source(options.x, stored)


def _axis(options: common.Options) -> int:
    return -1 if options.axis is None else options.axis


def _scale(inputs: Inputs, options: common.Options, x: np.ndarray) -> float | np.ndarray:
    try:
        return float(options.scale)
    except ValueError:
        return spread_scales(inputs.read_scales(options.scale), x.shape, _axis(options))


def _packed(options: common.Options, y: np.ndarray) -> np.ndarray:
    data = pack(y)
    if 8 * data.size > y.size * FORMATS[options.to].storage_bits:
        common.warn("the last axis is odd, so packing added a +0 to each row")
    # A safetensors file holds the same bytes either way, and with their type it also says what they are.
    return unpack(data, options.to) if files.locate(options.output)[0].suffix.lower() == ".safetensors" else data
