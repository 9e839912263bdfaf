"""`bwgmma softmax`."""

from typing import Any

import numpy as np

from bwgmma import files
from bwgmma.cli import common
from bwgmma.model.formats import SOFTMAX_FORMATS
from bwgmma.model.rounding import widen
from bwgmma.probabilities import softmax

SUM_TOLERANCE = 0.05


def register(commands: Any) -> None:
    parser = common.add_command(commands, "softmax", run)
    parser.add_argument("scores", metavar="S", help=common.FILE_HELP)
    common.add_data_options(parser)
    common.add_source_format(parser)
    parser.add_argument("--to", choices=common.names(SOFTMAX_FORMATS), default="e4m3", help="default: %(default)s")
    parser.add_argument("--scale", type=float, default=1.0, help="multiplies the scores")
    parser.add_argument("--out-scale", type=float, default=1.0, help="a power of two that multiplies the result")


def run(options: common.Options) -> None:
    """Softmax along the last axis."""
    scores = common.without_float64(options.scores, common.read_floats(options.scores, options.source))
    files.check_writable(options.output, scores.ndim)
    backend = common.backend_for(options)
    p = softmax(scores, to=options.to, scale=options.scale, out_scale=options.out_scale, backend=backend)

    sums = widen(p).sum(axis=-1) / options.out_scale
    error = np.abs(sums - 1)[np.isfinite(sums) & (widen(scores) > -np.inf).any(axis=-1)]
    if off := int((error > SUM_TOLERANCE).sum()):
        common.note(
            f"warning: the sum is more than {SUM_TOLERANCE:.0%} off in {off:,} of {sums.size:,} rows, "
            f"by up to {error.max():.0%}; a larger --out-scale, or --to fp16, keeps small probabilities"
        )
    nan_rows = int(np.isnan(sums).sum())
    common.deliver(options, p, "p", backend, max_sum_error=float(error.max(initial=0)), nan_rows=nan_rows)
