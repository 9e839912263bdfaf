/* Test data. Clearing the top exponent bit of every byte keeps E4M3, FP16 and FP32 numbers below 2. */
#include <stdint.h>

static inline void fill_with_noise(void *data, uint32_t bytes, uint32_t seed) {
    uint32_t *words = (uint32_t *)data, state = seed * 0x9E3779B9u;
    for (uint32_t n = 0; n < bytes / 4; n++) {
        state ^= state << 13;
        state ^= state >> 17;
        state ^= state << 5;
        words[n] = (state & 0xBFBFBFBFu) | 0x20202020u;
    }
}
