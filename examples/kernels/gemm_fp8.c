/* One operation: A all 1.0, B all 2.0 and C all 1.0 give 256 words of 65.0. */
#include "warps.h"

BWGMMA_ALIGNED uint32_t a[128], c[256], out[256];
static volatile int b_is_ready, out_is_ready;

static void tensor_warp(void) {
    fill(a, 0x38383838, sizeof a);
    fill(c, 0x3F800000, sizeof c);
    to_tmem(TMEM_A, a, sizeof a);
    to_tmem(TMEM_C, c, sizeof c);
    await(&b_is_ready);
    bwgmma(TMEM_C, TMEM_A, BWGMMA_SMEM);
    bwgmma_wait();
    from_tmem(out, TMEM_C, sizeof out);
    raise(&out_is_ready);
    bwgmma_set_lanes(0);
}

int main(void) {
    bwgmma_spawn(1 << TENSOR_WARP, tensor_warp);
    fill((volatile uint32_t *)BWGMMA_SMEM, 0x40404040, 512);
    raise(&b_is_ready);
    await(&out_is_ready);
    return all_equal(out, 0x42820000, sizeof out) ? OK : WRONG_RESULT;
}
