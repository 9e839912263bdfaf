"""`bwgmma compile` and `bwgmma run`."""

from pathlib import Path
from typing import Any

import numpy as np

from bwgmma import arguments
from bwgmma.cli import builds, common, memories
from bwgmma.files.outputs import Outputs
from bwgmma.files.trace import trace_of
from bwgmma.runner.compiler import compile_kernel
from bwgmma.runner.run import BACKENDS, CPUS, DEFAULT_LIMIT, EMULATOR, backend_beside, run_kernel

WORDS_A_LINE = 8


def register(commands: Any) -> None:
    parser = common.add_command(commands, "compile", compile_sources)
    parser.add_argument("sources", type=Path, nargs="+", metavar="SOURCE")
    parser.add_argument("-o", "--output", type=Path, required=True, metavar="KERNEL.elf")
    parser.add_argument("-D", dest="defines", action="append", default=[], metavar="NAME=VALUE")

    parser = common.add_command(commands, "run", run)
    parser.add_argument("kernel", type=Path, metavar="KERNEL.elf")
    parser.add_argument("--cpu", choices=CPUS, default=EMULATOR, help="the others are RTL (default: %(default)s)")
    parser.add_argument("--backend", choices=BACKENDS, help="for the tile (default: model; verilator with an RTL CPU)")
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
    memories.add_options(parser)
    common.add_trace(parser)
    common.add_json(parser)
    builds.add_options(parser, "tile")


def compile_sources(options: common.Options) -> None:
    """Compile C for RV32IM. Sources can include "bwgmma.h"; `main` runs as warp 0."""
    compile_kernel(options.sources, options.output, options.defines)


def run(options: common.Options) -> int:
    """Run an RV32IM program beside the tile, and exit with its status."""
    options.backend = backend_beside(options.cpu, options.backend)
    targets = dict.fromkeys(tuple(each.partition("=")[::2]) for each in options.dump)
    outputs = Outputs([options.kernel])
    saved = {f"{name}={location}": name for name, location in targets if location}
    for key, name in saved.items():
        outputs.add_array(key, key.partition("=")[2], default_name=name)
    common.add_trace_to(outputs, options)
    outputs.check()
    limit = arguments.integer("--limit", options.limit, 1, 2**63)
    result = run_kernel(
        options.kernel,
        backend=options.backend,
        tile=builds.tile(options),
        dump=[name for name, _ in targets],
        limit=limit,
        trace=bool(options.trace),
        cpu=options.cpu,
        memory=options.memory,
        latency=options.latency,
    )
    trace = {"the trace": trace_of(result.activity, result.counters["cycles"])} if options.trace else {}
    outputs.write({key: np.frombuffer(result.dumps[name], np.uint8) for key, name in saved.items()} | trace)
    printed = {
        name: np.frombuffer(data + bytes(-len(data) % 4), "<u4").tolist()
        for name, data in result.dumps.items()
        if (name, "") in targets
    }
    facts = {
        "status": result.status,
        "backend": options.backend,
        "cpu": options.cpu,
        "cpu_instructions": result.cpu_instructions,
        **result.counters,
    }
    common.report(options, facts | ({"dumps": printed} if options.json else {}))
    for name, words in ({} if options.json else printed).items():
        print(f"\n{name}:")
        for first in range(0, len(words), WORDS_A_LINE):
            print(f"{4 * first:6x}  " + " ".join(f"{word:08x}" for word in words[first : first + WORDS_A_LINE]))
    return result.status % 256 or int(bool(result.status))  # A multiple of 256 must not pass for success.
