/* The registers of a tile that computes nothing. The driver is compiled with this header in front of it. */
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>

#define BWGMMA_READ(offset) mock_read(offset)
#define BWGMMA_WRITE(offset, value) mock_write(offset, value)
#define BWGMMA_FENCE() __asm__ volatile("" : : : "memory")

#define CHECK(condition) ((condition) ? (void)0 : fail(#condition, __FILE__, __LINE__))

typedef struct {
    bool is_busy, has_ended;
    uint32_t interrupts, fault, record, program, sizes;
    int ticks_left;      /* Of the running job. */
    int duration;        /* Of the next one. */
    uint32_t next_fault; /* With which it ends, unless it is stopped. */
    int starts;
    void (*on_access)(void), (*on_start)(void), (*on_acknowledge)(void);
} mock_tile;

extern mock_tile tile;
extern char situation[200]; /* Printed if a check fails. */

uint32_t mock_read(uint32_t offset);
void mock_write(uint32_t offset, uint32_t value);
void tick(void);
uint32_t low_bits(const void *start); /* A hook `translate`. */
void on_low_stack(void (*body)(void)); /* The tile reaches that without `translate`. */
void fail(const char *condition, const char *file, int line);
