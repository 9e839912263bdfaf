"""`bwgmma compile` and `bwgmma run`."""

from pathlib import Path
from typing import Any

import numpy as np

from bwgmma import arguments, files
from bwgmma.cli import builds, common
from bwgmma.files.trace import write_trace
from bwgmma.runner.compiler import compile_kernel
from bwgmma.runner.run import DEFAULT_LIMIT, run_kernel
from bwgmma.simulator import BACKENDS

WORDS_A_LINE = 8


def register(commands: Any) -> None:
    parser = common.add_command(commands, "compile", compile_sources)
    parser.add_argument("sources", type=Path, nargs="+", metavar="SOURCE")
    parser.add_argument("-o", "--output", type=Path, required=True, metavar="KERNEL.elf")
    parser.add_argument("-D", dest="defines", action="append", default=[], metavar="NAME=VALUE")

    parser = common.add_command(commands, "run", run)
    parser.add_argument("kernel", type=Path, metavar="KERNEL.elf")
    parser.add_argument("--backend", choices=BACKENDS, default="model", help="for the tile (default: %(default)s)")
    parser.add_argument(
        "--dump",
        action="append",
        default=[],
        metavar="SYMBOL[=FILE]",
        help="print its words at the end, or write its bytes to a file",
    )
    parser.add_argument(
        "--limit", type=int, default=DEFAULT_LIMIT, metavar="N", help="CPU instructions (default: %(default)s)"
    )
    common.add_trace(parser)
    common.add_json(parser)
    builds.add_options(parser, "tile")


def compile_sources(options: common.Options) -> None:
    """Compile C for RV32IM. Sources can include "bwgmma.h"; `main` runs as warp 0."""
    compile_kernel(options.sources, options.output, options.defines)


def run(options: common.Options) -> int:
    """Run an RV32IM program beside the tile, and exit with its status."""
    targets = dict(each.partition("=")[::2] for each in options.dump)
    for location in filter(None, targets.values()):
        files.check_writable(location)
    limit = arguments.integer("--limit", options.limit, 1, 2**63)
    result = run_kernel(
        options.kernel,
        backend=options.backend,
        tile=builds.tile(options),
        dump=list(targets),
        limit=limit,
        trace=common.check_trace(options),
    )
    if options.trace:
        write_trace(options.trace, result.activity, result.counters["cycles"])
    printed = {}
    for name, data in result.dumps.items():
        if targets[name]:
            files.write(targets[name], np.frombuffer(data, np.uint8), name)
        else:
            printed[name] = np.frombuffer(data + bytes(-len(data) % 4), "<u4").tolist()
    facts = {
        "status": result.status,
        "backend": options.backend,
        "cpu_instructions": result.cpu_instructions,
        **result.counters,
    }
    common.report(options, facts | ({"dumps": printed} if options.json else {}))
    for name, words in ({} if options.json else printed).items():
        print(f"\n{name}:")
        for first in range(0, len(words), WORDS_A_LINE):
            print(f"{4 * first:6x}  " + " ".join(f"{word:08x}" for word in words[first : first + WORDS_A_LINE]))
    return result.status % 256 or int(bool(result.status))  # A multiple of 256 must not pass for success.
