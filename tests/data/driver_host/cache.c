/* A write-back cache that is as large as memory. What the CPU sees is the cache; the tile sees the lines kept here. */
#include <string.h>

#include "bwgmma_driver.h"
#include "mock_tile.h"

enum { LINE = BWGMMA_CACHE_LINE, ROWS = 3, WRITTEN = 0x55 };

static struct {
    uintptr_t address;
    uint8_t bytes[LINE];
} memory[200];
static int lines;
static uint8_t *result; /* The tile fills ROWS rows of 16 bytes. */
static uint32_t result_pitch;

static uint8_t *in_memory(uintptr_t address) {
    int index = 0;
    while (index < lines && memory[index].address != address / LINE * LINE) index++;
    CHECK(index < 200);
    if (index == lines) memory[lines++].address = address / LINE * LINE;
    return &memory[index].bytes[address % LINE];
}

/* A cache takes whole lines, whatever objects they hold. */
__attribute__((no_sanitize_address)) static void copy_line(volatile uint8_t *to, const volatile uint8_t *from) {
    for (int n = 0; n < LINE; n++) to[n] = from[n];
}

static void clean(const void *start, size_t bytes) {
    for (uintptr_t line = (uintptr_t)start / LINE * LINE; line < (uintptr_t)start + bytes; line += LINE)
        copy_line(in_memory(line), (uint8_t *)line);
}

/* Before it drops a line, it checks that the CPU has stored nothing there, which would be lost. */
static void invalidate(void *start, size_t bytes) {
    for (uintptr_t line = (uintptr_t)start / LINE * LINE; line < (uintptr_t)start + bytes; line += LINE) {
        uint8_t cached[LINE], *kept = in_memory(line);
        copy_line(cached, (uint8_t *)line);
        for (int n = 0; n < LINE; n++) CHECK(cached[n] == kept[n] || (kept[n] == WRITTEN && !cached[n]));
        copy_line((uint8_t *)line, kept);
    }
}

static void compute(void) {
    for (uint32_t row = 0; row < ROWS; row++) memset(in_memory((uintptr_t)result + row * result_pitch), WRITTEN, 16);
}

static bwgmma_gemm_job job_into(uint8_t *d, uint32_t pitch) {
    static BWGMMA_ALIGNED uint8_t a[4][16];
    lines = 0, result = d, result_pitch = pitch;
    return (bwgmma_gemm_job){.m = ROWS, .n = 4, .k = 4, .a = a, .lda = 16, .b = a, .ldb = 16, .d = d, .ldd = pitch / 4};
}

static void check_the_result(void) {
    for (uint32_t n = 0; n < ROWS * 16; n++) CHECK(result[n / 16 * result_pitch + n % 16] == WRITTEN);
}

static void a_store_between_two_rows_stays(void) {
    static uint8_t d[ROWS][2 * LINE] __attribute__((aligned(LINE)));
    static bwgmma_task task;
    bwgmma_gemm_job job = job_into(d[0], sizeof d[0]);
    CHECK(bwgmma_prepare_gemm(&task, &job) == 0 && bwgmma_start(&task) == 0);
    d[0][LINE] = 7;
    CHECK(bwgmma_finish() == 0 && d[0][LINE] == 7);
    check_the_result();
}

static void the_tasks_beside_a_result_are_prepared_while_it_is_computed(int offset) {
    static uint8_t room[2 * sizeof(bwgmma_task) + 4 * LINE] __attribute__((aligned(LINE)));
    static bwgmma_task first;
    memset(room, 0, sizeof room);
    bwgmma_task *before = (bwgmma_task *)(room + offset), *after = (bwgmma_task *)((uint8_t *)(before + 1) + ROWS * 16);
    bwgmma_gemm_job job = job_into((uint8_t *)(before + 1), 16), longest = job;
    longest.d_scales = longest.workspace = job.d, longest.ldd = 16; /* It fills all three records. */
    CHECK(bwgmma_prepare_gemm(&first, &job) == 0 && bwgmma_start(&first) == 0);
    CHECK(bwgmma_prepare_gemm(before, &longest) == 0 && bwgmma_prepare_gemm(after, &longest) == 0);
    CHECK(bwgmma_finish() == 0);
    check_the_result();
}

static __attribute__((noinline)) void a_result_lies_at_the_top_of_the_stack(int offset) {
    uint8_t *d = __builtin_alloca(ROWS * 16 + offset);
    memset(d, 0, ROWS * 16);
    bwgmma_gemm_job job = job_into(d, 16);
    CHECK(bwgmma_gemm(&job) == 0);
    check_the_result();
}

int main(void) {
    bwgmma_hooks = (bwgmma_system_hooks){clean, invalidate, low_bits};
    tile.on_start = compute, tile.duration = 5;
    a_store_between_two_rows_stays();
    for (int offset = 0; offset < LINE; offset += 16) {
        sprintf(situation, "The offset is %d.", offset);
        the_tasks_beside_a_result_are_prepared_while_it_is_computed(offset);
        a_result_lies_at_the_top_of_the_stack(offset);
    }
    printf("%d\n", tile.starts);
}
