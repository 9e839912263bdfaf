/* D = A @ B in E4M3 for the default tile, with the bits of `bwgmma.gemm`. Set the sizes with -D.
 * Rows are filled up with zeros to multiples of 16 for M and N, and of 32 for K. */
#include "bwgmma.h"
#include "noise.h"

#ifndef M
#define M 64
#define N 128
#define K 256
#endif

#define OPERAND 512
#define C_TILE 1024
#define PANEL 4      /* Columns of tiles that share each A. */
#define A_SLOTS 48   /* From the start of TMEM. */
#define TMEM_C 24576 /* Two panels' worth. */
#define B_SLOTS 128

static void copy_in(uint32_t local, const void *from, uint32_t rows, uint32_t row_bytes, uint32_t stride) {
    bwgmma_set_load_stride(stride);
    bwgmma_copy_in(BWGMMA_SHAPE(rows, row_bytes), local, BWGMMA_ADDRESS(from));
}

/* The tile keeps every access in order, so the only wait is the one before the CPU looks at the result. */
void gemm(float *d, const uint8_t *a, const uint8_t *b, uint32_t m, uint32_t n, uint32_t k) {
    const uint32_t steps = k / 32, b_stays = PANEL * steps <= B_SLOTS;
    uint32_t a_slot = 0, c_half = 0;
    bwgmma_set_store_stride(4 * n);
    for (uint32_t left = 0; left < n; left += 16 * PANEL) {
        const uint32_t columns = n - left < 16 * PANEL ? (n - left) / 16 : PANEL;
        for (uint32_t top = 0; top < m; top += 16, c_half ^= 1) {
            const uint32_t c = TMEM_C + c_half * PANEL * C_TILE;
            for (uint32_t step = 0; step < steps; step++) {
                const uint32_t a_tile = a_slot * OPERAND;
                a_slot = a_slot + 1 == A_SLOTS ? 0 : a_slot + 1;
                copy_in(a_tile, a + top * k + 32 * step, 16, 32, k);
                for (uint32_t j = 0; j < columns; j++) {
                    const uint32_t b_tile = BWGMMA_SMEM + (step * PANEL + j) % B_SLOTS * OPERAND;
                    if (top == 0 || !b_stays) copy_in(b_tile, b + 32 * step * n + left + 16 * j, 32, 16, n);
                    if (step) bwgmma(c + j * C_TILE, a_tile, b_tile);
                    else bwgmma_zero(c + j * C_TILE, a_tile, b_tile);
                }
            }
            for (uint32_t j = 0; j < columns; j++)
                bwgmma_copy_out(BWGMMA_SHAPE(16, 64), c + j * C_TILE, BWGMMA_ADDRESS(d + top * n + left + 16 * j));
        }
    }
    tcgen05_cp_wait();
}

_Static_assert(M % 16 == 0 && N % 16 == 0 && K % 32 == 0, "M and N must be multiples of 16, and K of 32");
BWGMMA_ALIGNED uint8_t a[M * K], b[K * N];
BWGMMA_ALIGNED float d[M * N];

int main(void) {
    fill_with_noise(a, sizeof a, 1);
    fill_with_noise(b, sizeof b, 2);
    gemm(d, a, b, M, N, K);
    return 0;
}
