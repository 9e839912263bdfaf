/* The product and the hand-over again, with data that no layout fault leaves unchanged, and a true softmax
 * over 32 keys. It follows the build's reset format. Dump the arrays to check them against the model. */
#include "noise.h"
#include "warps.h"

#define TMEM_SECOND_SCORES 2048

/* Each has room for FP16; E4M3 uses the first half. */
BWGMMA_ALIGNED uint32_t q[256], k[2][256], v[256], bias[2][256], scores[2][256], p[256], out[256];
static volatile int smem_is_ready, scores_are_ready, p_is_ready, out_is_ready;
static uint32_t operand_bytes;

static void to_smem(uint32_t offset, const uint32_t *words) {
    for (uint32_t n = 0; n < operand_bytes / 4; n++) ((volatile uint32_t *)(BWGMMA_SMEM + offset))[n] = words[n];
}

static void tensor_warp(void) {
    const uint32_t tiles[2] = {TMEM_C, TMEM_SECOND_SCORES};
    to_tmem(TMEM_A, q, operand_bytes);
    await(&smem_is_ready);
    for (int half = 0; half < 2; half++) {
        to_tmem(tiles[half], bias[half], sizeof bias[half]);
        bwgmma(tiles[half], TMEM_A, BWGMMA_SMEM + half * operand_bytes);
        from_tmem(scores[half], tiles[half], sizeof scores[half]);
    }
    raise(&scores_are_ready);

    await(&p_is_ready);
    from_tmem(p, TMEM_A, operand_bytes);
    bwgmma_zero(TMEM_C, TMEM_A, BWGMMA_SMEM);
    from_tmem(out, TMEM_C, sizeof out);
    raise(&out_is_ready);
    bwgmma_set_lanes(0);
}

int main(void) {
    operand_bytes = bwgmma_read_register(BWGMMA_REG_RESET_FORMAT) == BWGMMA_FP16 ? 1024 : 512;
    fill_with_noise(q, sizeof q, 1);
    fill_with_noise(k, sizeof k, 2);
    fill_with_noise(v, sizeof v, 3);
    fill_with_noise(bias, sizeof bias, 4);
    bwgmma_spawn(1 << TENSOR_WARP, tensor_warp);
    to_smem(0, k[0]);
    to_smem(operand_bytes, k[1]);
    raise(&smem_is_ready);

    await(&scores_are_ready);
    to_smem(0, v);
    bwgmma_set_stride((TMEM_SECOND_SCORES - TMEM_C) / BWGMMA_FRAGMENT);
    tmem_softmax(TMEM_C / BWGMMA_FRAGMENT, TMEM_A / BWGMMA_FRAGMENT);
    raise(&p_is_ready);

    await(&out_is_ready);
    return OK;
}
