"""The benches of `make sim`. Each drives the RTL through cocotb and compares every value that comes out."""

from bwgmma.tb.benches import convert, documented, products, real_input, softmax, tile
from bwgmma.tb.benches.bench import Bench

BENCHES = {
    bench.name: bench
    for bench in (
        Bench("tile", tile.run),
        Bench("documented", documented.run),
        Bench("dot", products.run_dot),
        Bench("mma", products.run_mma),
        Bench("softmax", softmax.run),
        Bench("convert", convert.run),
        Bench("distilgpt2", real_input.run, simulators=("verilator",)),
    )
}
