// Drives the tile with no Python in the loop: a host that offers one request a cycle, and global memory.
// Arguments: the order and outcome pipes, the memory's file, its latency, the patience, whether to trace, the
// chance of a stall in 256ths, a seed, and the start and end of each range of memory. See protocol.py.
#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <random>
#include <string>
#include <vector>

#include "Vtop.h"
#include "verilated.h"

namespace {

using Words = std::vector<uint32_t>;
constexpr uint32_t BEAT = 16, DECERR = 3;
enum Kind : uint32_t { INSTRUCTION, WRITE, READ };
struct Request { uint32_t kind, word, mask, rs1, rd, rs2[4]; };
struct Order { uint32_t requests, answers, cycles, reset; };

[[noreturn]] void fail(const std::string& why) {
    std::printf("error: %s\n", why.c_str());
    std::exit(1);
}

// Stalls come in spells, so that queues both fill and drain.
struct Pauses {
    static inline std::minstd_rand random;
    static inline uint32_t usual = 0;
    uint32_t chance = 0;
    bool awaits_offer = false;

    bool next() {
        if (!usual) return false;
        if (random() % 32 == 0) chance = random() % 8 == 0 ? 240 : random() % 2 * usual;
        return random() % 256 < chance;
    }

    // Some stalls last until there is an offer, which hangs a valid that waits for ready.
    bool ready(bool offered) {
        bool paused = awaits_offer || next();
        awaits_offer = paused && !offered && (awaits_offer || random() % 64 == 0);
        return !paused;
    }
};

// One read beat and one write beat a cycle.
class Memory {
  public:
    unsigned char* bytes;
    std::vector<std::pair<uint32_t, uint32_t>> ranges;
    uint64_t latency;

    void reset() {
        reads.clear(), writes.clear(), responses.clear();
        r_offered = b_offered = false;
    }

    void drive(Vtop& top, uint64_t now) {
        top.m_axi_arready = pauses[0].ready(top.m_axi_arvalid);
        top.m_axi_awready = pauses[1].ready(top.m_axi_awvalid && top.m_axi_wvalid);
        top.m_axi_wready = !writes.empty() && pauses[2].ready(top.m_axi_wvalid);
        top.m_axi_rid = top.m_axi_bid = 0;
        if (!r_offered && !reads.empty() && reads.front().due <= now && !pauses[3].next()) {
            const Burst& burst = reads.front();
            r_offered = true;
            top.m_axi_rresp = holds(burst.address) ? 0 : DECERR;
            top.m_axi_rlast = burst.beats == 1;
            std::memset(top.m_axi_rdata.data(), 0, BEAT);
            if (holds(burst.address)) std::memcpy(top.m_axi_rdata.data(), bytes + burst.address, BEAT);
        }
        if (!b_offered && !responses.empty() && responses.front().due <= now && !pauses[4].next()) {
            b_offered = true;
            top.m_axi_bresp = responses.front().failed ? DECERR : 0;
        }
        top.m_axi_rvalid = r_offered;
        top.m_axi_bvalid = b_offered;
    }

    // Whether any transfer happened.
    bool sample(Vtop& top, uint64_t now) {
        bool r = r_offered && top.m_axi_rready, b = b_offered && top.m_axi_bready;
        bool w = top.m_axi_wvalid && top.m_axi_wready;
        if (r) {
            r_offered = false;
            if (reads.front().advance()) reads.pop_front();
        }
        if (b) b_offered = false, responses.pop_front();
        if (w) write_beat(top, now);
        if (top.m_axi_arvalid && top.m_axi_arready)
            reads.push_back(burst(top.m_axi_araddr, top.m_axi_arlen, top.m_axi_arsize, now));
        if (top.m_axi_awvalid && top.m_axi_awready)
            writes.push_back(burst(top.m_axi_awaddr, top.m_axi_awlen, top.m_axi_awsize, now));
        return r || b || w;
    }

  private:
    struct Burst {
        uint32_t address, beats;
        uint64_t due;
        bool failed = false;

        bool advance() { return address += BEAT, --beats == 0; }
    };
    std::deque<Burst> reads, writes, responses;
    bool r_offered = false, b_offered = false;
    Pauses pauses[5];

    bool holds(uint32_t address) const {
        for (auto [start, end] : ranges)
            if (address >= start && address < end) return true;
        return false;
    }

    Burst burst(uint32_t address, uint32_t length, uint32_t size, uint64_t now) const {
        if (address % BEAT || 1u << size != BEAT || address % 4096 + (length + 1) * BEAT > 4096)
            fail("an illegal burst at address " + std::to_string(address));
        return {address, length + 1, now + latency};
    }

    void write_beat(Vtop& top, uint64_t now) {
        Burst& burst = writes.front();
        if (top.m_axi_wlast != (burst.beats == 1) || top.m_axi_wstrb != 0xFFFF) fail("a wrong wlast or wstrb");
        if (holds(burst.address)) std::memcpy(bytes + burst.address, top.m_axi_wdata.data(), BEAT);
        else burst.failed = true;
        if (burst.advance()) {
            burst.due = now + latency;
            responses.push_back(burst);
            writes.pop_front();
        }
    }
};

class Host {
  public:
    Vtop& top;
    Memory memory;
    uint64_t patience;
    bool traces;

    void reset() {
        memory.reset();
        memory.drive(top, now);
        top.i_valid = top.s_axil_awvalid = top.s_axil_wvalid = top.s_axil_arvalid = 0;
        top.s_axil_awprot = top.s_axil_arprot = 0;
        top.rst = 1;
        for (int level : {0, 1}) top.clk = level, top.eval();
        top.rst = 0;
    }

    Words serve(const Order& order, const std::vector<Request>& requests) {
        Words answers, transfers, changes;
        size_t done = 0;
        uint32_t cycles = 0;
        bool offered = false;
        uint64_t last_transfer = now;
        for (; done < requests.size() || answers.size() / 4 < order.answers || (top.busy && cycles < order.cycles); cycles++) {
            if (!offered && done < requests.size() && !pauses[0].next()) offer(requests[done]), offered = true;
            top.o_ready = pauses[1].ready(top.o_valid);
            top.s_axil_bready = top.s_axil_rready = pauses[2].ready(top.s_axil_bvalid || top.s_axil_rvalid);
            memory.drive(top, now);
            top.clk = 0;
            top.eval();

            bool answered = top.o_valid && top.o_ready, issued = top.i_valid && top.i_ready;
            bool written = top.s_axil_bvalid && top.s_axil_bready, read = top.s_axil_rvalid && top.s_axil_rready;
            bool aw = top.s_axil_awready, w = top.s_axil_wready, ar = top.s_axil_arready;
            if (answered) answers.insert(answers.end(), top.o_data.data(), top.o_data.data() + 4);
            if (written) transfers.insert(transfers.end(), {!top.s_axil_bresp, 0});
            if (read) transfers.insert(transfers.end(), {!top.s_axil_rresp, top.s_axil_rdata});
            if (issued || written || read) done++, offered = false;
            if (memory.sample(top, now) || answered || issued || written || read) last_transfer = now;
            top.clk = 1;
            top.eval();

            top.i_valid &= !issued;
            top.s_axil_awvalid &= !aw, top.s_axil_wvalid &= !w, top.s_axil_arvalid &= !ar;
            if (traces && top.activity != activity) changes.insert(changes.end(), {cycles, activity = top.activity});
            if (++now - last_transfer > patience) fail("the tile hangs at cycle " + std::to_string(last_transfer));
        }
        Words outcome = {cycles, top.irq, top.busy, count(answers, 4), count(transfers, 2), count(changes, 2)};
        for (const Words* part : {&answers, &transfers, &changes}) outcome.insert(outcome.end(), part->begin(), part->end());
        return outcome;
    }

    uint64_t now = 0;
    uint32_t activity = 0;
    Pauses pauses[3] = {};

  private:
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
    auto number = [&](int n) { return std::strtoul(argv[n], nullptr, 0); };
    std::FILE *orders = fdopen(number(1), "rb"), *outcomes = fdopen(number(2), "wb");
    int file = open(argv[3], O_RDWR);
    void* bytes = mmap(nullptr, lseek(file, 0, SEEK_END), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    if (!orders || !outcomes || bytes == MAP_FAILED) fail("cannot open the pipes or the memory");

    Host host{top, {}, number(5), number(6) != 0};
    host.memory.bytes = static_cast<unsigned char*>(bytes);
    host.memory.latency = number(4);
    Pauses::usual = number(7);
    Pauses::random.seed(number(8) + 1);
    for (int n = 9; n + 1 < argc && argv[n][0] != '+'; n += 2) host.memory.ranges.emplace_back(number(n), number(n + 1));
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
