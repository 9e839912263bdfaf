/* SPDX-License-Identifier: Apache-2.0
 * It checks an image, writes the records of its jobs, and does the host's part around its chains. */
#include "bwgmma_runtime.h"

#define INLINE static inline __attribute__((always_inline, unused))
#ifdef __clang__
#define FOR_SIZE __attribute__((noinline, minsize))
#else
#define FOR_SIZE __attribute__((noinline, cold))
#endif
#define SMALL static FOR_SIZE
#define BARRIER() __asm__ volatile("" : : : "memory") /* Between the main program and a handler. */

/* The image and the caller's arrays may have been declared with any type. */
typedef uint32_t __attribute__((may_alias)) word;
typedef uint16_t __attribute__((may_alias)) half;

/* generated */

#define ROWS(section) (net->sections[section].rows)
#define ROW(kind, section, index) ((const kind##_row *)row_of(net, section, index))
#define REQUIRE(condition, cause, why)                              \
    do {                                                            \
        if (!(condition)) return net->reason = why, BWGMMA_##cause; \
    } while (0)

INLINE const void *row_of(const bwgmma_network *net, uint32_t section, uint32_t index) {
    return net->sections[section].start + (size_t)index * net->sections[section].row_bytes;
}

INLINE uint32_t base_of(uint32_t place) { return place & BWGMMA_BASE_BITS; }

INLINE uint32_t offset_of(uint32_t place) { return place & ~BWGMMA_BASE_BITS; }

/* Of an element, or 0 if there is no such type. */
static uint32_t size_of(uint32_t type) { return type < sizeof type_sizes ? type_sizes[type] : 0; }

SMALL uint32_t bytes_of(const array_row *array) { return array->rows * array->pitch * size_of(array->type); }

static const uint8_t *result_at(const bwgmma_network *net, const array_row *array) {
    return (base_of(array->place) == BWGMMA_BASE_DATA ? net->data : net->work) + offset_of(array->place);
}

INLINE word *history_of(const bwgmma_network *net) { return (word *)(net->work + ROW(text, TEXT, 0)->history); }

INLINE void clean(const void *start, size_t bytes) {
    if (bwgmma_hooks.clean) bwgmma_hooks.clean(start, bytes);
}

/* The network whose run is under way. Between two of its chains the tile only seems free. */
static const void *volatile owner;

/* Nothing may write to the working memory while any job runs: it may be one from before the CPU restarted. */
SMALL bool is_tile_free(const bwgmma_network *net) {
    if (owner && owner != net) return false;
    return bwgmma_poll() != BWGMMA_RUNNING && !(bwgmma_register(BWGMMA_AT_STATUS) & BWGMMA_BUSY);
}

SMALL int check_ready(bwgmma_network *net) {
    REQUIRE(net->is_loaded, FAULT_VALUE, "no image is loaded");
    REQUIRE(net->outcome != BWGMMA_RUNNING && is_tile_free(net), RUNNING, "the tile is at work");
    BARRIER();
    return 0;
}
