// Clocks a real core and the tile until the program ends, and serves their memory. machine.py starts it.
// It prints a line for each thing that Python needs to know: a word, and then numbers.
#include <algorithm>
#include <optional>

#include "../tile/axi_memory.h"
#include "../tile/tie_off.h"
#include "Vbench.h"
#include "Vtop.h"
#include "verilated.h"

namespace {

using Words = std::vector<uint32_t>;
constexpr uint32_t PAGE = 4096, OFFSETS = 0xFF'FFFF;
constexpr uint64_t HEARTBEAT = 1 << 14;
constexpr uint64_t AFTER_FAULT = 1 << 15;  // Time for a copy that was issued before a fault to fail as well.
enum class End { TRAP, MISSING, REFUSED, FAULT, LIMIT, STALLED, STILL_BUSY };

Words words(Arguments& arguments) {
    Words result(arguments.number());
    for (uint32_t& word : result) word = arguments.number();
    return result;
}

// In the order of the command line. Registers are named by their offsets in s_axil.
struct Task {
    Arguments& from;
    uint64_t limit = from.number(), patience = from.number();
    bool traces = from.number();
    uint32_t boot_address = from.number();
    Words boot = words(from);
    uint32_t first_register = from.number(), fault = from.number();
    Words issuing = words(from), readings = words(from);
};

struct Ending {
    End why;
    uint32_t pc, address;
};

class Machine {
  public:
    Machine(Vbench& bench, Vtop& tile, const Task& task, Memory& memory)
        : bench(bench), tile(tile), task(task), memory(memory) {}

    void reset() {
        memory.reset();
        tie_off(tile);
        bench.rst = tile.rst = 1;
        for (int n = 0; n < 4; n++) settle(), edge();
        bench.rst = tile.rst = 0;
    }

    void run() {
        while (!ending) step();
        std::printf("cpu %llu %u %u %u\n", (unsigned long long)instructions, cause, a0, a7);
        if (ending->why != End::STALLED) finish();
        std::printf("end %d %u %u\n", int(ending->why), ending->pc, ending->address);
    }

  private:
    Vbench& bench;
    Vtop& tile;
    const Task& task;
    Memory& memory;
    std::optional<Ending> ending;
    Words issuers;  // The pc of each access that the tile counts as an instruction.
    std::optional<uint32_t> own_read;  // While this program reads a register, the CPU's next access waits.
    bool own_address_taken = false, is_open = false, was_interrupting = false, has_faulted = false;
    uint64_t now = 0, instructions = 0, last_step = 0, last_transfer = 0;
    uint32_t activity = 0, cause = 0, a0 = 0, a7 = 0;

    bool is_writing() const { return bench.tile_s_axil_awvalid; }

    void end(End why, uint32_t pc, uint32_t address) {
        if (!ending) ending = {why, pc, address};
    }

    bool is_stuck() const {
        uint64_t longest_wait = std::max(task.limit, task.patience);  // A tile that works for ever must end too.
        return now - std::max(last_step, last_transfer) > task.patience || now - last_step > longest_wait;
    }

    // The line irq may also mean that a job is done. A write could clear a fault, so that is looked for before each.
    void step() {
        bool looks = tile.irq && !is_open && (!was_interrupting || is_writing());
        was_interrupting = tile.irq && (was_interrupting || looks);
        has_faulted = looks && read(task.fault);
        if (has_faulted) end(End::FAULT, bench.pc, 0);
        else cycle();
    }

    // Lets the CPU's last access and the tile's work end, and then reads the registers.
    void finish() {
        while (bench.data_valid && !bench.ram_valid && !has_faulted && !is_stuck()) step();
        if (is_stuck()) return void(ending = {End::STALLED, bench.access_pc, bench.ram_address});
        bench.rst = 1;
        last_step = now;
        bool exits = ending->why == End::TRAP && !has_faulted;
        while (tile.busy && !is_stuck() && (exits || now - last_step < AFTER_FAULT)) cycle();
        if (tile.busy && exits) ending->why = End::STILL_BUSY;
        for (uint32_t offset : task.readings) std::printf("read %u\n", read(offset));
        if (read(task.fault))
            for (uint32_t pc : issuers) std::printf("issuer %u\n", pc);
    }

    uint32_t read(uint32_t offset) {
        own_read = offset, own_address_taken = false;
        for (uint64_t start = now; !tile.s_axil_rvalid; cycle())
            if (now - start > task.patience) fail("the tile does not answer a read of its registers");
        uint32_t value = tile.s_axil_rdata;
        cycle();
        own_read.reset();
        return value;
    }

    // As under the emulator, the CPU has the whole of every page that a segment touches.
    uint32_t* word_at(uint32_t address) const {
        if (!memory.touches(address / PAGE * PAGE, PAGE)) return nullptr;
        return reinterpret_cast<uint32_t*>(memory.bytes) + address / 4;
    }

    // Cores fetch ahead, so a fetch of nothing is no error. It gives 0, which is an illegal instruction.
    uint32_t fetch(uint32_t address) const {
        uint32_t index = (address - task.boot_address) / 4, *word = word_at(address);
        return index < task.boot.size() ? task.boot[index] : word ? *word : 0;
    }

    // No output of the tile, and no address of the CPU, depends on an input in the same cycle. So one pass will do.
    void settle() {
#define TILE_INPUT(name)
#define TILE_OUTPUT(name) bench.tile_##name = tile.name;
#include "joints.h"
        if (own_read) {
            bench.tile_s_axil_awready = bench.tile_s_axil_wready = 0;
            bench.tile_s_axil_arready = bench.tile_s_axil_rvalid = 0;
        }
        memory.drive(bench, now);
        bench.fetch_word = fetch(bench.fetch_address);
        if (uint32_t* word = bench.ram_valid ? word_at(bench.ram_address) : nullptr) bench.ram_rdata = *word;
        bench.clk = 0;
        bench.eval();
#undef TILE_INPUT
#undef TILE_OUTPUT
#define TILE_INPUT(name) tile.name = bench.tile_##name;
#define TILE_OUTPUT(name)
#include "joints.h"
        if (own_read || bench.rst) tile.s_axil_awvalid = tile.s_axil_wvalid = tile.s_axil_arvalid = 0;
        if (own_read) tile.s_axil_arvalid = !own_address_taken, tile.s_axil_araddr = *own_read;
        tile.clk = 0;
        tile.eval();
    }

    void edge() {
        bench.clk = tile.clk = 1;
        bench.eval();
        tile.eval();
    }

    void cycle() {
        settle();
        if (memory.sample(bench, tile, now)) last_transfer = now;
        if (own_read) own_address_taken |= tile.s_axil_arready;
        else watch_the_bus();
        if (!ending) serve_the_cpu();
        edge();
        if (task.traces && tile.activity != activity)
            std::printf("activity %llu %u\n", (unsigned long long)now, activity = tile.activity);
        if (++now % HEARTBEAT == 0) std::printf("alive %llu\n", (unsigned long long)now), std::fflush(stdout);
    }

    void watch_the_bus() {
        bool begins = !is_open && (tile.s_axil_awvalid || tile.s_axil_arvalid);
        uint32_t offset = bench.ram_address & OFFSETS;
        if (begins && (offset < task.first_register || std::count(task.issuing.begin(), task.issuing.end(), offset)))
            issuers.push_back(bench.access_pc);
        is_open = (is_open || begins) && !tile.s_axil_bvalid && !tile.s_axil_rvalid;
        // A store that is refused after the program's exit call came before it all the same.
        if (bench.refused && (!ending || ending->why == End::TRAP))
            ending = {End::REFUSED, bench.access_pc, bench.ram_address};
    }

    void serve_the_cpu() {
        if (bench.ram_valid) {
            auto bytes = reinterpret_cast<unsigned char*>(word_at(bench.ram_address));
            if (!bytes) return end(End::MISSING, bench.access_pc, bench.ram_address);
            for (int n = 0; n < 4; n++)
                if (bench.ram_strobes >> n & 1) bytes[n] = bench.ram_wdata >> 8 * n;
        }
        if (bench.steps) instructions++, last_step = now;
        if (bench.trapped) {
            cause = bench.trap_cause, a0 = bench.a0, a7 = bench.a7;
            end(End::TRAP, bench.pc, bench.trap_address);
        }
        if (instructions > task.limit + task.boot.size()) end(End::LIMIT, bench.pc, 0);
        if (is_stuck() && bench.data_valid) end(End::STALLED, bench.access_pc, bench.ram_address);
        if (is_stuck()) end(End::STALLED, bench.pc, 0);
    }
};

}  // namespace

int main(int argc, char** argv) {
    VerilatedContext context;
    context.commandArgs(argc, argv);
    Vtop tile(&context, "tile");
    Vbench bench(&context, "bench");
    Arguments arguments{argv + 1};
    Task task{arguments};
    Memory memory(arguments);
    Machine machine(bench, tile, task, memory);
    machine.reset();
    machine.run();
    bench.final();
    tile.final();
}
