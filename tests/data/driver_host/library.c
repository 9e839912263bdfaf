/* The runtime as a library for Python, which answers the tile's registers and owns the memory. */
#include "bwgmma_runtime.c"

static uint32_t (*access_register)(uint32_t offset, uint32_t value, bool writes);
static uintptr_t memory;

uint32_t mock_read(uint32_t offset) { return access_register(offset, 0, false); }

void mock_write(uint32_t offset, uint32_t value) { access_register(offset, value, true); }

static uint32_t translate(const void *start) { return (uint32_t)((uintptr_t)start - memory); }

void connect_tile(void *start, uint32_t (*access)(uint32_t, uint32_t, bool)) {
    memory = (uintptr_t)start, access_register = access, bwgmma_hooks.translate = translate;
    bwgmma_stop();
    bwgmma_enable_interrupt(false);
}

#define FIELD(type, name) \
    type name##_of(const bwgmma_network *net) { return net->name; }
FIELD(const char *, reason)
FIELD(const float *, logits)
FIELD(uint32_t, vocabulary)
FIELD(uint32_t, token)
FIELD(uint32_t, is_end)

/* The runtime's own arithmetic, over arrays. */
void convert_all(const void *from, uint32_t from_type, void *to, uint32_t to_type, uint32_t count) {
    for (uint32_t n = 0; n < count; n++)
        store_float(to, n, to_type, to_fp32(element_at(from, n, size_of(from_type)), from_type));
}

void penalise_all(uint32_t *logits, const uint32_t *penalties, uint32_t count) {
    for (uint32_t n = 0; n < count; n++) logits[n] = penalised(logits[n], penalties[n]);
}
