"""Number formats as records. The model and the RTL both derive their widths and codes from these."""

import enum
from dataclasses import dataclass

import ml_dtypes
import numpy as np


class Specials(enum.Enum):
    """Which codes of a format are not finite numbers."""

    IEEE = enum.auto()  # The top exponent holds Inf and NaN.
    TOP_NAN = enum.auto()  # The largest magnitude is NaN.
    NEGATIVE_ZERO_NAN = enum.auto()
    NONE = enum.auto()


@dataclass(frozen=True)
class Format:
    """A binary floating-point format with subnormals, or with no exponent bits an integer."""

    name: str
    port_code: int  # Selects the format at a unit's ports.
    scalar_type: type
    exp_bits: int
    frac_bits: int
    bias: int
    specials: Specials
    nan_code: int | None  # What a NaN converts to; for 8-bit formats, the code that AMD writes.
    signed: bool = True
    ignored_bits: int = 0  # Below the fraction.

    @property
    def is_integer(self) -> bool:
        return self.exp_bits == 0

    @property
    def storage_bits(self) -> int:
        """The room that one element takes in a memory or at a port."""
        return 1 << (self.bits - 1).bit_length()

    @property
    def magnitude_bits(self) -> int:
        return self.exp_bits + self.frac_bits

    @property
    def bits(self) -> int:
        return self.magnitude_bits + self.signed

    @property
    def dtype(self) -> np.dtype:
        return np.dtype(self.scalar_type)

    @property
    def code_dtype(self) -> np.dtype:
        """The unsigned type that holds one code."""
        return np.dtype(f"u{self.dtype.itemsize}")

    @property
    def sign_mask(self) -> int:
        return self.signed << self.magnitude_bits

    @property
    def magnitude_mask(self) -> int:
        return (1 << self.magnitude_bits) - 1

    @property
    def largest_code(self) -> int:
        reserved = {Specials.IEEE: 1 << self.frac_bits, Specials.TOP_NAN: 1}.get(self.specials, 0)
        return self.magnitude_mask - reserved

    @property
    def overflow_code(self) -> int:
        """An unsaturated overflow before its sign: Inf, else NaN, else the largest number."""
        return self.largest_code + (self.specials is not Specials.NONE)

    @property
    def has_negative_zero(self) -> bool:
        return self.signed and self.specials is not Specials.NEGATIVE_ZERO_NAN

    @property
    def min_exponent(self) -> int:
        """The exponent of the smallest normal number."""
        return 1 - self.bias

    @property
    def max_exponent(self) -> int:
        return (self.largest_code >> self.frac_bits) - self.bias

    @property
    def tiny_exponent(self) -> int:
        """The exponent of the smallest subnormal number."""
        return self.min_exponent - self.frac_bits

    @property
    def largest(self) -> float:
        steps = 1 << self.frac_bits
        return (1 + self.largest_code % steps / steps) * 2.0**self.max_exponent


E4M3 = Format("e4m3", 0, ml_dtypes.float8_e4m3fn, 4, 3, 7, Specials.TOP_NAN, 0xFF)
E5M2 = Format("e5m2", 1, ml_dtypes.float8_e5m2, 5, 2, 15, Specials.IEEE, 0xFE)
E2M3 = Format("e2m3", 2, ml_dtypes.float6_e2m3fn, 2, 3, 1, Specials.NONE, None)
E3M2 = Format("e3m2", 3, ml_dtypes.float6_e3m2fn, 3, 2, 3, Specials.NONE, None)
E2M1 = Format("e2m1", 4, ml_dtypes.float4_e2m1fn, 2, 1, 1, Specials.NONE, None)
E4M3FNUZ = Format("e4m3fnuz", 5, ml_dtypes.float8_e4m3fnuz, 4, 3, 8, Specials.NEGATIVE_ZERO_NAN, 0x80)
E5M2FNUZ = Format("e5m2fnuz", 6, ml_dtypes.float8_e5m2fnuz, 5, 2, 16, Specials.NEGATIVE_ZERO_NAN, 0x80)
UE5M3 = Format("ue5m3", 7, ml_dtypes.float8_e5m3fnu, 5, 3, 15, Specials.TOP_NAN, 0xFF, signed=False)
FP16 = Format("fp16", 8, np.float16, 5, 10, 15, Specials.IEEE, 0x7FFF)
BF16 = Format("bf16", 9, ml_dtypes.bfloat16, 8, 7, 127, Specials.IEEE, 0x7FFF)
FP32 = Format("fp32", 10, np.float32, 8, 23, 127, Specials.IEEE, 0x7FFF_FFFF)
FP64 = Format("fp64", 11, np.float64, 11, 52, 1023, Specials.IEEE, 0x7FFF_FFFF_FFFF_FFFF)
TF32 = Format("tf32", 12, np.float32, 8, 10, 127, Specials.IEEE, None, ignored_bits=13)
INT8 = Format("int8", 13, np.int8, 0, 7, 0, Specials.NONE, None)
UINT8 = Format("uint8", 14, np.uint8, 0, 8, 0, Specials.NONE, None, signed=False)
INT32 = Format("int32", 15, np.int32, 0, 31, 0, Specials.NONE, None)

FORMATS = {fmt.name: fmt for fmt in list(globals().values()) if isinstance(fmt, Format)}
BY_PORT_CODE = {fmt.port_code: fmt for fmt in FORMATS.values()}
PORT_CODE_BITS = 5

# What each unit can read or write.
FLOAT_FORMATS = tuple(fmt for fmt in FORMATS.values() if not fmt.is_integer)
NARROW_FORMATS = tuple(fmt for fmt in FLOAT_FORMATS if fmt.bits <= 8)
OPERAND_FORMATS = tuple(fmt for fmt in FORMATS.values() if fmt not in (UE5M3, INT32))
SOFTMAX_FORMATS = (E4M3, FP16)
CONVERTER_FORMATS = (*NARROW_FORMATS, FP16, BF16, FP32)

# A block scale is 2^(code - SCALE_BIAS), shared by SCALE_BLOCK elements: OCP's E8M0.
SCALE_DTYPE = np.dtype(ml_dtypes.float8_e8m0fnu)
SCALE_BITS, SCALE_BIAS, SCALE_NAN, SCALE_BLOCK = 8, 127, 0xFF, 32


def format_of(dtype: np.dtype) -> Format | None:
    """The format that arrays of this dtype hold, in either byte order."""
    return next((fmt for fmt in FORMATS.values() if fmt.scalar_type is dtype.type), None)
