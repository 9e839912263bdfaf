/* The short way of `bwgmma_gemm` must take only what the general one takes, and leave out nothing that it would do. */
#include <string.h>

#include "bwgmma_driver.h"
#include "mock_tile.h"

#define AT(address) ((void *)(uintptr_t)(address))

static const bwgmma_gemm_job usual = {.m = 3, .n = 16, .k = 32, .a = AT(0x1000), .b = AT(0x2000), .d = AT(0x3000)};
static int short_ways;

static void compare(bwgmma_gemm_job job) {
    static bwgmma_task whole, bare;
    if (!job.m || !job.n || !job.k) return; /* Those need no tile. */
    memset(&whole, 0, sizeof whole), memset(&bare, 0, sizeof bare);
    int cause = bwgmma_prepare_gemm(&whole, &job);
    CHECK(bwgmma_gemm(&job) == cause);
    if (cause || tile.program == whole.program_address) return;
    short_ways++;
    bwgmma_gemm_job heeded = {job.m, job.n, job.k, job.a, job.b, job.d, job.lda, job.ldb, job.ldd, job.b_transposed};
    heeded.short_bursts = job.short_bursts;
    CHECK(bwgmma_prepare_gemm(&bare, &heeded) == 0);
    CHECK(bare.program == whole.program && !memcmp(bare.records, whole.records, sizeof bare.records));
}

static void any_field_may_be_set(void) {
    for (size_t place = 0; place < sizeof usual; place++)
        for (int bit = 0; bit < 8; bit++) {
            bwgmma_gemm_job job = usual;
            uint8_t *byte = (uint8_t *)&job + place;
            bool is_flag = byte == (uint8_t *)&job.b_transposed || byte == (uint8_t *)&job.saturate ||
                           byte == (uint8_t *)&job.short_bursts || byte == (uint8_t *)&job.b_scales_per_column ||
                           byte == (uint8_t *)&job.a_is_sums;
            sprintf(situation, "Bit %d of byte %zu is flipped.", bit, place);
            *byte ^= is_flag ? 1 : 1 << bit;
            compare(job);
        }
}

static uint32_t any_size(void) { return (16u << rand() % 12) - (rand() % 16 == 0); }

static uint32_t any_stride(void) { return rand() % 2 ? 0 : any_size(); }

static void *any_place(void) { return AT(rand() % 2 ? 16 * any_size() : 0xFF000000u - (16u << rand() % 28)); }

static void sizes_and_places_are_near_their_limits(void) {
    for (int n = 0; n < 200000; n++) {
        sprintf(situation, "It is job %d.", n);
        compare((bwgmma_gemm_job){any_size(), any_size(), any_size(), any_place(), any_place(), any_place(),
                                  any_stride(), any_stride(), any_stride(), rand() % 2});
    }
}

static size_t dropped_bytes, whole_drops;

static void invalidate(void *start, size_t bytes) {
    CHECK(!tile.is_busy && start >= usual.d);
    dropped_bytes += bytes;
}

static void invalidate_all(void) { CHECK(!tile.is_busy), whole_drops++; }

static void each_way_invalidates_its_result(void) {
    static bwgmma_task task;
    bwgmma_gemm_job with_gaps = usual, with_c = usual;
    with_gaps.ldd = 20, with_c.c = usual.d, tile.duration = 5;
    CHECK(bwgmma_prepare_gemm(&task, &with_gaps) == 0);
    for (bwgmma_hooks.invalidate = invalidate; whole_drops == 0; bwgmma_hooks.invalidate_all = invalidate_all) {
        CHECK(!bwgmma_gemm(&usual) && !bwgmma_gemm(&with_gaps) && !bwgmma_gemm(&with_c));
        CHECK(!bwgmma_start(&task) && !bwgmma_finish());
        CHECK(dropped_bytes == 4 * usual.m * usual.n * sizeof(float));
    }
    CHECK(whole_drops == 4);
}

int main(void) {
    on_low_stack(any_field_may_be_set);
    on_low_stack(sizes_and_places_are_near_their_limits);
    on_low_stack(each_way_invalidates_its_result);
    printf("%d\n", short_ways);
}
