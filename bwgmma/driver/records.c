/* SPDX-License-Identifier: Apache-2.0
 * It checks a job and writes its record. The schedules are the programs below, which the tile runs by itself. */
#include "bwgmma_driver.h"

#ifndef BWGMMA_BASE /* Where the CPU sees `s_axil`. */
#define BWGMMA_BASE 0xFF000000u
#endif
#ifndef BWGMMA_FENCE /* Orders the CPU's accesses to memory against those to the registers. */
#ifdef __riscv
#define BWGMMA_FENCE() __asm__ volatile("fence" : : : "memory")
#else
#define BWGMMA_FENCE() __sync_synchronize()
#endif
#endif

/* generated */

/* None of the registers used here keeps an access waiting, so `s_axil` and `m_axi` may share an interconnect. */
#define REGISTER(name) (*(volatile uint32_t *)((uintptr_t)(BWGMMA_BASE) + BWGMMA_AT_##name))
#define SIZE_LIMIT (1u << 28) /* The schedules compare sizes as signed words. */
#define STRIDE_LIMIT (1u << 30)
#define FORMATS (sizeof bits_log)
#define FP8_FORMATS (1u << BWGMMA_E4M3 | 1u << BWGMMA_E5M2 | 1u << BWGMMA_E4M3FNUZ | 1u << BWGMMA_E5M2FNUZ)
#define FP8_LOG 3u
#define BF16_LOG 4u
#define FP32_LOG 5u
#define KIB 1024u
#define GENERATOR (1u << 3) /* In the register `features`, as the next is. */
#define VECTOR_UNIT (1u << 4)
#define SMALLEST_NORMAL 0x00800000u /* In FP32, as the next two are. */
#define ONE 0x3F800000u
#define INFINITE 0x7F800000u
#define USUAL_BLOCK 128u
#define INLINE static inline __attribute__((always_inline))

/* The records of GEMM and attention have the addresses of four arrays, with the result last, and then their strides along each axis. */
enum { ADDRESSES = GEMM_A, RESULT = 3, ROW = 4, INNER = 8, OUTER = 12 };

bwgmma_system_hooks bwgmma_hooks;

INLINE uint32_t on_bus(const void *start) {
    return bwgmma_hooks.translate ? bwgmma_hooks.translate(start) : (uint32_t)(uintptr_t)start;
}

INLINE uint32_t or_else(uint32_t given, uint32_t usual) { return given ? given : usual; }

INLINE bool has_format(uint32_t built, uint32_t format) { return format < FORMATS && (built >> format & 1); }

INLINE bool has_vector_unit(void) { return REGISTER(FEATURES) & VECTOR_UNIT; }

INLINE uint32_t bits_of(const float *number) {
    union {
        float value;
        uint32_t bits;
    } both;
    both.value = *number;
    return both.bits;
}

/* A small CPU takes several cycles an instruction and dozens a product, and the tile is idle meanwhile. So the usual
 * job, one matrix each without hooks, takes one straight path that gathers its flaws in two words. */
typedef struct {
    uint32_t addresses; /* All addresses and strides, or-ed together. */
    bool is_senseless;
} flaws;

/* An odd count of FP4 gives an odd number, so that it is found misaligned. */
INLINE uint32_t in_bytes(uint32_t elements, uint32_t log) {
    return log == 3 ? elements : log > 3 ? elements << (log - 3) : elements / 2 | elements % 2;
}

INLINE void matrix(flaws *found, bwgmma_task *task, int index, const void *start, uint32_t log, uint32_t rows,
                   uint32_t columns, uint32_t given) {
    uint32_t *words = &task->record[ADDRESSES + index], address = on_bus(start), bytes = in_bytes(columns, log);
    uint32_t pitch = given ? in_bytes(given, log) : bytes, stride = rows == 1 ? 0 : pitch;
    found->addresses |= address | stride;
    found->is_senseless |= !start || !address || (given && (given < columns || given >= STRIDE_LIMIT));
    words[0] = address, words[ROW] = stride, words[INNER] = 0;
    task->spans[index].start = start, task->spans[index].rows = rows;
    task->spans[index].row_bytes = bytes, task->spans[index].pitch = pitch;
}

/* The bytes from the array's start to the end of its last row. */
static uint32_t extent(const bwgmma_task *task, int index) {
    const uint32_t *words = &task->record[ADDRESSES + index];
    uint32_t bytes = task->spans[index].row_bytes + (task->spans[index].rows - 1) * words[ROW];
    bytes += words[INNER] ? (task->spans[index].inner - 1) * words[INNER] : 0;
    return bytes + (task->outer > 1 ? (task->outer - 1) * words[OUTER] : 0);
}

/* Records the stride along a further axis. A dense one steps over all the strides of the axes within it. */
static flaws repeat(flaws found, bwgmma_task *task, int index, int axis, uint32_t count, uint32_t log, uint32_t given) {
    uint32_t *words = &task->record[ADDRESSES + index];
    uint32_t dense = task->spans[index].pitch * task->spans[index].rows;
    if (axis == INNER) task->spans[index].inner = count;
    if (axis == OUTER && words[INNER]) dense = words[INNER] * task->spans[index].inner;
    words[axis] = given == BWGMMA_SHARED ? 0 : given ? in_bytes(given, log) : dense;
    if (count == 1) return found;
    found.addresses |= words[axis];
    found.is_senseless |= given == BWGMMA_SHARED ? index == RESULT : given >= STRIDE_LIMIT;
    return found;
}

/* Notes any other array for the cache's hooks, and returns its address on the bus. */
static uint32_t other(flaws *found, bwgmma_task *task, const void *start, uint32_t bytes, bool is_written) {
    uint32_t index = task->other_count++, address = on_bus(start);
    task->others[index].start = start, task->others[index].bytes = bytes, task->others[index].is_written = is_written;
    found->addresses |= address;
    found->is_senseless |= !start || !address;
    return address;
}

/* The same for rows of `1 << log` bits an element. It writes their address and their stride. */
static void other_rows(flaws *found, bwgmma_task *task, uint32_t *address, uint32_t *stride, const void *start,
                       uint32_t log, uint32_t rows, uint32_t columns, uint32_t given, bool is_written) {
    *stride = rows == 1 ? 0 : or_else(given, columns) << (log - 3);
    found->addresses |= *stride;
    found->is_senseless |= given && (given < columns || given >= STRIDE_LIMIT);
    *address = other(found, task, start, *stride * (rows - 1) + (columns << (log - 3)), is_written);
}

/* For a task whose arrays are all others. */
static void begin_task(bwgmma_task *task, const uint32_t *program, uint32_t sizes) {
    task->next = NULL, task->program = program, task->sizes = sizes, task->other_count = task->later_count = 0;
    task->spans[0].start = task->spans[1].start = task->spans[2].start = task->spans[RESULT].start = NULL;
}

INLINE bool is_wide(uint32_t format) { return format == BWGMMA_FP32 || format == BWGMMA_BF16; }

INLINE uint32_t blocks_in(uint32_t count) { return (count + (BWGMMA_BLOCK - 1)) / BWGMMA_BLOCK; }

INLINE int verdict(flaws found) {
    return found.is_senseless ? (int)BWGMMA_FAULT_VALUE : found.addresses % 16 ? (int)BWGMMA_FAULT_MISALIGNED : 0;
}

/* A sum of nothing leaves the tile nothing to compute: the rows are those of `from`, or zeros. */
static void fill_rows(void *to, uint32_t stride, const void *from, uint32_t from_stride, uint32_t rows, uint32_t bytes) {
    for (uint32_t row = 0; row < rows; row++)
        for (uint32_t n = 0; n < bytes; n++)
            ((volatile uint8_t *)to)[row * stride + n] = from ? ((const uint8_t *)from)[row * from_stride + n] : 0;
}
