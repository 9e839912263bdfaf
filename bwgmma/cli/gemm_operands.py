"""The two operands of `bwgmma gemm`, each with whatever scales it has or gets."""

import math

import numpy as np

from bwgmma.accuracy import float64
from bwgmma.api.epilogue import fp32_scales
from bwgmma.api.operands import block_scales
from bwgmma.api.quantized import FP32_RECIPES, NARROW_SCALES, Quantized
from bwgmma.backends.tile import smallest_dot
from bwgmma.checkpoints import naming
from bwgmma.cli import common
from bwgmma.cli.inputs import Inputs, as_floats, as_powers_of_two, holds_codes, without_float64
from bwgmma.cli.operands import Operand, check_kinds
from bwgmma.model.formats import E4M3, FP16, FP32, SCALE_DTYPE
from bwgmma.model.profiles import Product, profile_of

TRANSPOSED_HINT = "checkpoints store a weight as [N, K], which --b-transposed reads"
# Binades that an operand gives up for an FP16 sum. E4M3 has 18, and more would lose its small values.
MAX_HEADROOM = 8


def read_operands(inputs: Inputs) -> tuple[Operand, Operand]:
    (a, scales_for_b), (b, scales_for_a) = _read(inputs, "a"), _read(inputs, "b")
    _smooth(a, scales_for_a)
    _smooth(b, scales_for_b)
    return a, b


def _summed_axis(operand: Operand) -> int:
    return -2 if operand.name == "b" and len(operand.shape) > 1 else -1


def _read(inputs: Inputs, name: str) -> tuple[Operand, np.ndarray | None]:
    """The operand, and its scales for the other. Codes stay as they are if the tile can apply their own scales."""
    options, operand = inputs.options, Operand(inputs, name, for_gemm=True)
    if operand.named_scales and operand.has_second_scale and options.scale != 1:
        raise ValueError(f"{operand.location} has a second scale, which applies by itself; leave out --scale")
    is_transposed = name == "b" and options.b_transposed
    axis = -1 if is_transposed else _summed_axis(operand)
    is_weight = operand.member is not None and naming.is_weight(operand.member.name)
    is_across, input_scales = operand.given.axis not in (None, axis), operand.given.input_scales
    if axis == -2 and (input_scales is not None or (is_weight and is_across)):
        raise ValueError(f"{operand.location}: its scales are for a sum over its last axis; {TRANSPOSED_HINT}")

    given = operand.given = operand.given.replace(input_scales=None)
    if given.blocks is None:  # It has no scales, or a file of them in the shapes that `gemm` takes.
        operand.given = given.replace(scales=_typed_scales(options, operand, axis))
    elif is_across or not given.recipe or operand.wide_format:
        common.note(f"{operand.location}: the host applied its scales, since the tile cannot in this product")
        operand.apply_scales()
    if is_transposed:
        operand.given = operand.given.T
    elif is_weight and axis == -2 and operand.shape[-1] == operand.shape[-2]:
        common.note(f"{operand.location}: read as [K, N]; {TRANSPOSED_HINT}")
    return operand, input_scales


def _typed_scales(options: common.Options, operand: Operand, axis: int) -> np.ndarray | None:
    """Bytes are E8M0 in MX's blocks of 32. In blocks of 16 they may be NVFP4's E4M3 too."""
    codes, scales = operand.given.codes, operand.given.scales
    if scales is None or scales.itemsize > 1 or not holds_codes(scales):
        return scales
    length, count = (each.shape[axis] if each.ndim > 1 else each.size for each in (codes, scales))
    in_mx, in_nvfp4 = (-(-length // NARROW_SCALES[dtype]) for dtype in (SCALE_DTYPE, E4M3.dtype))
    if not options.recipe and not options.sparse and count == in_nvfp4 != in_mx:
        raise ValueError(
            f"{operand.named_scales} holds bytes for blocks of 16, and does not say of which format; "
            "--recipe nvfp4 reads them as E4M3, and --recipe mxfp4 as E8M0"
        )
    return scales.view(E4M3.dtype if options.recipe == "nvfp4" else SCALE_DTYPE)


@np.errstate(all="ignore")
def _smooth(operand: Operand, factors: np.ndarray | None) -> None:
    """Multiplies the operand by the other's scales for its inputs, which come before any rounding."""
    axis, name = _summed_axis(operand), operand.name
    if factors is None or not operand.shape or operand.shape[axis] != factors.size:  # The product refuses such shapes.
        return
    if operand.has_scales and not operand.given.recipe:
        raise ValueError(f"the other operand scales {name.upper()} before it is rounded, so leave out --{name}-scales")
    if operand.given.codes.itemsize == 1:  # Its format only named the codes.
        operand.named_format = None
    operand.given = Quantized(operand.floats() * factors.reshape(-1 if axis == -1 else (-1, 1)))


def round_operands(options: common.Options, a: Operand, b: Operand) -> None:
    """An operand without scales is quantised in the recipe that the option names, or else in the other's."""
    for operand, other in ((a, b), (b, a)):
        is_free = not operand.has_scales and not operand.named_format and operand.given.codes.itemsize > 1
        if is_free and (recipe := options.recipe or other.given.recipe):
            operand.round_in(recipe, _summed_axis(operand))
        else:
            operand.round()
    check_kinds(a, b)
    if options.recipe and all(x.rounded.recipe == x.given.recipe and x.rounded.scales is None for x in (a, b)):
        common.warn(f"--recipe {options.recipe} quantised nothing: both operands have a format already")
    for operand, scales in zip((a, b), _as_mx(options, a, b) or (_as_fp32(a), _as_fp32(b)), strict=True):
        _set_scales(operand, scales=scales)
    if options.accumulate == FP16.name:
        _leave_room_for_fp16(a, b)


def _set_scales(operand: Operand, **layout: object) -> None:
    operand.rounded = operand.rounded.replace(**layout)
    if operand.has_scales:
        operand.given = operand.given.replace(**layout)


def _as_fp32(operand: Operand) -> np.ndarray | None:
    location, scales = operand.named_scales, operand.rounded.scales
    if not location or scales is None or scales.itemsize == 1:
        return scales
    return without_float64(location, as_floats(location, scales, None, "`convert --from FORMAT --to fp32`"))


def _as_mx(options: common.Options, a: Operand, b: Operand) -> list[np.ndarray | None] | None:
    """Files of numbers as E8M0, if they are all powers of two and MX is what they can mean."""
    scales = a.rounded.scales, b.rounded.scales
    if any(each is None for each in scales) or not (a.named_scales or b.named_scales):
        return None
    powers = [each if each.itemsize == 1 else as_powers_of_two(each) for each in scales]
    if any(each is None for each in powers):
        return None
    if any(each.itemsize == 1 for each in scales):
        return powers
    if options.recipe in FP32_RECIPES or not (a.named_scales and b.named_scales):
        return None
    try:
        for each in (a, b):
            fp32_scales(f"{each.name}_scales", each.rounded.scales.astype(np.float32), each.shape)
    except ValueError:
        return powers
    try:
        _block_scales(options, a, b, *powers)
        rule = profile_of(options.profile).rule(a.fmt)
        if options.backend != "model" and not options.c:  # Without an addend both readings give the same sums.
            smallest_dot([Product(a.fmt, b.fmt, FP32, rule)], scales=True)
    except ValueError:
        return None
    if options.bias or options.activation or not rule.takes_scales:
        return None
    common.note("the scales are powers of two, and are read as MX's; --recipe rowwise reads them as FP32 scales")
    return powers


def _block_scales(
    options: common.Options, a: Operand, b: Operand, *scales: np.ndarray | None
) -> tuple[tuple[np.ndarray, np.ndarray] | None, int]:
    """As `block_scales`. Those of a sparse A are for the half of it that is stored."""
    length, (left, right) = a.shape[-1] >> options.sparse, float64.as_matrices(a.given.codes, b.given.codes)
    shapes = (*left.shape[:-1], length), (*right.shape[:-2], length, right.shape[-1])
    return block_scales(scales[0], scales[1], *shapes, -2)


def lay_out_scales(options: common.Options, a: Operand, b: Operand) -> None:
    """Gives the scales an axis for each of their operand's, whichever of its shapes `gemm` took them in."""
    if a.rounded.scales is None or a.rounded.scales.itemsize > 1:
        for each in (a, b):
            _set_scales(each, scales=fp32_scales(f"{each.name}_scales", each.rounded.scales, each.shape), blocks=None)
        return
    scales, block = _block_scales(options, a, b, a.rounded.scales, b.rounded.scales)
    for operand, each in zip((a, b), scales or (), strict=True):  # The array ignores their signs.
        _set_scales(operand, scales=np.abs(each), blocks=(block << options.sparse,) * 2)


def _leave_room_for_fp16(a: Operand, b: Operand) -> None:
    """Makes the operands that we quantised smaller if the sum of their codes would overflow FP16."""
    ours = [each for each in (a, b) if each.exponent is not None]
    if not ours:
        return
    sums = float64.products(Quantized(a.as_read().codes), Quantized(b.as_read().codes))
    peak = max(np.abs(each).max(where=np.isfinite(each), initial=0) for _, each in sums)
    if peak > FP16.largest:
        # Half of FP16's range is left for C, and for running sums that pass the final one.
        needed = min(math.frexp(peak)[1] - FP16.max_exponent, len(ours) * MAX_HEADROOM)
        for operand, binades in zip(ours, (-(-needed // len(ours)), needed // 2), strict=False):
            operand.shrink(binades)
