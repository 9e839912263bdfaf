"""`bwgmma convert`."""

from typing import Any

import numpy as np

from bwgmma import arguments, files
from bwgmma.cli import common
from bwgmma.conversion import convert, quantize_mx, spread_scales
from bwgmma.model.formats import CONVERTER_FORMATS, FORMATS
from bwgmma.model.modes import Rounding, Saturate
from bwgmma.model.rounding import widen
from bwgmma.packing import pack


def register(commands: Any) -> None:
    parser = common.add_command(commands, "convert", run)
    parser.add_argument("x", metavar="X", help=common.FILE_HELP)
    common.add_data_options(parser)
    common.add_source_format(parser)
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


def run(options: common.Options) -> None:
    """Round an array to another format."""
    x = common.read_floats(options.x, options.source)
    files.check_writable(options.output, x.ndim)
    backend = common.backend_for(options)
    common_options = {"rounding": options.rounding, "seed": options.seed, "backend": backend}
    if options.mx:
        if options.random or options.offset or options.scale or options.saturate != "finite":
            raise ValueError("--mx takes none of --random, --offset, --scale and --saturate")
        files.check_writable(options.mx, x.ndim)
        y, scales = quantize_mx(
            x, options.to, axis=options.axis, scale_rounding=options.scale_rounding, **common_options
        )
        files.write(options.mx, scales, "scales")
        facts = {"scales": options.mx}
    else:
        random, scale = options.random and _random_words(options.random), options.scale and _scale(options, x)
        y = convert(
            x,
            options.to,
            random=random,
            offset=options.offset,
            saturate=options.saturate,
            scale=scale,
            **common_options,
        )
        values, fmt = widen(x), FORMATS[options.to]
        outside = np.isfinite(values) & ((np.abs(values) > fmt.largest) | ((values < 0) & (not fmt.signed)))
        facts = {} if options.scale else {"out_of_range": int(outside.sum())}
    common.deliver(options, pack(y) if options.packed else y, "y", backend, **facts)


def _scale(options: common.Options, x: np.ndarray) -> float | np.ndarray:
    try:
        return float(options.scale)
    except ValueError:
        return spread_scales(common.read_scales(options.scale), x.shape, options.axis)


def _random_words(location: str) -> np.ndarray:
    """CSV has no types, so whole numbers of any type will do."""
    return arguments.integers(location, common.read(location), np.dtype(np.uint32))
