"""The testbenches of `make sim` and `make sim-all`. Each compares every value that comes out of the RTL.

cocotb drives it with stalls and resets. On Verilator, a C++ loop adds many more cases at full rate.
"""

from bwgmma.tb.benches import convert, documented, products, real_input, softmax, tile, vector
from bwgmma.tb.benches.bench import Bench

BENCHES = {
    bench.name: bench
    for bench in (
        Bench("documented", documented.run),
        Bench("dot", products.run_dot),
        Bench("mma", products.run_mma),
        Bench("softmax", softmax.run),
        Bench("convert", convert.run),
        Bench("distilgpt2", real_input.run, simulators=("verilator",)),
        Bench("tile", tile.run),
        Bench("vector", vector.run),
    )
}
OF_THE_THREE_UNITS = ("documented", "dot", "mma", "softmax", "convert", "distilgpt2")
# With what would make the first `make sim-all` too slow. `make test-all` and `make coverage` run these.
LONG_BENCHES = BENCHES | {"documented": Bench("documented", documented.run_long), "tile": Bench("tile", tile.run_long)}
