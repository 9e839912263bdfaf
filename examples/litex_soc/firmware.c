/* One GEMM through the driver, on LiteX's VexRiscv. run.py defines the sizes and where the matrices lie. */
#include <generated/csr.h>
#include <generated/mem.h>
#include <system.h>

#include "bwgmma_driver.h"

static void put(char letter) {
    while (uart_txfull_read()) {}
    uart_rxtx_write(letter);
}

static void print(const char *name, uint32_t value) {
    while (*name) put(*name++);
    put(' ');
    for (int shift = 28; shift >= 0; shift -= 4) put("0123456789abcdef"[value >> shift & 15]);
    put('\n');
}

/* The data cache writes through, so there is nothing to clean. */
static void invalidate(void *start, size_t bytes) {
    (void)start, (void)bytes;
    flush_cpu_dcache();
}

void run(void) {
    bwgmma_hooks.invalidate = invalidate;
    const bwgmma_gemm_job job = {
        .m = JOB_M, .n = JOB_N, .k = JOB_K, .b_transposed = JOB_B_TRANSPOSED,
        .a = (void *)JOB_A, .b = (void *)JOB_B, .d = (void *)JOB_D,
    };
    /* This puts the old word into the cache, where it would stay but for the hook. */
    volatile uint32_t *last = (uint32_t *)JOB_D + JOB_M * JOB_N - 1;
    (void)*last;

    uint32_t start = bwgmma_cycles();
    int status = bwgmma_gemm(&job);
    uint32_t cycles = bwgmma_cycles() - start;

    /* The tile reaches the SDRAM alone. Were this address to wrap round, the job would spoil the result. */
    const bwgmma_gemm_job outside = {
        .m = 1, .n = 16, .k = 16, .a = job.b, .b = job.b, .d = (void *)(JOB_D + MAIN_RAM_SIZE),
    };
    print("last", *last);
    print("outside", bwgmma_gemm(&outside));
    print("status", status);
    print("cycles", cycles);
    while (!uart_txempty_read()) {}

    dump_base_write(JOB_D - MAIN_RAM_BASE);
    dump_length_write(4 * JOB_M * JOB_N + 4096); /* It is done once it has asked for all, so it asks for more. */
    dump_enable_write(1);
    while (!dump_done_read()) {}
    sim_finish_write(1);
    for (;;) {}
}

/* The SDRAM starts with the program's data in it, so only the stack is left to set up. */
__attribute__((naked, section(".text.start"))) void _start(void) {
    __asm__("li sp, %0; j run" : : "i"(JOB_STACK));
}
