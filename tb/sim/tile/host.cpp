// Drives the tile with no Python in the loop: a host that offers one request a cycle, and global memory.
// Arguments: the order and outcome pipes, the patience, whether to trace, the start and the end of the watched
// addresses, the chance of a stall in 256ths, a seed, and then the memory's. See protocol.py.
#include <utility>

#include "../waves.h"
#include "Vtop.h"
#include "axi_memory.h"
#include "tie_off.h"
#include "verilated.h"

namespace {

using Words = std::vector<uint32_t>;
enum Kind : uint32_t { INSTRUCTION, WRITE, READ };
struct Request { uint32_t kind, word, mask, rs1, rd, rs2[4]; };
struct Order { uint32_t requests, answers, cycles, reset, most; };

class Host {
  public:
    Vtop& top;
    Memory memory;
    uint64_t patience;
    bool traces;
    uint32_t watched_start, watched_end;
    TracedClock clock{top};

    void reset() {
        memory.reset();
        memory.drive(top, now);
        top.i_valid = top.s_axil_awvalid = top.s_axil_wvalid = top.s_axil_arvalid = 0;
        top.s_axil_awprot = top.s_axil_arprot = 0;
        tie_off(top);
        top.rst = 1;
        clock.fall(), clock.rise();
        top.rst = 0;
        settled = handshakes();
    }

    Words serve(const Order& order, const std::vector<Request>& requests) {
        Words answers, transfers, changes, fetches;
        size_t done = 0;
        uint32_t cycles = 0;
        bool offered = false;
        uint64_t last_transfer = clock.cycle;
        for (; done < requests.size() || count(answers, 5) < order.answers || (top.busy && cycles < order.cycles); cycles++) {
            if (!offered && done < requests.size() && !pauses[0].next()) offer(requests[done]), offered = true;
            top.o_ready = pauses[1].ready(top.o_valid);
            top.s_axil_bready = top.s_axil_rready = pauses[2].ready(top.s_axil_bvalid || top.s_axil_rvalid);
            memory.drive(top, now);
            clock.fall();
            uint32_t cycle = clock.cycle;
            if (handshakes() != settled) fail("an output follows an input within cycle " + std::to_string(cycle));

            bool answered = top.o_valid && top.o_ready, issued = top.i_valid && top.i_ready;
            bool written = top.s_axil_bvalid && top.s_axil_bready, read = top.s_axil_rvalid && top.s_axil_rready;
            bool aw = top.s_axil_awready, w = top.s_axil_wready, ar = top.s_axil_arready;
            if (answered) answers.insert(answers.end(), top.o_data.data(), top.o_data.data() + 4), answers.push_back(cycle);
            if (written) transfers.insert(transfers.end(), {!top.s_axil_bresp, 0, cycle});
            if (read) transfers.insert(transfers.end(), {!top.s_axil_rresp, top.s_axil_rdata, cycle});
            if (issued || written || read) done++, offered = false;
            if (memory.sample(top, top, now) || answered || issued || written || read) last_transfer = clock.cycle;
            clock.rise();
            now++;
            settled = handshakes();

            top.i_valid &= !issued;
            top.s_axil_awvalid &= !aw, top.s_axil_wvalid &= !w, top.s_axil_arvalid &= !ar;
            if (traces && top.activity != activity) changes.insert(changes.end(), {cycles, activity = top.activity});
            uint32_t address = top.m_axi_arvalid && top.m_axi_araddr >= watched_start && top.m_axi_araddr < watched_end ? top.m_axi_araddr : 0;
            if (std::exchange(asked, address) != address && address) fetches.insert(fetches.end(), {cycles, address});
            if (clock.cycle - last_transfer > patience) fail("the tile hangs at cycle " + std::to_string(last_transfer));
            if (order.most && cycles >= order.most) fail("the tile takes more than " + std::to_string(order.most) + " cycles");
        }
        Words outcome = {cycles, uint32_t(clock.cycle), top.irq, top.busy, count(answers, 5), count(transfers, 3), count(changes, 2), count(fetches, 2)};
        for (const Words* part : {&answers, &transfers, &changes, &fetches}) outcome.insert(outcome.end(), part->begin(), part->end());
        return outcome;
    }

    uint64_t now = 0;
    uint32_t activity = 0, asked = 0, settled = 0;
    Pauses pauses[3] = {};

  private:
    uint32_t handshakes() const {
        uint32_t bits = 0;
        for (bool bit : {top.i_ready, top.o_valid, top.m_axi_arvalid, top.m_axi_rready, top.m_axi_awvalid, top.m_axi_wvalid,
                         top.m_axi_bready, top.s_axil_awready, top.s_axil_wready, top.s_axil_bvalid, top.s_axil_arready,
                         top.s_axil_rvalid, top.irq, top.busy})
            bits = bits << 1 | bit;
        return bits;
    }

    static uint32_t count(const Words& words, size_t each) { return words.size() / each; }

    void offer(const Request& request) {
        if (request.kind == INSTRUCTION) {
            top.i_word = request.word, top.i_mask = request.mask & 0xF, top.i_rs1 = request.rs1, top.i_rd = request.rd;
            std::memcpy(top.i_rs2.data(), request.rs2, sizeof request.rs2);
            top.i_valid = 1;
        } else if (request.kind == WRITE) {
            top.s_axil_awaddr = request.word, top.s_axil_wdata = request.rs1, top.s_axil_wstrb = request.mask & 0xF;
            top.s_axil_awvalid = top.s_axil_wvalid = 1;
        } else {
            top.s_axil_araddr = request.word;
            top.s_axil_arvalid = 1;
        }
    }
};

}  // namespace

int main(int argc, char** argv) {
    VerilatedContext context;
    context.commandArgs(argc, argv);
    Vtop top(&context);
    Arguments arguments{argv + 1};
    std::FILE* orders = fdopen(arguments.number(), "rb");
    std::FILE* outcomes = fdopen(arguments.number(), "wb");
    if (!orders || !outcomes) fail("cannot open the pipes");
    uint64_t patience = arguments.number();
    bool traces = arguments.number();
    uint32_t watched_start = arguments.number(), watched_end = arguments.number();
    Pauses::usual = arguments.number();
    Pauses::random.seed(arguments.number() + 1);
    Host host{top, Memory(arguments), patience, traces, watched_start, watched_end};
    host.reset();

    for (Order order; std::fread(&order, sizeof order, 1, orders) == 1;) {
        std::vector<Request> requests(order.requests);
        if (std::fread(requests.data(), sizeof(Request), order.requests, orders) != order.requests) break;
        if (order.reset) host.reset();
        Words outcome = host.serve(order, requests);
        std::fwrite(outcome.data(), sizeof(uint32_t), outcome.size(), outcomes);
        std::fflush(outcomes);
    }
    top.final();
#if VM_COVERAGE
    context.coveragep()->write();
#endif
}
