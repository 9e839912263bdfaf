// The least that a simulation can cost: the clock of an idle tile, and nothing else.
#include <cstdlib>

#include "Vtop.h"
#include "verilated.h"

int main(int, char** argv) {
    VerilatedContext context;
    Vtop top(&context);
    for (long cycle = 0, cycles = std::atol(argv[1]); cycle < cycles; cycle++) {
        top.rst = cycle == 0;
        for (int level : {0, 1}) top.clk = level, top.eval();
    }
}
