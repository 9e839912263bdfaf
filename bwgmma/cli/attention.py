"""`bwgmma attention`."""

from typing import Any

import numpy as np

from bwgmma import files, float64
from bwgmma.cli import common
from bwgmma.cli.inputs import Inputs, add_input_options, count_of
from bwgmma.cli.operands import accuracy, add_format_options, note_scales, operand_from, read_stored
from bwgmma.model.formats import FLOAT_FORMATS, FORMATS, format_of
from bwgmma.model.profiles import profile_of
from bwgmma.probabilities import attention_shape, softmax_scale
from bwgmma.quantized import scaled_attention
from bwgmma.visibility import Visibility

NOT_FP8 = [fmt for fmt in FORMATS.values() if fmt.bits != 8 or fmt.is_integer]


def register(commands: Any) -> None:
    parser = common.add_command(commands, "attention", run)
    for name in "qkv":
        parser.add_argument(name, metavar=name.upper(), help=common.FILE_HELP if name == "q" else "likewise")
    common.add_data_options(parser)
    parser.add_argument(
        "--causal",
        action="store_true",
        help="the last query sees the last key (in torch, the first sees only the first)",
    )
    parser.add_argument("--mask", metavar="FILE", help="true or 1 where a key is visible; it broadcasts")
    parser.add_argument("--bias", metavar="FILE", help="added to the scaled scores; -inf hides a key; it broadcasts")
    parser.add_argument(
        "--window", type=int, metavar="W", help="a query sees only the W keys that end at its own; implies --causal"
    )
    parser.add_argument("--scale", type=float, help="multiplies the scores (default: 1 / sqrt(d))")
    parser.add_argument("--block", type=int, default=128, help="keys at a time (default: %(default)s)")
    add_format_options(parser, "qkv")
    common.add_tile_options(parser)
    add_input_options(parser)


def run(options: common.Options) -> None:
    """O = softmax(scale * Q @ K.T + bias) @ V.

    K and V may have fewer heads than Q, which then share them in groups.
    Inputs that are not FP8 are quantised to E4M3, each with a power-of-two scale of its own.
    """
    inputs = Inputs(options)
    stored = [read_stored(inputs, options, name) for name in "qkv"]
    inputs.count("the result", shape := attention_shape(*(each.shape for each in stored)))
    profile, backend = profile_of(options.profile), common.backend_for(options)
    scale = softmax_scale(stored[0].shape[-1] ** -0.5 if options.scale is None else options.scale)
    mask = _mask(options.mask, inputs.read(options.mask)) if options.mask else None
    bias = _bias(options.bias, inputs.read(options.bias)) if options.bias else None
    sight = {"causal": options.causal, "mask": mask, "window": options.window, "bias": bias}
    view = Visibility.of(shape, stored[1].shape[-2], **sight)
    outputs = inputs.outputs()
    tensors = [files.locate(getattr(options, name))[0] for name in "qkv"]
    outputs.add_array("o", options.output, len(shape), successor_of=tensors)
    common.add_trace_to(outputs, options)
    outputs.check()

    q, k, v = (operand_from(options, *each, NOT_FP8) for each in zip("qkv", view.without_hidden(*stored), strict=True))
    note_scales(options, q=q, k=k, v=v)
    settings = sight | {"block": options.block, "profile": profile, "backend": backend}
    out = scaled_attention(q, k, v, scale, np.float32, **settings)

    error, seeing = float64.Error(), view.seeing_queries
    for rows, exact in float64.attention(q.given, k.given, v.given, view, scale):
        error.add(out[rows], np.where(seeing[rows][..., None], exact, np.nan))
    if blind := seeing.size - int(np.count_nonzero(seeing)):
        hint = "; a mask is 1 where a key is visible, unlike a float mask in torch" * (
            mask is not None and not mask.any()
        )
        common.warn(f"{blind:,} of {seeing.size:,} rows saw no key, and are zeros{hint}")
    work = common.work_done(backend, view.count() * (q.given.shape[-1] + shape[-1]))
    common.deliver(options, outputs, {"o": out}, backend, **work, **accuracy(error, out.size), rows_without_keys=blind)


def _mask(location: str, stored: np.ndarray) -> np.ndarray:
    if stored.dtype.kind not in "biuf" or count_of(lambda x: (x != 0) & (x != 1), stored):
        raise ValueError(
            f"{location} must hold only true and false, or 1 and 0; it is not added to the scores, as --bias is"
        )
    return stored.astype(bool, copy=False)


def _bias(location: str, stored: np.ndarray) -> np.ndarray:
    if stored.dtype.kind in "buV" and format_of(stored.dtype) not in FLOAT_FORMATS:
        raise ValueError(
            f"{location} holds {stored.dtype}, but a bias is floats or signed integers; booleans are a --mask"
        )
    return stored.astype(np.float32) if stored.dtype.kind == "i" else stored
