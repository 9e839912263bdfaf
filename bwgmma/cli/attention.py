"""`bwgmma attention`."""

from typing import Any

import numpy as np

from bwgmma import arguments, files
from bwgmma.cli import common
from bwgmma.cli.operands import add_format_options, errors, read_operand
from bwgmma.model.profiles import profile_of
from bwgmma.probabilities import attention, attention_shape, softmax_scale
from bwgmma.progress import slices

QUERIES_AT_ONCE = 64


def register(commands: Any) -> None:
    parser = common.add_command(commands, "attention", run)
    for name in "qkv":
        parser.add_argument(name, metavar=name.upper(), help=common.FILE_HELP if name == "q" else "likewise")
    common.add_data_options(parser)
    parser.add_argument("--causal", action="store_true", help="the diagonal ends at the last key")
    parser.add_argument("--mask", metavar="FILE", help="true or 1 where a key is visible; it broadcasts")
    parser.add_argument("--scale", type=float, help="multiplies the scores (default: 1 / sqrt(d))")
    parser.add_argument("--block", type=int, default=128, help="keys at a time (default: %(default)s)")
    add_format_options(parser, "qkv")
    common.add_tile_options(parser)


def run(options: common.Options) -> None:
    """O = softmax(scale * Q @ K.T) @ V.

    float32 and float64 inputs are quantised to E4M3, each with a power-of-two scale of its own.
    """
    stored = {name: common.read(getattr(options, name)) for name in "qkv"}
    shape = attention_shape(*(each.shape for each in stored.values()))
    files.check_writable(options.output, len(shape))
    profile, backend = profile_of(options.profile), common.backend_for(options)
    scale = softmax_scale(stored["q"].shape[-1] ** -0.5 if options.scale is None else options.scale)
    mask = options.mask and _read_mask(options.mask)
    q, k, v = (
        read_operand(getattr(options, name), stored[name], getattr(options, f"{name}_format"), f"--{name}-format")
        for name in "qkv"
    )
    out = attention(
        q.codes,
        k.codes,
        v.codes,
        causal=options.causal,
        mask=mask,
        scale=scale * q.scale * k.scale,
        block=options.block,
        profile=profile,
        backend=backend,
    )
    with np.errstate(over="ignore"):
        out = np.where(np.isnan(out), out, (out.astype(np.float64) * v.scale).astype(np.float32))

    queries, keys = shape[-2], k.given.shape[-2]
    visible = np.broadcast_to(True if mask is None else mask, (*shape[:-1], keys))
    exact, pairs = np.empty(shape), 0
    for rows in slices(queries, QUERIES_AT_ONCE):
        seen = visible[..., rows, :] & (
            np.arange(keys) <= np.arange(queries)[rows, None] + (keys - queries if options.causal else keys)
        )
        exact[..., rows, :] = _in_float64(q.given[..., rows, :], k.given, v.given, seen, scale)
        pairs += int(seen.sum())
    work = common.work_done(options, backend, pairs * (q.given.shape[-1] + shape[-1]))
    common.deliver(options, out, "o", backend, **work, **errors(out, exact))


def _read_mask(location: str) -> np.ndarray:
    stored = common.read(location)
    if stored.dtype != bool and not (stored.dtype.kind in "iuf" and np.isin(stored, (0, 1)).all()):
        raise ValueError(f"{location} must hold only true and false, or 1 and 0")
    return arguments.array(location, stored).astype(bool)


def _in_float64(q: np.ndarray, k: np.ndarray, v: np.ndarray, visible: np.ndarray, scale: float) -> np.ndarray:
    with np.errstate(all="ignore"):
        scores = np.where(visible, scale * (q @ k.mT), -np.inf)
        weights = np.where(visible, np.exp(scores - scores.max(axis=-1, keepdims=True)), 0)
        return weights @ v / np.maximum(weights.sum(axis=-1, keepdims=True), 1)
