/* A 64-bit CPU. The program's own data lies below 4 GiB, and its stack above. */
#include <string.h>

#include "bwgmma_driver.h"
#include "mock_tile.h"

#define AT(address) ((void *)(uintptr_t)(address))
#define REFUSES(call, cause, field) CHECK((call) == BWGMMA_FAULT_##cause && !strcmp(bwgmma_refused_field(), field))

static const bwgmma_gemm_job usual = {.m = 16, .n = 16, .k = 16, .a = AT(0x1000), .b = AT(0x2000), .d = AT(0x3000)};
static bwgmma_task task;

static uint32_t only_the_first_pages(const void *start) {
    return (uintptr_t)start < 0x10000 ? (uint32_t)(uintptr_t)start - 0x1000 : BWGMMA_UNREACHABLE;
}

static void what_the_tile_cannot_reach_is_refused(void) {
    bwgmma_gemm_job job = usual;
    bwgmma_task on_the_stack;
    job.d = AT(0x180003000);
    REFUSES(bwgmma_gemm(&job), RANGE, "d");
    REFUSES(bwgmma_prepare_gemm(&task, &job), RANGE, "d");
    REFUSES(bwgmma_start(&task), VALUE, "task");
    REFUSES(bwgmma_start(NULL), VALUE, "task");
    REFUSES(bwgmma_gemm(&usual), RANGE, "task");
    CHECK(bwgmma_prepare_gemm(&task, &usual) == 0 && bwgmma_prepare_gemm(&on_the_stack, &usual) == 0);
    task.next = &on_the_stack;
    REFUSES(bwgmma_start(&task), RANGE, "task");
    CHECK(bwgmma_finish() == BWGMMA_FAULT_RANGE && bwgmma_failed_task(NULL) == &on_the_stack);
    bwgmma_hooks.translate = only_the_first_pages;
    REFUSES(bwgmma_gemm(&usual), RANGE, "program");
    REFUSES(bwgmma_gemm(&job), RANGE, "d");
    CHECK(tile.starts == 0);
    bwgmma_hooks.translate = low_bits;
    CHECK(bwgmma_gemm(&job) == 0 && tile.starts == 1);
    bwgmma_hooks.translate = NULL;
}

static uint32_t any_size(void) { return (rand() % 3 ? 16u << rand() % 12 : 1u << rand() % 32) - (rand() % 8 == 0); }

static uint32_t any_stride(void) { return rand() % 2 ? 0 : any_size(); }

/* Whatever the sizes, a job is taken only if its result ends below SMEM, as 128 bits reckon it. */
static int no_stride_wraps_around(void) {
    int taken = 0;
    for (int n = 0; n < 300000; n++) {
        bwgmma_gemm_job job = usual;
        uint32_t size = rand() % 2 ? 4 : 8;
        job.m = any_size(), job.n = any_size(), job.batch = any_size(), job.b_transposed = true;
        job.ldd = any_stride(), job.d_batch_stride = any_stride(), job.d = AT(0xFF000000u - 16 * any_size());
        job.a_batch_stride = job.b_batch_stride = BWGMMA_SHARED, job.d_format = size == 4 ? 0 : BWGMMA_FP64;
        unsigned __int128 row = job.ldd ? job.ldd : job.n;
        unsigned __int128 member = job.d_batch_stride ? job.d_batch_stride : row * job.m;
        unsigned __int128 elements = member * (job.batch ? job.batch - 1 : 0) + row * (job.m - 1) + job.n;
        bool fits = (uintptr_t)job.d + size * elements <= 0xFF000000u;
        int cause = bwgmma_prepare_gemm(&task, &job);
        if (cause == 0) CHECK(fits), taken++;
        if (cause == BWGMMA_FAULT_RANGE && !strcmp(bwgmma_refused_field(), "d")) CHECK(!fits);
    }
    return taken;
}

static void a_stop_leaves_the_tile_idle(void) {
    tile.is_busy = true, tile.ticks_left = 1 << 30; /* From before the CPU's restart. */
    CHECK(bwgmma_stop() == BWGMMA_FAULT_STOPPED && !tile.is_busy && !tile.has_ended);
    tile.has_ended = true; /* A handler that polls must get rid of `irq`. */
    CHECK(bwgmma_poll() == 0 && !tile.has_ended);
    CHECK(bwgmma_prepare_gemm(&task, &usual) == 0 && bwgmma_start(&task) == 0);
    tile.is_busy = tile.has_ended = false; /* The tile alone is reset. */
    CHECK(bwgmma_stop() == BWGMMA_FAULT_STOPPED);
}

int main(void) {
    what_the_tile_cannot_reach_is_refused();
    a_stop_leaves_the_tile_idle();
    printf("%d\n", no_stride_wraps_around());
}
