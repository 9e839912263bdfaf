/* A ragged GEMM and then causal attention through the driver, as one chain of jobs. It runs on any CPU. */
#include "bwgmma_driver.h"
#include "noise.h"

enum { M = 20, N = 40, K = 100, ROW = 112, TOKENS = 24, HEAD = 32 };

BWGMMA_ALIGNED uint8_t x[M][ROW], weights[N][ROW], qkv[3][TOKENS][HEAD];
BWGMMA_ALIGNED float y[M][N], out[TOKENS][HEAD];
uint32_t cycles;

static const bwgmma_gemm_job product = {
    .m = M, .n = N, .k = K, .a = x, .lda = ROW, .b = weights, .ldb = ROW, .b_transposed = true, .d = y,
};
static const bwgmma_attention_job attention = {
    .queries = TOKENS, .keys = TOKENS, .head_size = HEAD,
    .q = qkv[0], .k = qkv[1], .v = qkv[2], .out = out, .causal = true,
};

int main(void) {
    static bwgmma_task first, second;
    fill_with_noise(x, sizeof x, 1);
    fill_with_noise(weights, sizeof weights, 2);
    fill_with_noise(qkv, sizeof qkv, 3);

    int fault = bwgmma_prepare_gemm(&first, &product);
    if (!fault) fault = bwgmma_prepare_attention(&second, &attention);
    if (fault) return fault;
    first.next = &second;

    uint32_t start = bwgmma_cycles();
    bwgmma_start(&first);
    /* The CPU is free here. */
    fault = bwgmma_finish();
    cycles = bwgmma_cycles() - start;
    return fault;
}
