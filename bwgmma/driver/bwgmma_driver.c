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
#define FORMATS (sizeof bits_log)
#define USUAL_BLOCK 128u

enum { ROW, INNER, OUTER, AXES };

bwgmma_system_hooks bwgmma_hooks;

static bwgmma_task *volatile running;
static const bwgmma_task *volatile failed;
static volatile uint32_t failed_place;
static volatile int outcome;

static uint32_t on_bus(const void *start) {
    return bwgmma_hooks.translate ? bwgmma_hooks.translate(start) : (uint32_t)(uintptr_t)start;
}

static uint32_t or_else(uint32_t given, uint32_t usual) { return given ? given : usual; }

static bool has_format(uint32_t built, uint32_t format) { return format < FORMATS && (built >> format & 1); }

/* Rows of `columns` elements, repeated along up to two more axes. */
typedef struct {
    const void *start;
    uint32_t format, columns;
    uint32_t counts[AXES], strides[AXES];
} array;

static void describe(array *x, const void *start, uint32_t format, uint32_t rows, uint32_t columns, uint32_t stride) {
    x->start = start, x->format = format, x->columns = columns;
    x->counts[ROW] = rows, x->counts[INNER] = x->counts[OUTER] = 1;
    x->strides[ROW] = stride, x->strides[INNER] = x->strides[OUTER] = 0;
}

/* Checks the array, and turns its strides into bytes. Span 0 is the result. */
static int admit(bwgmma_task *task, int span, array *x, uint32_t *address) {
    uint32_t element_bits = 1u << bits_log[x->format];
    uint64_t dense = (uint64_t)x->columns * element_bits, bytes = dense / 8;
    if (!x->start || dense % 8 || (x->strides[ROW] && x->strides[ROW] < x->columns)) return BWGMMA_FAULT_VALUE;
    *address = on_bus(x->start);
    if (*address % 16) return BWGMMA_FAULT_MISALIGNED;
    for (int axis = 0; axis < AXES; axis++) {
        uint32_t count = x->counts[axis], given = x->strides[axis];
        bool is_shared = given == BWGMMA_SHARED;
        uint64_t bits = is_shared ? 0 : given ? (uint64_t)given * element_bits : dense;
        x->strides[axis] = 0;
        if (count == 1) continue;
        if (is_shared && span == 0) return BWGMMA_FAULT_VALUE;
        if (bits % 128) return BWGMMA_FAULT_MISALIGNED;
        if (bits / 8 >= BWGMMA_GLOBAL_END) return BWGMMA_FAULT_RANGE;
        x->strides[axis] = (uint32_t)(bits / 8);
        uint64_t further = (uint64_t)x->strides[axis] * (count - 1);
        bytes += further;
        if (!is_shared) dense = further * 8 + bits;
    }
    if (*address + bytes > BWGMMA_GLOBAL_END) return BWGMMA_FAULT_RANGE;
    task->spans[span].start = x->start, task->spans[span].bytes = (size_t)bytes;
    return 0;
}

static void begin(bwgmma_task *task, const uint32_t *program, uint32_t sizes) {
    volatile uint32_t *record = task->record; /* Or the loop might become a call of memset. */
    for (uint32_t word = 0; word < BWGMMA_RECORD_WORDS; word++) record[word] = 0;
    task->next = NULL, task->program = program, task->sizes = sizes;
    task->spans[3].bytes = 0;
}

/* With k = 0 it checks only c and d. */
static int gemm_record(bwgmma_task *task, const bwgmma_gemm_job *job) {
    bool has_integers = job->a_format == BWGMMA_INT8 || job->a_format == BWGMMA_UINT8;
    uint32_t *record = task->record, operands = REGISTER(OPERAND_FORMATS), batch = or_else(job->batch, 1);
    uint32_t d_format = or_else(job->d_format, has_integers ? BWGMMA_INT32 : BWGMMA_FP32);
    if (!has_format(operands, job->a_format) || !has_format(operands, job->b_format)) return BWGMMA_FAULT_FORMAT;
    if (!has_format(REGISTER(ACCUMULATOR_FORMATS), d_format)) return BWGMMA_FAULT_FORMAT;
    if (job->b_format == BWGMMA_E2M1 && !job->b_transposed) return BWGMMA_FAULT_FORMAT;
    if ((job->m | job->n | job->k | batch) >= SIZE_LIMIT || !job->m || !job->n) return BWGMMA_FAULT_VALUE;
    begin(task, gemm_program, BWGMMA_GEMM_SIZES);

    array x[4];
    describe(&x[0], job->d, d_format, job->m, job->n, job->ldd);
    describe(&x[1], job->a, job->a_format, job->m, job->k, job->lda);
    if (job->b_transposed) describe(&x[2], job->b, job->b_format, job->n, job->k, job->ldb);
    else describe(&x[2], job->b, job->b_format, job->k, job->n, job->ldb);
    describe(&x[3], job->c, d_format, job->m, job->n, job->ldc);
    x[0].strides[INNER] = job->d_batch_stride, x[1].strides[INNER] = job->a_batch_stride;
    x[2].strides[INNER] = job->b_batch_stride, x[3].strides[INNER] = job->c_batch_stride;
    for (int span = 0; span < (job->c ? 4 : 3); span++) {
        int word = (span + 3) % 4; /* Both records have their arrays side by side, with the result last. */
        if (!job->k && word < 2) continue;
        x[span].counts[INNER] = batch;
        int fault = admit(task, span, &x[span], &record[GEMM_A + word]);
        if (fault) return fault;
        record[GEMM_A_STRIDE + word] = x[span].strides[ROW];
        record[GEMM_A_BATCH_STRIDE + word] = x[span].strides[INNER];
    }
    if (job->c && !record[GEMM_C]) return BWGMMA_FAULT_RANGE; /* The schedule takes address 0 for "none". */
    record[GEMM_BATCH] = batch, record[GEMM_M] = job->m, record[GEMM_N] = job->n, record[GEMM_K] = job->k;
    record[GEMM_A_FORMAT] = job->a_format, record[GEMM_A_BITS_LOG] = bits_log[job->a_format];
    record[GEMM_B_FORMAT] = job->b_format, record[GEMM_B_BITS_LOG] = bits_log[job->b_format];
    record[GEMM_C_FORMAT] = d_format, record[GEMM_C_BITS_LOG] = bits_log[d_format];
    record[GEMM_B_TRANSPOSED] = job->b_transposed, record[GEMM_SATURATE] = job->saturate;
    record[GEMM_SHORT_BURSTS] = job->short_bursts;
    record[GEMM_TMEM_BYTES] = REGISTER(TMEM_BYTES), record[GEMM_SMEM_BYTES] = REGISTER(SMEM_BYTES);
    return 0;
}

static bool is_fp8(uint32_t built, uint32_t format) {
    bool is_fnuz = format == BWGMMA_E4M3FNUZ || format == BWGMMA_E5M2FNUZ;
    return has_format(built, format) && (format == BWGMMA_E4M3 || format == BWGMMA_E5M2 || is_fnuz);
}

/* With no keys it checks only q and out. */
static int attention_record(bwgmma_task *task, const bwgmma_attention_job *job) {
    uint32_t *record = task->record, built = REGISTER(OPERAND_FORMATS);
    uint32_t heads = or_else(job->heads, 1), batch = or_else(job->batch, 1);
    uint32_t value_size = or_else(job->value_size, job->head_size), block = or_else(job->block, USUAL_BLOCK);
    union {
        float value;
        uint32_t bits;
    } scale;
    scale.value = job->scale;
    block = block < job->keys ? block : job->keys;
    if (!is_fp8(built, job->q_format) || !is_fp8(built, job->k_format) || !is_fp8(built, job->v_format))
        return BWGMMA_FAULT_FORMAT;
    if (!job->head_size || job->head_size > BWGMMA_WIDEST_HEAD || value_size > BWGMMA_WIDEST_HEAD)
        return BWGMMA_FAULT_VALUE;
    if (!job->queries || (job->queries | heads | batch) >= SIZE_LIMIT) return BWGMMA_FAULT_VALUE;
    if (job->keys > BWGMMA_MOST_KEYS_IN_ALL || block > BWGMMA_MOST_BLOCK) return BWGMMA_FAULT_VALUE;
    begin(task, attention_program, BWGMMA_ATTENTION_SIZES);

    array x[4];
    const bwgmma_strides *strides[4];
    strides[0] = &job->out_strides, strides[1] = &job->q_strides;
    strides[2] = &job->k_strides, strides[3] = &job->v_strides;
    describe(&x[0], job->out, BWGMMA_FP32, job->queries, value_size, strides[0]->row);
    describe(&x[1], job->q, job->q_format, job->queries, job->head_size, strides[1]->row);
    describe(&x[2], job->k, job->k_format, job->keys, job->head_size, strides[2]->row);
    describe(&x[3], job->v, job->v_format, job->keys, value_size, strides[3]->row);
    for (int span = 0; span < (job->keys ? 4 : 2); span++) {
        int word = (span + 3) % 4;
        x[span].counts[INNER] = heads, x[span].strides[INNER] = strides[span]->head;
        x[span].counts[OUTER] = batch, x[span].strides[OUTER] = strides[span]->batch;
        int fault = admit(task, span, &x[span], &record[ATTENTION_Q + word]);
        if (fault) return fault;
        record[ATTENTION_Q_STRIDE + word] = x[span].strides[ROW];
        record[ATTENTION_Q_HEAD_STRIDE + word] = x[span].strides[INNER];
        record[ATTENTION_Q_BATCH_STRIDE + word] = x[span].strides[OUTER];
    }
    record[ATTENTION_BATCH] = batch, record[ATTENTION_HEADS] = heads;
    record[ATTENTION_QUERIES] = job->queries, record[ATTENTION_KEYS] = job->keys;
    record[ATTENTION_HEAD_SIZE] = job->head_size, record[ATTENTION_VALUE_SIZE] = value_size;
    record[ATTENTION_Q_FORMAT] = job->q_format, record[ATTENTION_K_FORMAT] = job->k_format;
    record[ATTENTION_V_FORMAT] = job->v_format, record[ATTENTION_BLOCK] = block;
    record[ATTENTION_SCALE] = or_else(scale.bits, usual_scales[job->head_size - 1]);
    record[ATTENTION_DIAGONAL] = job->keys - (job->causal ? job->queries : 0);
    record[ATTENTION_TMEM_BYTES] = REGISTER(TMEM_BYTES), record[ATTENTION_SMEM_BYTES] = REGISTER(SMEM_BYTES);
    return 0;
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
    for (int span = 0; span < 4; span++) /* The result's too, or a dirty line could later fall on it. */
        if (task->spans[span].bytes) bwgmma_hooks.clean(task->spans[span].start, task->spans[span].bytes);
}

static void take_back(bwgmma_task *task) {
    if (outcome && on_bus(task->record) == REGISTER(JOB_FAULT_RECORD)) failed = task;
    if (bwgmma_hooks.invalidate) bwgmma_hooks.invalidate((void *)(uintptr_t)task->spans[0].start, task->spans[0].bytes);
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
    for_each_task(first, take_back);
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
