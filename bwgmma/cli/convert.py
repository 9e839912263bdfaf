"""`bwgmma convert`."""

from typing import Any

import numpy as np

from bwgmma import arguments, files
from bwgmma.cli import common
from bwgmma.cli.inputs import Inputs, add_input_options, add_source_format, count_of
from bwgmma.conversion import convert, quantize_mx, spread_scales
from bwgmma.model.formats import CONVERTER_FORMATS, FORMATS
from bwgmma.model.modes import Rounding, Saturate
from bwgmma.packing import pack, unpack


def register(commands: Any) -> None:
    parser = common.add_command(commands, "convert", run)
    parser.add_argument("x", metavar="X", help=common.FILE_HELP)
    common.add_data_options(parser)
    add_source_format(parser)
    parser.add_argument("--to", choices=common.names(CONVERTER_FORMATS), default="e4m3", help="default: %(default)s")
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
    parser.add_argument(
        "--scale-rounding", choices=("floor", "up"), default="floor", help="of --mx (default: %(default)s)"
    )
    parser.add_argument("--axis", type=int, default=-1, help="of MX blocks (default: the last)")
    parser.add_argument("--packed", action="store_true", help="write bytes, with two FP4 codes in each")
    add_input_options(parser)


def run(options: common.Options) -> None:
    """Round an array to another format."""
    if options.mx and (options.random or options.offset or options.scale or options.saturate != "finite"):
        raise ValueError("--mx takes none of --random, --offset, --scale and --saturate")
    inputs, fmt = Inputs(options), FORMATS[options.to]
    x = inputs.read_floats(options.x)
    inputs.count("the result", x.shape)
    # CSV has no types, so whole numbers of any type will do for the random words.
    random = options.random and arguments.integers(options.random, inputs.read(options.random), np.dtype(np.uint32))
    scale = options.scale and _scale(inputs, options, x)
    outputs, backend = inputs.outputs(), common.backend_for(options)
    outputs.add_array("y", options.output, x.ndim, successor_of=[files.locate(options.x)[0]])
    if options.mx:
        outputs.add_array("scales", options.mx, x.ndim)
    outputs.check()

    settings = {"rounding": options.rounding, "seed": options.seed, "backend": backend}
    if options.mx:
        y, scales = quantize_mx(x, options.to, axis=options.axis, scale_rounding=options.scale_rounding, **settings)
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


def _scale(inputs: Inputs, options: common.Options, x: np.ndarray) -> float | np.ndarray:
    try:
        return float(options.scale)
    except ValueError:
        return spread_scales(inputs.read_scales(options.scale), x.shape, options.axis)


def _packed(options: common.Options, y: np.ndarray) -> np.ndarray:
    data = pack(y)
    if 8 * data.size > y.size * FORMATS[options.to].storage_bits:
        common.warn("the last axis is odd, so packing added a +0 to each row")
    # A safetensors file holds the same bytes either way, and with their type it also says what they are.
    return unpack(data, options.to) if files.locate(options.output)[0].suffix.lower() == ".safetensors" else data
