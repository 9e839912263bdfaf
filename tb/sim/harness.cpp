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
    stream.total = total;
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

void save(const Port& port) {
    std::ofstream file(port.name + ".bin", std::ios::binary);
    file.write(reinterpret_cast<const char*>(port.values.data()), port.values.size());
    if (!file.flush()) fail("cannot write the values of " + port.name);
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
    size_t patience = 0, total = 0;
    std::ifstream job("job.txt");
    for (std::string keyword, name, other; job >> keyword;) {
        if (keyword == "patience") job >> patience;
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

    top.rst = 1;
    for (int level : {0, 1}) {
        top.clk = level;
        top.eval();
    }
    top.rst = 0;

    size_t cycles = 0, last_transfer = 0;
    auto reported = std::chrono::steady_clock::now();
    for (; sink.done < sink.total; cycles++) {
        for (Stream& source : sources) {
            bool offered = source.done < source.total;
            for (Port* port : source.payload) offered = offered && port->drive(source.done);
            *source.valid = offered;
        }
        top.clk = 0;
        top.eval();
        for (Stream& source : sources)
            if (source.fires()) source.done++, last_transfer = cycles;
        if (sink.fires()) {
            for (Port* port : sink.payload) port->values.insert(port->values.end(), port->pins, port->pins + port->bytes);
            sink.done++, last_transfer = cycles;
        }
        top.clk = 1;
        top.eval();

        if (cycles - last_transfer > patience) fail("the unit hangs at cycle " + std::to_string(last_transfer));
        if (cycles % 4096 == 0 && std::chrono::steady_clock::now() - reported > std::chrono::milliseconds(250)) {
            reported = std::chrono::steady_clock::now();
            std::printf("progress %zu\n", sink.done);
            std::fflush(stdout);
        }
    }
    top.final();
#if VM_COVERAGE
    context.coveragep()->write();
#endif
    for (Port* port : sink.payload) save(*port);
    std::printf("cycles %zu\n", cycles);
}
