// A clock for the C++ main programs, with cocotb's timing. In a build with tracing it writes dump.vcd.
// The rising edge of cycle n is at 10 n + 5 ns, and cycle 0 is the first reset.
#pragma once
#include <cstdlib>

#include "Vtop.h"
#if VM_TRACE
#include "verilated_vcd_c.h"
#endif

class TracedClock {
  public:
    explicit TracedClock(Vtop& top) : top(top) {
#if VM_TRACE
        top.contextp()->traceEverOn(true);
        top.trace(waves = new VerilatedVcdC, 99);
        waves->open("dump.vcd");
        std::atexit([] { waves->close(); });  // A failure exits from anywhere.
#endif
    }

    void fall() { set(0); }
    void rise() { set(1), cycle++; }

    uint64_t cycle = 0;

  private:
    void set(bool level) {
        top.clk = level;
        top.eval();
#if VM_TRACE
        waves->dump(10'000 * cycle + 5'000 * level);  // In picoseconds.
#endif
    }

    Vtop& top;
#if VM_TRACE
    static inline VerilatedVcdC* waves;
#endif
};
