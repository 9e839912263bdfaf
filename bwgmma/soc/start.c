/* What runs before and after `main` in the simulated SoC. The SDRAM starts with the program's data in it. */
#include "bwgmma.h"
#include "bwgmma_driver.h"

#define FINISH (*(volatile uint32_t *)0xF0000000u)

int main(void);
volatile struct { uint32_t cause, pc, status; } soc_ending;

/* VexRiscv's data cache writes through, so there is nothing to clean. This instruction empties all of it. */
static void empty_cache(void) { __asm__ volatile(".word 0x500F" : : : "memory"); }

/* Every trap ends the run. The exit call is one, and leaves its status in a0. */
static void end(uint32_t a0) {
    __asm__ volatile(".insn i 0x73, 2, %0, x0, 0x342" : "=r"(soc_ending.cause)); /* csrr mcause */
    __asm__ volatile(".insn i 0x73, 2, %0, x0, 0x341" : "=r"(soc_ending.pc));    /* csrr mepc */
    soc_ending.status = a0;
    for (;;) FINISH = 1;
}

void soc_begin(void) {
    __asm__ volatile(".insn i 0x73, 1, x0, %0, 0x305" : : "r"(end)); /* csrw mtvec */
    bwgmma_hooks.invalidate_all = empty_cache;
    bwgmma_exit(main());
}

__attribute__((naked, section(".text.start"))) void _start(void) { __asm__("la sp, stack_end; j soc_begin"); }
