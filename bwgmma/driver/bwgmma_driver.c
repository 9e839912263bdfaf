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
#define FP32_LOG 5u
#define USUAL_BLOCK 128u
#define INLINE static inline __attribute__((always_inline))

/* Either record has the addresses of four arrays, with the result last, and then their strides along each axis. */
enum { ADDRESSES = GEMM_A, RESULT = 3, ROW = 4, INNER = 8, OUTER = 12 };

bwgmma_system_hooks bwgmma_hooks;

static bwgmma_task *volatile running;
static const bwgmma_task *volatile failed;
static volatile uint32_t failed_place;
static volatile int outcome;

INLINE uint32_t on_bus(const void *start) {
    return bwgmma_hooks.translate ? bwgmma_hooks.translate(start) : (uint32_t)(uintptr_t)start;
}

INLINE uint32_t or_else(uint32_t given, uint32_t usual) { return given ? given : usual; }

INLINE bool has_format(uint32_t built, uint32_t format) { return format < FORMATS && (built >> format & 1); }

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
    return bytes + (task->inner - 1) * words[INNER] + (task->outer > 1 ? (task->outer - 1) * words[OUTER] : 0);
}

/* Records the stride along a further axis. A dense one steps over all the strides of the axes within it. */
static flaws repeat(flaws found, bwgmma_task *task, int index, int axis, uint32_t log, uint32_t given) {
    uint32_t *words = &task->record[ADDRESSES + index];
    uint32_t dense = task->spans[index].pitch * task->spans[index].rows;
    if (axis == OUTER && words[INNER]) dense = words[INNER] * task->inner;
    words[axis] = given == BWGMMA_SHARED ? 0 : given ? in_bytes(given, log) : dense;
    if ((axis == INNER ? task->inner : task->outer) == 1) return found;
    found.addresses |= words[axis];
    found.is_senseless |= given == BWGMMA_SHARED ? index == RESULT : given >= STRIDE_LIMIT;
    return found;
}

INLINE int verdict(flaws found) {
    return found.is_senseless ? (int)BWGMMA_FAULT_VALUE : found.addresses % 16 ? (int)BWGMMA_FAULT_MISALIGNED : 0;
}

/* With k = 0 it checks only c and d. */
static int gemm_record(bwgmma_task *task, const bwgmma_gemm_job *job) {
    uint32_t *record = task->record, built = REGISTER(OPERAND_FORMATS), batch = or_else(job->batch, 1);
    uint32_t m = job->m, n = job->n, k = job->k, a_format = job->a_format, b_format = job->b_format;
    bool has_integers = a_format == BWGMMA_INT8 || a_format == BWGMMA_UINT8, transposed = job->b_transposed;
    uint32_t d_format = or_else(job->d_format, has_integers ? BWGMMA_INT32 : BWGMMA_FP32);
    if (!has_format(built, a_format) || !has_format(built, b_format)) return BWGMMA_FAULT_FORMAT;
    if (!has_format(REGISTER(ACCUMULATOR_FORMATS), d_format)) return BWGMMA_FAULT_FORMAT;
    if (b_format == BWGMMA_E2M1 && !transposed) return BWGMMA_FAULT_FORMAT;
    if ((m | n | k | batch) >= SIZE_LIMIT || !m || !n) return BWGMMA_FAULT_VALUE;
    uint32_t a_log = bits_log[a_format], b_log = bits_log[b_format], d_log = bits_log[d_format];
    if (k % 2 && (a_log < 3 || b_log < 3)) return BWGMMA_FAULT_VALUE;

    flaws found = {0, false};
    task->next = NULL, task->program = gemm_program, task->sizes = BWGMMA_GEMM_SIZES;
    task->inner = batch, task->outer = 1;
    record[GEMM_C] = record[GEMM_C_STRIDE] = record[GEMM_C_BATCH_STRIDE] = 0, task->spans[2].start = NULL;
    matrix(&found, task, RESULT, job->d, d_log, m, n, job->ldd);
    if (job->c) matrix(&found, task, 2, job->c, d_log, m, n, job->ldc);
    if (k) {
        matrix(&found, task, 0, job->a, a_log, m, k, job->lda);
        matrix(&found, task, 1, job->b, b_log, transposed ? n : k, transposed ? k : n, job->ldb);
    }
    if (batch > 1) {
        found = repeat(found, task, RESULT, INNER, d_log, job->d_batch_stride);
        if (job->c) found = repeat(found, task, 2, INNER, d_log, job->c_batch_stride);
        if (k) found = repeat(found, task, 0, INNER, a_log, job->a_batch_stride);
        if (k) found = repeat(found, task, 1, INNER, b_log, job->b_batch_stride);
    }
    record[GEMM_BATCH] = batch, record[GEMM_M] = m, record[GEMM_N] = n, record[GEMM_K] = k;
    record[GEMM_A_FORMAT] = a_format, record[GEMM_A_BITS_LOG] = a_log;
    record[GEMM_B_FORMAT] = b_format, record[GEMM_B_BITS_LOG] = b_log;
    record[GEMM_C_FORMAT] = d_format, record[GEMM_C_BITS_LOG] = d_log;
    record[GEMM_B_TRANSPOSED] = transposed, record[GEMM_SATURATE] = job->saturate;
    record[GEMM_SHORT_BURSTS] = job->short_bursts;
    record[GEMM_TMEM_BYTES] = REGISTER(TMEM_BYTES), record[GEMM_SMEM_BYTES] = REGISTER(SMEM_BYTES);
    record[GEMM_A_SCALES] = record[GEMM_B_SCALES] = record[GEMM_POSITIONS] = 0;
    return verdict(found);
}

/* With no keys it checks only q and out. */
static int attention_record(bwgmma_task *task, const bwgmma_attention_job *job) {
    uint32_t *record = task->record, built = REGISTER(OPERAND_FORMATS) & FP8_FORMATS;
    uint32_t heads = or_else(job->heads, 1), batch = or_else(job->batch, 1);
    uint32_t queries = job->queries, keys = job->keys, size = job->head_size;
    uint32_t value_size = or_else(job->value_size, size), block = or_else(job->block, USUAL_BLOCK);
    union {
        float value;
        uint32_t bits;
    } scale;
    scale.value = job->scale;
    block = block < keys ? block : keys;
    if (!has_format(built, job->q_format) || !has_format(built, job->k_format) || !has_format(built, job->v_format))
        return BWGMMA_FAULT_FORMAT;
    if (!size || size > BWGMMA_WIDEST_HEAD || value_size > BWGMMA_WIDEST_HEAD) return BWGMMA_FAULT_VALUE;
    if (!queries || (queries | heads | batch) >= SIZE_LIMIT) return BWGMMA_FAULT_VALUE;
    if (keys > BWGMMA_MOST_KEYS_IN_ALL || block > BWGMMA_MOST_BLOCK) return BWGMMA_FAULT_VALUE;

    flaws found = {0, false};
    task->next = NULL, task->program = attention_program, task->sizes = BWGMMA_ATTENTION_SIZES;
    task->inner = heads, task->outer = batch;
    record[ATTENTION_Q_BATCH_STRIDE] = record[ATTENTION_K_BATCH_STRIDE] = 0;
    record[ATTENTION_V_BATCH_STRIDE] = record[ATTENTION_OUT_BATCH_STRIDE] = 0;
    matrix(&found, task, RESULT, job->out, FP32_LOG, queries, value_size, job->out_strides.row);
    matrix(&found, task, 0, job->q, FP8_LOG, queries, size, job->q_strides.row);
    if (keys) {
        matrix(&found, task, 1, job->k, FP8_LOG, keys, size, job->k_strides.row);
        matrix(&found, task, 2, job->v, FP8_LOG, keys, value_size, job->v_strides.row);
    }
    for (int index = 0; (heads | batch) > 1 && index <= RESULT; index++) {
        const bwgmma_strides *given = index == 0   ? &job->q_strides
                                      : index == 1 ? &job->k_strides
                                      : index == 2 ? &job->v_strides
                                                   : &job->out_strides;
        uint32_t log = index == RESULT ? FP32_LOG : FP8_LOG;
        if (!keys && (index == 1 || index == 2)) continue;
        found = repeat(found, task, index, INNER, log, given->head);
        found = repeat(found, task, index, OUTER, log, given->batch);
    }
    record[ATTENTION_BATCH] = batch, record[ATTENTION_HEADS] = heads;
    record[ATTENTION_QUERIES] = queries, record[ATTENTION_KEYS] = keys;
    record[ATTENTION_HEAD_SIZE] = size, record[ATTENTION_VALUE_SIZE] = value_size;
    record[ATTENTION_Q_FORMAT] = job->q_format, record[ATTENTION_K_FORMAT] = job->k_format;
    record[ATTENTION_V_FORMAT] = job->v_format, record[ATTENTION_BLOCK] = block;
    record[ATTENTION_SCALE] = or_else(scale.bits, usual_scales[size - 1]);
    record[ATTENTION_DIAGONAL] = keys - (job->causal ? queries : 0);
    record[ATTENTION_TMEM_BYTES] = REGISTER(TMEM_BYTES), record[ATTENTION_SMEM_BYTES] = REGISTER(SMEM_BYTES);
    record[ATTENTION_MASK] = record[ATTENTION_MASK_STRIDE] = 0;
    return verdict(found);
}

int bwgmma_prepare_gemm(bwgmma_task *task, const bwgmma_gemm_job *job) {
    return job->k ? gemm_record(task, job) : (int)BWGMMA_FAULT_VALUE;
}

int bwgmma_prepare_attention(bwgmma_task *task, const bwgmma_attention_job *job) {
    return job->keys ? attention_record(task, job) : (int)BWGMMA_FAULT_VALUE;
}

/* Visits each task of a chain, and comes to an end even if that runs in a circle. */
static void for_each_task(bwgmma_task *first, void (*visit)(bwgmma_task *)) {
    const bwgmma_task *mark = NULL;
    uint32_t seen = 0;
    for (bwgmma_task *task = first; task && task != mark; task = task->next) {
        visit(task);
        seen++;
        if (!(seen & (seen - 1))) mark = task;
    }
}

static void hand_over(bwgmma_task *task) {
    const bwgmma_task *next = task->next;
    task->record[GEMM_NEXT_RECORD] = next ? on_bus(next->record) : 0; /* Every record starts with these three. */
    task->record[GEMM_NEXT_PROGRAM] = next ? on_bus(next->program) : 0;
    task->record[GEMM_NEXT_SIZES] = next ? next->sizes : 0;
    if (!bwgmma_hooks.clean) return;
    bwgmma_hooks.clean(task->record, sizeof task->record);
    bwgmma_hooks.clean(task->program, (task->sizes >> 16) * 16);
    for (int index = 0; index <= RESULT; index++) /* The result too, or a dirty line could later fall on it. */
        if (task->spans[index].start)
            bwgmma_hooks.clean(task->spans[index].start, extent(task, index));
}

static void take_back(bwgmma_task *task) {
    if (outcome && on_bus(task->record) == REGISTER(JOB_FAULT_RECORD)) failed = task;
    if (bwgmma_hooks.invalidate)
        bwgmma_hooks.invalidate((void *)(uintptr_t)task->spans[RESULT].start, extent(task, RESULT));
}

int bwgmma_start(bwgmma_task *first) {
    if (running) return BWGMMA_RUNNING;
    for_each_task(first, hand_over);
    /* Behind a full queue of instructions the start would be kept waiting, so those finish first. */
    while (REGISTER(STATUS) & BWGMMA_BUSY) continue;
    REGISTER(CONTROL) = BWGMMA_ACKNOWLEDGE_JOB;
    REGISTER(JOB_RECORD) = on_bus(first->record);
    REGISTER(JOB_PROGRAM) = on_bus(first->program);
    running = first, failed = NULL, failed_place = 0;
    BWGMMA_FENCE();
    REGISTER(JOB_START) = first->sizes;
    return 0;
}

int bwgmma_poll(void) {
    bwgmma_task *first = running;
    if (!first) return outcome;
    if (!(REGISTER(STATUS) & BWGMMA_JOB_ENDED)) return BWGMMA_RUNNING;
    int fault = (int)REGISTER(JOB_FAULT);
    if (!running) return outcome; /* The interrupt's handler got here first. */
    outcome = fault;
    if (fault) failed_place = REGISTER(JOB_FAULT_PLACE);
    BWGMMA_FENCE();
    if (fault || bwgmma_hooks.invalidate) for_each_task(first, take_back);
    REGISTER(CONTROL) = BWGMMA_ACKNOWLEDGE_JOB;
    running = NULL;
    return fault;
}

int bwgmma_finish(void) {
    int result;
    while ((result = bwgmma_poll()) == BWGMMA_RUNNING) continue;
    return result;
}

int bwgmma_stop(void) {
    int result;
    /* Again and again, since a stop misses a job that is still on its way to the sequencer. */
    while ((result = bwgmma_poll()) == BWGMMA_RUNNING) REGISTER(CONTROL) = BWGMMA_STOP_JOB;
    return result;
}

const bwgmma_task *bwgmma_failed_task(uint32_t *place) {
    if (place) *place = failed_place;
    return failed;
}

void bwgmma_enable_interrupt(bool enabled) { REGISTER(INTERRUPTS) = enabled; }

uint32_t bwgmma_cycles(void) { return REGISTER(CYCLES); }

static int run(bwgmma_task *task) {
    if (running) return BWGMMA_RUNNING;
    uint32_t interrupts = REGISTER(INTERRUPTS);
    REGISTER(INTERRUPTS) = 0;
    bwgmma_start(task);
    while (!(REGISTER(STATUS) & BWGMMA_JOB_ENDED)) continue; /* The shortest loop sees the end soonest. */
    int result = bwgmma_finish();
    REGISTER(INTERRUPTS) = interrupts;
    failed = NULL; /* The task goes with this call's stack. */
    return result;
}

/* A sum of nothing leaves the tile nothing to compute: the rows are those of `from`, or zeros. */
static void fill_rows(void *to, uint32_t stride, const void *from, uint32_t from_stride, uint32_t rows, uint32_t bytes) {
    for (uint32_t row = 0; row < rows; row++)
        for (uint32_t n = 0; n < bytes; n++)
            ((volatile uint8_t *)to)[row * stride + n] = from ? ((const uint8_t *)from)[row * from_stride + n] : 0;
}

int bwgmma_gemm(const bwgmma_gemm_job *job) {
    bwgmma_task task;
    if (!job->m || !job->n) return 0;
    int fault = gemm_record(&task, job);
    if (fault || job->k) return fault ? fault : run(&task);
    const uint32_t *record = task.record;
    for (uint32_t member = 0; member < record[GEMM_BATCH]; member++) {
        uint8_t *d = (uint8_t *)job->d + member * record[GEMM_D_BATCH_STRIDE];
        const uint8_t *c = job->c ? (const uint8_t *)job->c + member * record[GEMM_C_BATCH_STRIDE] : NULL;
        fill_rows(d, record[GEMM_D_STRIDE], c, record[GEMM_C_STRIDE], job->m, job->n << (record[GEMM_C_BITS_LOG] - 3));
    }
    return 0;
}

int bwgmma_attention(const bwgmma_attention_job *job) {
    bwgmma_task task;
    if (!job->queries) return 0;
    int fault = attention_record(&task, job);
    if (fault || job->keys) return fault ? fault : run(&task);
    const uint32_t *record = task.record;
    for (uint32_t member = 0; member < record[ATTENTION_BATCH]; member++)
        for (uint32_t head = 0; head < record[ATTENTION_HEADS]; head++) {
            uint32_t offset = member * record[ATTENTION_OUT_BATCH_STRIDE] + head * record[ATTENTION_OUT_HEAD_STRIDE];
            uint32_t bytes = 4 * record[ATTENTION_VALUE_SIZE];
            fill_rows((uint8_t *)job->out + offset, record[ATTENTION_OUT_STRIDE], NULL, 0, job->queries, bytes);
        }
    return 0;
}
