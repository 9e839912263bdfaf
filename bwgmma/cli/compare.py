"""`bwgmma compare`."""

import math
from pathlib import Path
from typing import Any

from bwgmma.accuracy.profiles import errors_by_length, plot_of, plot_type, profiles_for
from bwgmma.api.operands import product_shape
from bwgmma.cli import common
from bwgmma.cli.inputs import Inputs, add_input_options
from bwgmma.cli.operands import Operand, check_kinds, note_scales
from bwgmma.cli.tensors import add_tensor_options


def register(commands: Any) -> None:
    parser = common.add_command(commands, "compare", run)
    parser.add_argument("a", metavar="A", help=common.FILE_HELP)
    parser.add_argument("b", metavar="B", help="likewise")
    add_tensor_options(parser, "a", "b")
    parser.add_argument("--profile", action="append", help="may be repeated (default: each that takes these formats)")
    parser.add_argument("-o", "--plot", type=Path, metavar="FILE", help="draw the table, as .png, .svg or .pdf")
    common.add_json(parser)
    add_input_options(parser)


def run(options: common.Options) -> None:
    """Show each profile's error against the unrounded sum, as K grows.

    Operands are rounded first, as by `gemm`, so the error is that of accumulation alone.
    """
    inputs = Inputs(options)
    # One scale for a whole operand changes no relative error.
    a, b = (Operand(inputs, name).in_one_scale() for name in "ab")
    inputs.count("the result", product_shape(a.shape, b.shape))
    outputs, kind = inputs.outputs(), options.plot and plot_type(options.plot)
    if options.plot:
        outputs.add_file("the plot", options.plot)
    outputs.check()

    a.round()
    b.round()
    check_kinds(a, b)
    note_scales(a, b)
    profiles = options.profile or profiles_for(a.fmt, b.fmt) or ["exact"]
    table = errors_by_length(a.rounded.codes, b.rounded.codes, (a.fmt, b.fmt), profiles)
    if overflowed := [name for name in profiles if not all(math.isfinite(row[name]) for row in table.values())]:
        common.warn(f"under {', '.join(overflowed)}, some results are not finite: their sums overflow")
    if options.plot:
        outputs.write({"the plot": plot_of(table, kind, f"{a.fmt.name} x {b.fmt.name}, summed in FP32")})
    if options.json:
        errors = {name: [row[name] for row in table.values()] for name in profiles}
        common.report(options, {"k": list(table), "relative_error": errors})
        return
    width = max(map(len, profiles))
    print(f"{'RMS error over RMS value':{width}}\n{'K':{width}}" + "".join(f"{k:10,}" for k in table))
    for name in profiles:
        print(f"{name:{width}}" + "".join(f"{row[name]:10.2e}" for row in table.values()))
