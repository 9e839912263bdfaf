// Applies a file of inputs, a row a cycle, and writes a row of outputs for each.
// Arguments: the two files, and how many of the ports in ports.h are inputs. The first of them is the clock.
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <vector>

#include "Vtop.h"
#include "verilated.h"

int main(int argc, char** argv) {
    VerilatedContext context;
    context.commandArgs(argc, argv);
    Vtop top(&context);
    struct Port { void* pins; size_t storage, bytes; };
    std::vector<Port> ports;
#define PORT(name, bytes) ports.push_back({&top.name, sizeof top.name, bytes});
#include "ports.h"
    std::FILE *given = std::fopen(argv[1], "rb"), *seen = std::fopen(argv[2], "wb");
    size_t inputs = std::atoi(argv[3]);
    if (!given || !seen) return 1;
    for (size_t n = 0; n < inputs; n++) std::memset(ports[n].pins, 0, ports[n].storage);
    for (;;) {
        for (size_t n = 1; n < inputs; n++)
            if (!std::fread(ports[n].pins, ports[n].bytes, 1, given)) return std::fclose(seen);
        top.clk = 0;
        top.eval();
        for (size_t n = inputs; n < ports.size(); n++) std::fwrite(ports[n].pins, ports[n].bytes, 1, seen);
        top.clk = 1;
        top.eval();
    }
}
