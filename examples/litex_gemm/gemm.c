/* One GEMM through the driver. run.py defines the sizes, and the file that holds A and then B. */
#include "bwgmma_driver.h"

extern const uint8_t operands[];
__asm__(".data; .balign 16; .globl operands; operands: .incbin " OPERANDS "; .text");
uint32_t d[M * N] BWGMMA_ALIGNED;
struct { uint32_t cycles, last_word, outside; } report;

int main(void) {
    const bwgmma_gemm_job job = {
        .m = M, .n = N, .k = K, .a = operands, .b = operands + M * K, .d = d, .b_transposed = B_TRANSPOSED,
    };
    /* This puts the old word into the cache, where it would stay but for the driver's hook. */
    volatile uint32_t *last = &d[M * N - 1];
    (void)*last;

    uint32_t start = bwgmma_cycles();
    int status = bwgmma_gemm(&job);
    report.cycles = bwgmma_cycles() - start;
    report.last_word = *last;

    /* The tile reaches the SDRAM alone. Were this address to wrap round, the job would spoil the result. */
    const bwgmma_gemm_job outside = {
        .m = 1, .n = 16, .k = 16, .a = job.b, .b = job.b, .d = (void *)((uintptr_t)d + SDRAM_BYTES),
    };
    report.outside = bwgmma_gemm(&outside);
    return status;
}
