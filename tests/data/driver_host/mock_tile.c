#include "mock_tile.h"

#include <ucontext.h>

#include "bwgmma_driver.h"
#include "registers.h"

mock_tile tile = {.on_access = tick};
char situation[200];

void fail(const char *condition, const char *file, int line) {
    printf("%s:%d: %s does not hold. %s\n", file, line, condition, situation);
    exit(1);
}

uint32_t low_bits(const void *start) { return (uintptr_t)start & 0x0FFFFFFF; }

void on_low_stack(void (*body)(void)) {
    static char stack[1 << 18];
    static ucontext_t inside, outside;
    getcontext(&inside);
    inside.uc_stack.ss_sp = stack, inside.uc_stack.ss_size = sizeof stack, inside.uc_link = &outside;
    makecontext(&inside, body, 0);
    swapcontext(&outside, &inside);
}

static void end_job(uint32_t fault) { tile.is_busy = false, tile.has_ended = true, tile.fault = fault; }

void tick(void) {
    if (tile.is_busy && tile.ticks_left-- <= 0) end_job(tile.next_fault);
}

uint32_t mock_read(uint32_t offset) {
    tile.on_access();
    switch (offset) {
    case BWGMMA_AT_STATUS: return tile.is_busy * BWGMMA_BUSY | tile.has_ended * BWGMMA_JOB_ENDED;
    case BWGMMA_AT_INTERRUPTS: return tile.interrupts;
    case BWGMMA_AT_JOB_FAULT: return tile.fault;
    case BWGMMA_AT_JOB_FAULT_RECORD: return tile.fault ? tile.record : 0;
    case BWGMMA_AT_JOB_FAULT_PLACE: return tile.fault;
    case BWGMMA_AT_IDENTITY: return BWGMMA_IDENTITY;
    case BWGMMA_AT_TMEM_BYTES: return 1 << 15;
    case BWGMMA_AT_SMEM_BYTES: return 1 << 16;
    default: return 0xFFFF; /* Every format and feature. */
    }
}

void mock_write(uint32_t offset, uint32_t value) {
    tile.on_access();
    if (offset == BWGMMA_AT_INTERRUPTS) tile.interrupts = value;
    if (offset == BWGMMA_AT_JOB_RECORD) tile.record = value;
    if (offset == BWGMMA_AT_JOB_PROGRAM) tile.program = value;
    if (offset == BWGMMA_AT_CONTROL && value & BWGMMA_STOP_JOB && tile.is_busy) end_job(BWGMMA_FAULT_STOPPED);
    if (offset == BWGMMA_AT_CONTROL && value & BWGMMA_ACKNOWLEDGE_JOB) {
        if (tile.has_ended && tile.on_acknowledge) tile.on_acknowledge();
        tile.has_ended = false, tile.fault = 0;
    }
    if (offset == BWGMMA_AT_JOB_START) {
        CHECK(!tile.is_busy && !tile.has_ended);
        tile.is_busy = true, tile.ticks_left = tile.duration, tile.sizes = value, tile.starts++;
        if (tile.on_start) tile.on_start();
    }
}
