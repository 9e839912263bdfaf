"""The converter, from FP32: every input, random word, mode, modifier and destination, for each format."""

import functools

from assurance.prover import Claim, monitor
from bwgmma.model.config import ConvertConfig
from bwgmma.model.formats import BF16, E4M3, FP16, NARROW_FORMATS, UE5M3, Format
from bwgmma.rtl.export.design import Design
from bwgmma.tb.designs import design_of

DEFAULT = ConvertConfig(lanes=1, generator=False)
ALL_FORMATS = ConvertConfig(lanes=1, formats=(*NARROW_FORMATS, FP16, BF16), generator=False)


def _monitor(fmt: Format, design: Design) -> str:
    nan, size = fmt.largest_code if fmt.nan_code is None else fmt.nan_code, max(fmt.bits, 8)
    parameters = (
        fmt.frac_bits,
        fmt.bias,
        fmt.magnitude_bits,
        fmt.largest_code,
        fmt.overflow_code,
        nan,
        fmt.signed,
        fmt.has_negative_zero,
    )
    body = f"""
      wire [31:0] x = {{(i_x[31] & ~i_abs) ^ i_neg, i_x[30:0]}};
      wire [15:0] rounded;
      wire [7:0] swapped;
      wire counts;
      converts #({", ".join(str(int(each)) for each in parameters)})
          spec(x, i_random, i_rounding, i_saturate, below, counts, rounded);
      hotswaps other(x, i_random, swapped);
      wire refused = i_saturate == 3 || (i_rounding == 3 && {int(fmt != UE5M3)});
      reg [31:0] y;
      always @* begin
        y = i_dest;
        if (!refused) y[i_byte_sel * 8 / {size} * {size} +: {size}] = i_rounding == 3 ? swapped : rounded;
      end
      assign bad = counts && (o_y != y || o_error != refused);
    """
    tied = {"i_format": str(fmt.port_code), "o_ready": "1", "rst": "0"}
    return monitor(design, body, inputs=f"input [{8 + fmt.frac_bits}:0] below", tied=tied)


def _claim(fmt: Format) -> Claim:
    config = DEFAULT if fmt in DEFAULT.formats else ALL_FORMATS
    fault = (r"sticky_s1 <= .*;", "sticky_s1 <= 0;")
    return Claim(lambda: design_of(config), functools.partial(_monitor, fmt), fault, pipeline=True, quick=fmt == E4M3)


CLAIMS = {f"convert-{fmt.name}": _claim(fmt) for fmt in ALL_FORMATS.formats}
