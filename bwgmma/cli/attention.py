"""`bwgmma attention`."""

from typing import Any

import numpy as np

from bwgmma import files
from bwgmma.accuracy import float64
from bwgmma.accuracy.error import Error
from bwgmma.api.attention import attention, attention_shape, scale_times_power
from bwgmma.api.softmax import softmax_scale
from bwgmma.api.visibility import Visibility
from bwgmma.checkpoints import naming
from bwgmma.cli import common
from bwgmma.cli.inputs import Inputs, add_input_options, count_of
from bwgmma.cli.operands import Operand, accuracy, note_scales
from bwgmma.cli.tensors import Tensor, add_tensor_options
from bwgmma.model.formats import FORMATS, FP32
from bwgmma.model.profiles import profile_of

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
    add_tensor_options(parser, *"qkv", "bias")
    common.add_tile_options(parser)
    add_input_options(parser)


def run(options: common.Options) -> None:
    """O = softmax(scale * Q @ K.T + bias) @ V.

    K and V may have fewer heads than Q, which then share them in groups.
    Inputs that are not FP8 are quantised to E4M3, each with a power-of-two scale of its own.
    So are codes with more than one scale, once those are applied.
    """
    inputs = Inputs(options)
    q, k, v = (Operand(inputs, name).in_one_scale() for name in "qkv")
    inputs.count("the result", shape := attention_shape(q.shape, k.shape, v.shape))
    profile, backend = profile_of(options.profile), common.backend_for(options)
    scale = softmax_scale(q.shape[-1] ** -0.5 if options.scale is None else options.scale)
    scale *= q.given.scale * k.given.scale
    if not 2.0**FP32.min_exponent <= scale <= FP32.largest:
        raise ValueError(f"the scales of Q and K make the scale of the scores {scale:g}, beyond the range of float32")
    mask = _mask(inputs, options.mask) if options.mask else None
    bias = _bias(Tensor(inputs, "bias")) if options.bias else None
    sight = {"causal": options.causal, "mask": mask, "window": options.window, "bias": bias}
    view = Visibility.of(shape, k.shape[-2], **sight)
    outputs = inputs.outputs()
    outputs.add_array("o", options.output, len(shape), successor_of=[options.q, options.k, options.v])
    common.add_trace_to(outputs, options)
    outputs.check()

    for each, seen in zip((q, k, v), view.without_hidden(q.given.codes, k.given.codes, v.given.codes), strict=True):
        each.given = each.given.replace(codes=seen)
        each.round(NOT_FP8)
    note_scales(q, k, v)
    settings = sight | {"block": options.block, "profile": profile, "backend": backend}
    settings["scale"] = scale_times_power(scale, (q.exponent or 0) + (k.exponent or 0))
    out = attention(q.rounded.codes, k.rounded.codes, v.rounded.codes, **settings)
    with np.errstate(over="ignore"):
        np.ldexp(out, v.exponent or 0, out=out, where=~np.isnan(out))
        if v.given.scale != 1:
            out *= np.float32(v.given.scale)

    error, seeing = Error(), view.seeing_queries
    for rows, exact in float64.attention(q.given.codes, k.given.codes, v.given.codes, view, scale):
        error.add(out[rows], np.where(seeing[rows][..., None], exact * v.given.scale, np.nan))
    if blind := seeing.size - int(np.count_nonzero(seeing)):
        common.warn(f"{blind:,} of {seeing.size:,} rows saw no key, and are zeros")
    work = common.work_done(backend, view.count() * (q.shape[-1] + shape[-1]))
    common.deliver(options, outputs, {"o": out}, backend, **work, **accuracy(error, out.size), rows_without_keys=blind)


def _mask(inputs: Inputs, location: str) -> np.ndarray:
    stored, member = inputs.read(location), files.member(location)
    if member and (scale := naming.scale_name(member.name)) in member.places:
        raise ValueError(f"{location} has {scale} beside it, so it is no mask; --bias adds numbers to the scores")
    if stored.dtype.kind not in "biuf" or count_of(lambda x: (x != 0) & (x != 1), stored):
        raise ValueError(
            f"{location} must hold only true and false, or 1 and 0; it is not added to the scores, as --bias is"
        )
    if stored.dtype.kind == "f" and not stored.any():
        raise ValueError(
            f"{location} is all zeros, which as a --mask hides every key, and as torch's float mask hides none; "
            "give it as --bias for that, or save it as booleans"
        )
    return stored.astype(bool, copy=False)


def _bias(tensor: Tensor) -> np.ndarray:
    kind = "f" if tensor.has_scales else tensor.given.codes.dtype.kind
    if kind == "b":
        raise ValueError(f"{tensor.location} holds booleans, which are a --mask; a bias is floats or signed integers")
    return tensor.numbers().astype(np.float32) if kind == "i" else tensor.floats()
