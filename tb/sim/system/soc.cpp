// Clocks a SoC and the tile until the SoC calls $finish. soc.py starts it, with the most cycles that this may take.
#include <cstdio>
#include <cstdlib>

#include "../tile/tie_off.h"
#include "Vbench.h"
#include "Vtop.h"
#include "verilated.h"

constexpr unsigned long long HEARTBEAT = 1 << 14;

int main(int argc, char** argv) {
    VerilatedContext context;
    Vbench soc(&context, "bench");  // Before the arguments, which would have all of its SDRAM start at random.
    context.commandArgs(argc, argv);
    Vtop tile(&context, "tile");
    unsigned long long limit = std::strtoull(argv[1], nullptr, 0), busy = 0;
    tie_off(tile);
    for (unsigned long long now = 0; !context.gotFinish(); now++) {
        if (now == limit) return std::printf("error: the program has not ended after %llu cycles\n", limit), 1;
        if (now % HEARTBEAT == 0) std::puts("alive"), std::fflush(stdout);
        // No output of the tile depends on an input in the same cycle, so one pass will do.
#define TILE_INPUT(name)
#define TILE_OUTPUT(name) soc.tile_##name = tile.name;
#include "joints.h"
        soc.clk = 0;
        soc.eval();
#undef TILE_INPUT
#undef TILE_OUTPUT
#define TILE_INPUT(name) tile.name = soc.tile_##name;
#define TILE_OUTPUT(name)
#include "joints.h"
        tile.rst = soc.tile_rst;
        tile.clk = 0;
        tile.eval();
        soc.clk = tile.clk = 1;
        soc.eval();
        tile.eval();
        if (tile.busy) busy++;
        else if (busy) std::printf("busy %llu\n", busy), busy = 0;
    }
    soc.final();
    tile.final();
}
