"""`bwgmma verify` and `bwgmma vectors`."""

import dataclasses
import shlex
from pathlib import Path
from typing import Any

from bwgmma import arguments
from bwgmma.cli import builds, common
from bwgmma.files.atomic import check_folder, write_folder
from bwgmma.model.config import ConvertConfig, DotConfig
from bwgmma.model.convert import Conversion
from bwgmma.model.formats import BF16, FORMATS, FP16, FP32, INT32, NARROW_FORMATS, OPERAND_FORMATS
from bwgmma.model.modes import Rounding, Saturate
from bwgmma.model.profiles import Product
from bwgmma.tb.designs import design_of
from bwgmma.tb.sim.launch import SIMULATORS
from bwgmma.tb.verify.checks import Subject, verify_converter, verify_dot
from bwgmma.tb.verify.port_map import read_port_map
from bwgmma.tb.verify.vectors import vector_files

MOST_CASES = 1_000_000


def register(commands: Any) -> None:
    parser = common.add_command(commands, "verify", verify)
    parser.add_argument("sources", type=Path, nargs="+", metavar="VERILOG")
    parser.add_argument("--ports", type=Path, required=True, metavar="MAP.toml", help="the design's port map")
    parser.add_argument("--profile", default="exact", help="dot: the rule to hold it to (default: %(default)s)")
    for name in "ab":
        parser.add_argument(
            f"--{name}-format",
            choices=common.names(OPERAND_FORMATS),
            metavar="FORMAT",
            help="dot: default e4m3; B as A",
        )
    parser.add_argument("--c-format", choices=common.names((FP32, FP16, INT32)), help="dot: default fp32, or int32")
    parser.add_argument(
        "--to",
        choices=common.names((*NARROW_FORMATS, FP16, BF16)),
        default="e4m3",
        metavar="FORMAT",
        help="convert: default e4m3",
    )
    parser.add_argument("--rounding", default="nearest_even", help="convert: default %(default)s")
    parser.add_argument("--saturate", help="convert: none, finite (default) or all; for integers, all")
    parser.add_argument("--any-nan", action="store_true", help="accept every NaN code for a NaN")
    parser.add_argument("--sim", choices=SIMULATORS, default="icarus", help="default: %(default)s")
    _add_case_options(parser)
    common.add_json(parser)

    parser = common.add_command(commands, "vectors", vectors)
    parser.add_argument("unit", choices=("dot", "convert"))
    parser.add_argument("-o", "--output", type=Path, required=True, metavar="DIR", help="made if it is missing")
    _add_case_options(parser)
    builds.add_options(parser)


def _add_case_options(parser: common.Parser) -> None:
    parser.add_argument("--cases", type=int, default=2000, metavar="N", help="default: %(default)s")
    parser.add_argument("--seed", type=int, default=1, help="default: %(default)s")


def _count_and_seed(options: common.Options) -> tuple[int, int]:
    return arguments.integer("--cases", options.cases, 1, MOST_CASES), arguments.integer(
        "--seed", options.seed, 0, 2**32 - 1
    )


def verify(options: common.Options) -> int:
    """Run our corner and random cases on your own dot unit or converter."""
    count, seed = _count_and_seed(options)
    subject = Subject(options.sources, read_port_map(options.ports), options.sim, seed, options.any_nan)
    saturate = arguments.named_mode("--saturate", options.saturate or "finite", Saturate)
    if subject.port_map.unit == "dot":
        a = FORMATS[options.a_format or "e4m3"]
        b, c = (FORMATS[options.b_format or a.name], FORMATS[options.c_format or ("int32" if a.is_integer else "fp32")])
        verdict = verify_dot(subject, Product.of(options.profile, a, b, c, bool(options.saturate and saturate)), count)
    else:
        how = Conversion(FORMATS[options.to], arguments.named_mode("--rounding", options.rounding, Rounding), saturate)
        verdict = verify_converter(subject, how, count)
    if options.json:
        common.report(options, dataclasses.asdict(verdict))
    else:
        common.report(
            options,
            {
                "cases": verdict.cases,
                "mismatches": verdict.mismatches,
                "matches": ", ".join(verdict.matches) or "no known rule",
            },
        )
        if verdict.mismatches:
            print("\nThe smallest failing input found (all else is +0):", *verdict.smallest_failure, sep="\n  ")
    return int(verdict.mismatches > 0)


def vectors(options: common.Options) -> None:
    """Export cases as $readmemh files, with the unit and a self-checking Verilog bench."""
    [config], (count, seed) = builds.configs([options.unit], options), _count_and_seed(options)
    assert isinstance(config, DotConfig | ConvertConfig)
    check_folder(options.output)
    design = design_of(config)
    write_folder(options.output, {f"{design.top}.v": design.text} | vector_files(config, design, count, seed))
    folder = shlex.quote(str(options.output))
    print(f"cd {folder} && iverilog -o bench {design.top}.v {design.top}_bench.v && vvp bench")
