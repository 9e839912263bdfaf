"""`bwgmma softmax`."""

import math
from typing import Any

import numpy as np

from bwgmma.api.softmax import softmax
from bwgmma.cli import common
from bwgmma.cli.inputs import Inputs, add_input_options, without_float64
from bwgmma.cli.tensors import SOURCE, Tensor, add_tensor_options
from bwgmma.model.formats import SOFTMAX_FORMATS
from bwgmma.model.rounding import widen
from bwgmma.progress import PIECE, slices

SUM_TOLERANCE = 0.05


def register(commands: Any) -> None:
    parser = common.add_command(commands, "softmax", run)
    parser.add_argument("scores", metavar="S", help=common.FILE_HELP)
    common.add_data_options(parser)
    add_tensor_options(parser, SOURCE)
    parser.add_argument(
        "--to",
        choices=common.names(SOFTMAX_FORMATS),
        help="default: e4m3 for rows of up to 64 or with --out-scale, else fp16",
    )
    parser.add_argument("--scale", type=float, default=1.0, help="multiplies the scores")
    parser.add_argument("--out-scale", type=float, help="a power of two that multiplies the result")
    add_input_options(parser)


def run(options: common.Options) -> None:
    """Softmax along the last axis."""
    inputs = Inputs(options)
    scores = without_float64(options.scores, Tensor(inputs, SOURCE, options.scores).floats())
    inputs.count("the result", scores.shape)
    outputs, backend = inputs.outputs(), common.backend_for(options)
    outputs.add_array("p", options.output, scores.ndim, successor_of=[options.scores])
    outputs.check()
    p = softmax(scores, to=options.to, scale=options.scale, out_scale=options.out_scale, backend=backend)
    common.deliver(options, outputs, {"p": p}, backend, **_row_sums(options, scores, p))


def _row_sums(options: common.Options, scores: np.ndarray, p: np.ndarray) -> dict[str, object]:
    """The facts for a report. This also warns of the rows whose sum is not 1."""
    scores, p = (each.reshape(-1, each.shape[-1]) for each in (scores, p))
    out_scale = options.out_scale or 1.0
    largest, off, nan_rows, empty_rows = 0.0, 0, 0, 0
    for rows in slices(len(p), PIECE // p.shape[1]):
        sums, is_empty = widen(p[rows]).sum(axis=-1) / out_scale, (widen(scores[rows]) == -np.inf).all(axis=-1)
        error = np.abs(sums - 1)[np.isfinite(sums) & ~is_empty]
        largest, off = max(largest, float(error.max(initial=0))), off + int((error > SUM_TOLERANCE).sum())
        nan_rows, empty_rows = nan_rows + int(np.isnan(sums).sum()), empty_rows + int(is_empty.sum())
    if off and (options.to or options.out_scale):
        common.warn(
            f"the sum is more than {SUM_TOLERANCE:.0%} off in {off:,} of {len(p):,} rows, "
            f"by up to {largest:.0%}; a larger --out-scale, or --to fp16, keeps small probabilities"
        )
    if nan_rows:
        common.warn(f"{nan_rows:,} of {len(p):,} rows are NaN, because a score is NaN or +Inf")
    if empty_rows:
        common.warn(f"{empty_rows:,} of {len(p):,} rows are zeros, because all their scores are -Inf")
    is_unfounded = not largest and (nan_rows or empty_rows)
    return {"max_sum_error": math.nan if is_unfounded else largest, "nan_rows": nan_rows, "empty_rows": empty_rows}
