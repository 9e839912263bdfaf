"""`bwgmma convert`."""

from typing import Any

import numpy as np

from bwgmma import files
from bwgmma.cli import common
from bwgmma.conversion import convert
from bwgmma.model.formats import CONVERTER_FORMATS, FORMATS
from bwgmma.model.modes import Rounding, Saturate
from bwgmma.model.rounding import widen


def register(commands: Any) -> None:
    parser = common.add_command(commands, "convert", run)
    parser.add_argument("x", metavar="X", help=common.FILE_HELP)
    common.add_data_options(parser)
    common.add_source_format(parser)
    parser.add_argument(
        "--to", choices=common.names(CONVERTER_FORMATS), default="e4m3", help="default: %(default)s"
    )
    for option, modes, default in (
        ("--rounding", Rounding, "nearest_even"),
        ("--saturate", Saturate, "finite"),
    ):
        choices = [mode.name.lower() for mode in modes]
        parser.add_argument(option, choices=choices, default=default, help="default: %(default)s")
    parser.add_argument("--random", metavar="FILE", help="one uint32 an element, for the random modes")
    parser.add_argument(
        "--seed", type=int, help="a 32-bit seed for the built-in generator, in place of --random"
    )
    parser.add_argument("--offset", type=int, default=0, help="the generator's index for the first element")


def run(options: common.Options) -> None:
    """Round an array to a narrow format."""
    x = common.read_floats(options.x, options.source)
    files.check_writable(options.output, x.ndim)
    backend = common.backend_for(options)
    y = convert(
        x,
        options.to,
        rounding=options.rounding,
        random=options.random and _random_words(options.random),
        seed=options.seed,
        offset=options.offset,
        saturate=options.saturate,
        backend=backend,
    )
    values, fmt = widen(x), FORMATS[options.to]
    outside = np.isfinite(values) & ((np.abs(values) > fmt.largest) | ((values < 0) & (not fmt.signed)))
    common.deliver(options, y, "y", backend, out_of_range=int(outside.sum()))


def _random_words(location: str) -> np.ndarray:
    """CSV has no types, so whole numbers of any type will do."""
    values = common.read(location)
    if values.dtype == np.uint32:
        return values
    if (
        values.dtype not in (np.float64, np.int64)
        or not ((values >= 0) & (values < 2**32)).all()
        or (values % 1).any()
    ):
        raise ValueError(f"{location} must hold uint32 words")
    return values.astype(np.uint32)
