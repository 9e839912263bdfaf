/* Makes the calls in calls.h, and prints a line for each job that they start: its program, a bar, and its record. */
#include "bwgmma_driver.h"
#include "mock_tile.h"

static void print_words(uint32_t address, uint32_t fragments) {
    for (uint32_t n = 0; n < 4 * fragments; n++) printf("%u ", ((const uint32_t *)(uintptr_t)address)[n]);
}

static void print_chain(void) {
    uint32_t job[3] = {tile.record, tile.program, tile.sizes};
    do {
        print_words(job[1], job[2] >> 16), printf("| "), print_words(job[0], job[2] & 0xFFFF), printf("\n");
        bool has_links = (job[2] & 0xFFFF) > USUAL_FRAGMENTS;
        const uint32_t *links = (const uint32_t *)(uintptr_t)job[0];
        for (int n = 0; n < 3; n++) job[n] = has_links ? links[n] : 0;
    } while (job[2]);
}

static void make_calls(void) {
#include "calls.h"
}

int main(void) {
    tile.on_start = print_chain;
    on_low_stack(make_calls);
}
