"""`bwgmma compare`."""

import json
from pathlib import Path
from typing import Any

from bwgmma.cli import common
from bwgmma.cli.operands import add_format_options, read_operand
from bwgmma.comparison import errors_by_length, plot_errors, profiles_for
from bwgmma.operands import product_shape


def register(commands: Any) -> None:
    parser = common.add_command(commands, "compare", run)
    parser.add_argument("a", metavar="A", help=common.FILE_HELP)
    parser.add_argument("b", metavar="B", help="likewise")
    add_format_options(parser, "ab")
    parser.add_argument("--profile", action="append", help="may be repeated (default: each that takes these formats)")
    parser.add_argument("-o", "--plot", type=Path, metavar="FILE", help="draw the table, as .png, .svg or .pdf")
    common.add_json(parser)


def run(options: common.Options) -> None:
    """Show each profile's error against the unrounded sum, as K grows.

    Operands are rounded first, as by `gemm`, so the error is that of accumulation alone.
    """
    a_stored, b_stored = common.read(options.a), common.read(options.b)
    product_shape(a_stored.shape, b_stored.shape)
    a = read_operand(options.a, a_stored, options.a_format, "--a-format")
    b = read_operand(
        options.b, b_stored.reshape(-1, 1) if b_stored.ndim == 1 else b_stored, options.b_format, "--b-format"
    )
    profiles = options.profile or profiles_for(a.fmt, b.fmt) or ["exact"]
    table = errors_by_length(a.codes, b.codes, (a.fmt, b.fmt), profiles)
    if options.plot:
        plot_errors(table, options.plot, f"{a.fmt.name} x {b.fmt.name}, summed in FP32")
    if options.json:
        print(
            json.dumps(
                {"k": list(table), "relative_error": {name: [row[name] for row in table.values()] for name in profiles}}
            )
        )
        return
    width = max(map(len, profiles))
    print(f"{'RMS error over RMS value':{width}}\n{'K':{width}}" + "".join(f"{k:10,}" for k in table))
    for name in profiles:
        print(f"{name:{width}}" + "".join(f"{row[name]:10.2e}" for row in table.values()))
