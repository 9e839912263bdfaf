"""The two operands of `bwgmma gemm`, each with whatever scales it has or gets."""

import dataclasses
from dataclasses import dataclass
from fractions import Fraction

import numpy as np

from bwgmma import checkpoints, files
from bwgmma.api.epilogue import fp32_scales
from bwgmma.api.operands import block_scales
from bwgmma.api.quantize import quantize
from bwgmma.api.quantized import FP32_RECIPES, NARROW_SCALES, Quantized
from bwgmma.api.scaled_operands import Operand
from bwgmma.backends.rtl import smallest_dot
from bwgmma.checkpoints import ScaledTensor
from bwgmma.cli import common
from bwgmma.cli.inputs import Inputs, as_floats, as_powers_of_two, holds_codes, without_float64
from bwgmma.cli.operands import check_kinds, operand_from
from bwgmma.cli.tensors import Tensor, as_number
from bwgmma.model.formats import E4M3, FP32, SCALE_DTYPE, format_of
from bwgmma.model.profiles import Product, profile_of

TRANSPOSED_HINT = "checkpoints store a weight as [N, K], which --b-transposed reads"


@dataclass(frozen=True)
class Stored:
    """An operand as its files give it."""

    values: np.ndarray
    wanted: str | None  # The format that the user names for it.
    scales: np.ndarray | None = None
    scale: float = 1.0
    recipe: str | None = None  # Of the scales that lay beside it.
    input_scales: np.ndarray | None = None  # [K], for the other operand.

    def numbers(self) -> np.ndarray:
        return Quantized(self.values, self.scales, self.scale, self.recipe or "tensor", None).dequantize()


@dataclass(frozen=True)
class Scaled:
    """`operand.codes * 2^operand.exponent * scales * scale`. With `is_ours`, `operand.given` needs no scales."""

    operand: Operand
    scales: np.ndarray | None
    scale: float
    is_ours: bool = False

    @property
    def factor(self) -> Fraction:
        return Fraction(self.scale) * Fraction(2) ** self.operand.exponent


def read_factors(inputs: Inputs, options: common.Options) -> tuple[Stored, Stored]:
    a, b = (_read_factor(Tensor.of(inputs, options, name), options) for name in "ab")
    return _smoothed(options, "a", a, b.input_scales), _smoothed(options, "b", b, a.input_scales)


def _read_factor(tensor: Tensor, options: common.Options) -> Stored:
    is_transposed = tensor.name == "b" and options.b_transposed
    member = files.member(tensor.location)
    is_weight = member is not None and checkpoints.is_weight(member.name)
    values = tensor.stored()
    axis = -1 if tensor.name == "a" or is_transposed or values.ndim < 2 else -2
    scales = tensor.scales(values)
    if tensor.named_scales and len(scales) == 1 and as_number(tensor.named_scales) is None:
        [named] = scales.values()
        stored = Stored(values, tensor.fmt, _named_scales(tensor, options, named, _length(values, axis)))
    elif isinstance(found := tensor.with_scales(values, scales), ScaledTensor):
        if tensor.named_scales and len(scales) > 1 and options.scale != 1:
            raise ValueError(f"{tensor.location} has a second scale, which applies by itself; leave out --scale")
        stored = _in_a_recipe(tensor, found, axis, is_weight)
    else:
        stored = Stored(values, tensor.fmt)
    if not is_transposed:
        if is_weight and axis == -2 and values.shape[-1] == values.shape[-2]:
            common.note(f"{tensor.location}: read as [K, N]; {TRANSPOSED_HINT}")
        return stored
    values, scales = (each if each is None or each.ndim < 2 else each.mT for each in (stored.values, stored.scales))
    return dataclasses.replace(stored, values=values, scales=scales)


def _in_a_recipe(tensor: Tensor, found: ScaledTensor, axis: int, is_weight: bool) -> Stored:
    """The codes as they are, if the tile can apply their scales in a sum over `axis`. Otherwise the host does."""
    whole = found.quantized
    is_across = whole is not None and whole.axis not in (None, axis)
    if axis == -2 and (found.input_scales is not None or (is_weight and is_across)):
        raise ValueError(f"{tensor.location}: its scales are for a sum over its last axis; {TRANSPOSED_HINT}")
    if whole and not is_across and not tensor.wide_format:
        return Stored(whole.codes, tensor.fmt, whole.scales, whole.scale, whole.recipe, found.input_scales)
    common.note(f"{tensor.location}: the host applied its scales, since the tile cannot in this product")
    numbers = dataclasses.replace(found, input_scales=None).dequantize()
    return Stored(numbers, tensor.wide_format, input_scales=found.input_scales)


def _smoothed(options: common.Options, name: str, stored: Stored, input_scales: np.ndarray | None) -> Stored:
    """The operand times the other's scales for its inputs, which come before any rounding."""
    shape = stored.values.shape
    axis = -2 if name == "b" and len(shape) > 1 else -1
    if input_scales is None or not shape or shape[axis] != len(input_scales):  # The product refuses those shapes.
        return stored
    if stored.scales is not None and stored.recipe is None:
        raise ValueError(f"the other operand scales {name.upper()} before it is rounded, so leave out --{name}-scales")
    values = as_floats(getattr(options, name), stored.values, None, f"--{name}-format")
    values = stored.numbers() if stored.recipe else values
    wanted = stored.wanted if stored.values.itemsize > 1 else None  # Otherwise it only named the codes.
    with np.errstate(all="ignore"):
        return Stored(values * (input_scales if axis == -1 else input_scales[:, None]), wanted)


def _length(values: np.ndarray, axis: int) -> int:
    return values.shape[axis] if values.ndim > 1 else values.size


def _named_scales(tensor: Tensor, options: common.Options, stored: np.ndarray, length: int) -> np.ndarray:
    """Bytes are E8M0 in MX's blocks of 32. In blocks of 16 they may be NVFP4's E4M3 too."""
    if stored.itemsize > 1 or not holds_codes(stored):
        return stored
    count = _length(stored, -1 if tensor.name == "a" or options.b_transposed else -2)
    in_mx, in_nvfp4 = (-(-length // NARROW_SCALES[dtype]) for dtype in (SCALE_DTYPE, E4M3.dtype))
    if not options.recipe and not options.sparse and count == in_nvfp4 != in_mx:
        raise ValueError(
            f"{tensor.named_scales} holds bytes for blocks of 16, and does not say of which format; "
            "--recipe nvfp4 reads them as E4M3, and --recipe mxfp4 as E8M0"
        )
    return stored.view(E4M3.dtype if options.recipe == "nvfp4" else SCALE_DTYPE)


def factors_from(options: common.Options, a: Stored, b: Stored) -> tuple[Scaled, Scaled]:
    """An operand without scales is quantised in the recipe that the option names, or else in the other's."""
    left, right = (
        _scaled(options, name, each, options.recipe or other.recipe) for name, each, other in (("a", a, b), ("b", b, a))
    )
    check_kinds(options, left.operand, right.operand)
    if options.recipe and not any(each.is_ours or each.scales is not None for each in (left, right)):
        common.warn(f"--recipe {options.recipe} quantised nothing: both operands have a format already")
    scales = _as_mx(options, left, right) or [
        _as_fp32(getattr(options, f"{name}_scales"), each.scales) for name, each in (("a", left), ("b", right))
    ]
    return dataclasses.replace(left, scales=scales[0]), dataclasses.replace(right, scales=scales[1])


def _scaled(options: common.Options, name: str, stored: Stored, recipe: str | None) -> Scaled:
    location, values = getattr(options, name), stored.values
    is_free = stored.scales is None and not stored.wanted
    if not (recipe and is_free and values.itemsize > 1):
        return Scaled(operand_from(options, name, values, stored.wanted), stored.scales, stored.scale)
    values = as_floats(location, values, None, f"--{name}-format")
    found = quantize(values, recipe=recipe, axis=-2 if name == "b" and values.ndim > 1 else -1)
    fmt = format_of(found.codes.dtype)
    assert fmt is not None
    common.note(f"{location}: quantised to {fmt.name} in the recipe {recipe}")
    return Scaled(Operand(values, found.codes, fmt), found.scales, found.scale, is_ours=True)


def _as_fp32(location: str | None, scales: np.ndarray | None) -> np.ndarray | None:
    if not location or scales is None or scales.itemsize == 1:
        return scales
    return without_float64(location, as_floats(location, scales, None, "`convert --from FORMAT --to fp32`"))


def _as_mx(options: common.Options, a: Scaled, b: Scaled) -> list[np.ndarray] | None:
    """Files of numbers as E8M0, if they are all powers of two and MX is what they can mean."""
    if a.scales is None or b.scales is None or not (options.a_scales or options.b_scales):
        return None
    left, right = (each if each.itemsize == 1 else as_powers_of_two(each) for each in (a.scales, b.scales))
    if left is None or right is None:
        return None
    if 1 in (a.scales.itemsize, b.scales.itemsize):
        return [left, right]
    if options.recipe in FP32_RECIPES or not (options.a_scales and options.b_scales):
        return None
    try:
        fp32_scales("a_scales", a.scales.astype(np.float32), a.operand.codes.shape)
        fp32_scales("b_scales", b.scales.astype(np.float32), b.operand.codes.shape)
    except ValueError:
        return [left, right]
    try:
        mx_scales(options, a.operand.codes, b.operand.codes, left, right)
        rule = profile_of(options.profile).rule(a.operand.fmt)
        if options.backend != "model" and not options.c:  # Without an addend both readings give the same sums.
            smallest_dot([Product(a.operand.fmt, b.operand.fmt, FP32, rule)], scales=True)
    except ValueError:
        return None
    if options.bias or options.activation or not rule.takes_scales:
        return None
    common.note("the scales are powers of two, and are read as MX's; --recipe rowwise reads them as FP32 scales")
    return [left, right]


def mx_scales(
    options: common.Options, a: np.ndarray, b: np.ndarray, a_scales: np.ndarray | None, b_scales: np.ndarray | None
) -> tuple[tuple[np.ndarray, np.ndarray] | None, int]:
    """As `block_scales`, for a dense `a` and with its block in a's elements."""
    length, columns = a.shape[-1] >> options.sparse, b[:, None] if b.ndim == 1 else b
    shapes = (*np.atleast_2d(a).shape[:-1], length), (*columns.shape[:-2], length, columns.shape[-1])
    scales, block = block_scales(a_scales, b_scales, *shapes, -2)
    return scales, block << options.sparse
