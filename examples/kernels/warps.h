/* What the two-warp kernels share: flags in global memory, and moving tiles one fragment at a time. */
#include "bwgmma.h"

#define TENSOR_WARP 2 /* Tensor warp 0. It keeps A at the start of TMEM, and C 1,024 bytes above. */
#define TMEM_A 0
#define TMEM_C 1024
#define MOST_POLLS 16384

enum { OK, TIMED_OUT, WRONG_SCORE, WRONG_TOKEN, WRONG_P, WRONG_RESULT };

static inline void raise(volatile int *flag) { *flag = 1; }

static inline void await(volatile int *flag) {
    for (int polls = 0; !*flag; polls++)
        if (polls == MOST_POLLS) bwgmma_exit(TIMED_OUT);
}

static inline void to_tmem(uint32_t tmem, const void *from, uint32_t bytes) {
    for (uint32_t done = 0; done < bytes; done += BWGMMA_FRAGMENT) tcgen05_cp(tmem + done, BWGMMA_ADDRESS(from) + done);
    tcgen05_cp_wait();
}

static inline void from_tmem(void *to, uint32_t tmem, uint32_t bytes) {
    for (uint32_t done = 0; done < bytes; done += BWGMMA_FRAGMENT) tcgen05_cb(tmem + done, BWGMMA_ADDRESS(to) + done);
    tcgen05_cp_wait();
}

static inline void fill(volatile uint32_t *words, uint32_t value, uint32_t bytes) {
    for (uint32_t n = 0; n < bytes / 4; n++) words[n] = value;
}

static inline int all_equal(const uint32_t *words, uint32_t value, uint32_t bytes) {
    for (uint32_t n = 0; n < bytes / 4; n++)
        if (words[n] != value) return 0;
    return 1;
}
