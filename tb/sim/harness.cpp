// Plays the job in the current folder (see job.py) at full rate, with no Python in the loop.
// ports.h lists the design's ports as PORT(name, bytes).
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <fstream>
#include <string>
#include <vector>

#include "Vtop.h"
#include "verilated.h"
#include "waves.h"

namespace {

struct Port {
    std::string name;
    unsigned char* pins;
    size_t storage, bytes;
    std::vector<unsigned char> values = {};
    const Port* feedback = nullptr;

    size_t count() const { return values.size() / bytes; }

    // False while the value has yet to come back from the output.
    bool drive(size_t transfer) {
        const Port* from = this;
        if (feedback && transfer >= count()) {
            from = feedback;
            transfer -= count();
            if (transfer >= from->count()) return false;
        }
        std::memcpy(pins, &from->values[transfer % from->count() * bytes], bytes);
        return true;
    }
};

struct Stream {
    std::string name;
    size_t total = 0, done = 0;
    unsigned char *valid = nullptr, *ready = nullptr;
    std::vector<Port*> payload;

    bool fires() const { return *valid && (!ready || *ready); }
};

[[noreturn]] void fail(const std::string& why) {
    std::printf("error: %s\n", why.c_str());
    std::exit(1);
}

Port* find(std::vector<Port>& ports, const std::string& name) {
    for (Port& port : ports)
        if (port.name == name) return &port;
    return nullptr;
}

Stream stream_named(std::vector<Port>& ports, const std::string& name, size_t total) {
    Stream stream;
    stream.name = name, stream.total = total;
    for (Port& port : ports) {
        if (port.name == name + "_valid") stream.valid = port.pins;
        else if (port.name == name + "_ready") stream.ready = port.pins;
        else if (port.name.rfind(name + "_", 0) == 0) stream.payload.push_back(&port);
    }
    return stream;
}

void load(Port& port) {
    std::ifstream file(port.name + ".bin", std::ios::binary | std::ios::ate);
    if (!file) fail("cannot read the values of " + port.name);
    port.values.resize(file.tellg());
    file.seekg(0).read(reinterpret_cast<char*>(port.values.data()), port.values.size());
    std::memset(port.pins, 0, port.storage);
}

void save(const std::string& name, const void* values, size_t bytes) {
    std::ofstream file(name + ".bin", std::ios::binary);
    file.write(static_cast<const char*>(values), bytes);
    if (!file.flush()) fail("cannot write the values of " + name + ": " + std::strerror(errno));
}

[[noreturn]] void fail_at(uint64_t cycle, const std::string& why) { fail("at cycle " + std::to_string(cycle) + ", " + why); }

std::string low_ports(const std::vector<Stream>& sources) {
    std::string names;
    for (const Stream& source : sources)
        if (source.done < source.total && source.ready && !*source.ready) names += source.name + "_ready and ";
    return names + "o_valid";
}

}  // namespace

int main(int argc, char** argv) {
    VerilatedContext context;
    context.commandArgs(argc, argv);
    Vtop top(&context);
    std::vector<Port> ports;
#define PORT(name, bytes) ports.push_back({#name, reinterpret_cast<unsigned char*>(&top.name), sizeof top.name, bytes});
#include "ports.h"

    std::vector<Stream> sources;
    Stream sink;
    size_t patience = 0, quiet = 0, total = 0;
    std::ifstream job("job.txt");
    for (std::string keyword, name, other; job >> keyword;) {
        if (keyword == "patience") job >> patience;
        if (keyword == "quiet") job >> quiet;
        if (keyword == "feedback" && job >> name >> other) find(ports, name)->feedback = find(ports, other);
        if (keyword == "stream" && job >> name >> total)
            (name == "o" ? sink : sources.emplace_back()) = stream_named(ports, name, total);
    }
    for (Stream& source : sources) {
        *source.valid = 0;
        for (Port* port : source.payload) load(*port);
    }
    for (Port* port : sink.payload) port->values.reserve(sink.total * port->bytes);
    if (sink.ready) *sink.ready = 1;

    TracedClock clock(top);
    top.rst = 1;
    clock.fall(), clock.rise();
    top.rst = 0;

    std::vector<uint64_t> output_cycles;
    uint64_t last_transfer = 0;
    auto reported = std::chrono::steady_clock::now();
    while (sink.done < sink.total || quiet--) {
        for (Stream& source : sources) {
            bool offered = source.done < source.total;
            for (Port* port : source.payload) offered = offered && port->drive(source.done);
            *source.valid = offered;
        }
        clock.fall();
        uint64_t cycle = clock.cycle;
        for (Stream& source : sources)
            if (source.fires()) source.done++, last_transfer = cycle;
        if (sink.fires()) {
            for (Port* port : sink.payload) port->values.insert(port->values.end(), port->pins, port->pins + port->bytes);
            sink.done++, output_cycles.push_back(last_transfer = cycle);
        }
        clock.rise();

        if (sink.done > sink.total)
            fail_at(cycle, "broken handshake: o_valid gave more than the " + std::to_string(sink.total) + " outputs that were due");
        if (cycle - last_transfer > patience) fail_at(last_transfer, "the unit hangs with " + low_ports(sources) + " low");
        if (cycle % 4096 == 0 && std::chrono::steady_clock::now() - reported > std::chrono::milliseconds(250)) {
            reported = std::chrono::steady_clock::now();
            std::printf("progress %zu\n", sink.done);
            std::fflush(stdout);
        }
    }
    top.final();
#if VM_COVERAGE
    context.coveragep()->write();
#endif
    for (Port* port : sink.payload) save(port->name, port->values.data(), port->values.size());
    save("cycles", output_cycles.data(), output_cycles.size() * sizeof(uint64_t));
    std::printf("cycles %zu\n", sink.total ? size_t(output_cycles.back()) : 0);
}
