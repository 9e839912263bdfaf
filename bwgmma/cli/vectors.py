"""`bwgmma vectors`."""

from pathlib import Path
from typing import Any, get_args

from bwgmma import arguments
from bwgmma.cli import builds, common
from bwgmma.files.atomic import check_folder, write_folder
from bwgmma.tb.designs import design_of
from bwgmma.tb.verify.exported_cases import ExportedConfig
from bwgmma.tb.verify.vectors import run_command, vector_files

MAX_CASES = 1_000_000


def register(commands: Any) -> None:
    parser = common.add_command(commands, "vectors", vectors)
    parser.add_argument("unit", choices=[config.unit for config in get_args(ExportedConfig)])
    parser.add_argument("-o", "--output", type=Path, required=True, metavar="DIR", help="made if it is missing")
    add_case_options(parser)
    builds.add_options(parser)


def add_case_options(parser: common.Parser) -> None:
    parser.add_argument("--cases", type=int, default=2000, metavar="N", help="random cases (default: %(default)s)")
    parser.add_argument("--seed", type=int, default=1, help="default: %(default)s")


def count_and_seed(options: common.Options) -> tuple[int, int]:
    count = arguments.integer("--cases", options.cases, 1, MAX_CASES)
    return count, arguments.integer("--seed", options.seed, 0, 2**32 - 1)


def vectors(options: common.Options) -> None:
    """Export cases as $readmemh files, with the unit and a self-checking Verilog testbench."""
    [config], (count, seed) = builds.configs([options.unit], options), count_and_seed(options)
    assert isinstance(config, ExportedConfig)
    check_folder(options.output)
    design = design_of(config)
    write_folder(options.output, {f"{design.top}.v": design.text} | vector_files(config, design, count, seed))
    print(run_command(options.output, design.top))
