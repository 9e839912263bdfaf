/* Scores of 32.0 go to the scalar warp, which makes P = 1/32; then P times V is 1.0. No setting is touched.
 * The including file defines ONES and P_WORD, a word of 1.0 and of 1/32, and OPERAND_BYTES. */
#include "warps.h"

#define SMEM_K BWGMMA_SMEM
#define SMEM_V (BWGMMA_SMEM + OPERAND_BYTES)

BWGMMA_ALIGNED uint32_t q[OPERAND_BYTES / 4], zeros[256], out[256];
static volatile int smem_is_ready, scores_are_ready, p_is_ready, out_is_ready;

static void tensor_warp(void) {
    fill(q, ONES, sizeof q);
    to_tmem(TMEM_A, q, sizeof q);
    to_tmem(TMEM_C, zeros, sizeof zeros);
    await(&smem_is_ready);
    bwgmma(TMEM_C, TMEM_A, SMEM_K);
    bwgmma_wait();
    raise(&scores_are_ready);

    await(&p_is_ready);
    to_tmem(TMEM_C, zeros, sizeof zeros);
    bwgmma(TMEM_C, TMEM_A, SMEM_V);
    bwgmma_wait();
    from_tmem(out, TMEM_C, sizeof out);
    raise(&out_is_ready);
    bwgmma_set_lanes(0);
}

int main(void) {
    const uint32_t scores = TMEM_C / BWGMMA_FRAGMENT, p = TMEM_A / BWGMMA_FRAGMENT;
    bwgmma_spawn(1 << TENSOR_WARP, tensor_warp);
    fill((volatile uint32_t *)BWGMMA_SMEM, ONES, 2 * OPERAND_BYTES);
    raise(&smem_is_ready);

    await(&scores_are_ready);
    if (tmem_ld(scores) != 0x42000000) return WRONG_SCORE;
    if (tmem_softmax(scores, p) != p) return WRONG_TOKEN;
    if (tmem_ld(p) != P_WORD) return WRONG_P;
    raise(&p_is_ready);

    await(&out_is_ready);
    return all_equal(out, 0x3F800000, sizeof out) ? OK : WRONG_RESULT;
}
