/* FlashAttention in E4M3 for the default tile, with the bits of `bwgmma.attention` at block 128.
 * The head size is 32 or 64. Arrays have room for rows up to the next multiple of 32. */
#include "bwgmma.h"
#include "noise.h"

#ifndef QUERIES
#define QUERIES 40
#define KEYS 300
#define HEAD 64
#define CAUSAL 1
#endif

#define BLOCK 128
#define OPERAND 512
#define C_TILE 1024
/* Two of each, in different regions of TMEM. */
#define TMEM_SCORES(n) ((n) % 2 * 8192)
#define TMEM_OUT(n) (16384 + (n) % 2 * 4096)
#define TMEM_STATE(n) (24576 + (n) % 2 * 2304)
#define TMEM_Q(n) (29696 + (n) % 2 * 1024)

typedef struct {
    int strip, first_key, keys, is_last;
    uint32_t state;
} Step;

typedef struct {
    float *out;
    const uint8_t *q, *k, *v;
    int queries, keys, head, causal;
} Problem;

static int min(int x, int y) { return x < y ? x : y; }

/* K and V pass through SMEM as through a ring. */
static uint32_t fetch(const uint8_t *from, uint32_t rows, uint32_t row_bytes) {
    static uint32_t slot;
    const uint32_t local = BWGMMA_SMEM + slot++ % 128 * OPERAND;
    bwgmma_copy_in(BWGMMA_SHAPE(rows, row_bytes), local, BWGMMA_ADDRESS(from));
    return local;
}

static void multiply(uint32_t c, uint32_t a, uint32_t b, int is_first) {
    if (is_first) bwgmma_zero(c, a, b);
    else bwgmma(c, a, b);
}

static void score(const Problem *p, const Step *step, uint32_t scores) {
    bwgmma_set_b_transposed(1);
    for (int key = 0; key < step->keys; key += 16)
        for (int part = 0; part < p->head / 32; part++) {
            const uint32_t k = fetch(p->k + (step->first_key + key) * p->head + 32 * part, 16, 32);
            multiply(scores + key / 16 * C_TILE, TMEM_Q(step->strip) + part * OPERAND, k, part == 0);
        }
}

static void accumulate(const Problem *p, const Step *step) {
    const uint32_t out = TMEM_OUT(step->strip), tiles = p->head / 16;
    if (step->first_key) bwgmma_rescale(tiles, out, step->state);
    bwgmma_set_b_transposed(0);
    for (int key = 0; key < step->keys; key += 32)
        for (uint32_t tile = 0; tile < tiles; tile++) {
            const uint32_t v = fetch(p->v + (step->first_key + key) * p->head + 16 * tile, 32, 16);
            multiply(out + tile * C_TILE, step->state + BWGMMA_STATE_BYTES + key / 32 * OPERAND, v, step->first_key + key == 0);
        }
    if (!step->is_last) return;
    bwgmma_normalize(tiles, out, step->state);
    for (uint32_t tile = 0; tile < tiles; tile++)
        bwgmma_copy_out(BWGMMA_SHAPE(16, 64), out + tile * C_TILE, BWGMMA_ADDRESS(p->out + 16 * (step->strip * p->head + tile)));
}

/* `scale` is the bits of an FP32 number. Each step's P V comes after the next one's scores, to hide softmax. */
void attention(const Problem *p, uint32_t scale) {
    const int diagonal = p->causal ? p->keys - p->queries : p->keys;
    Step waiting = {0};
    uint32_t count = 0;
    bwgmma_set_scale(scale);
    bwgmma_set_boost(1);
    bwgmma_set_load_stride(p->head);
    bwgmma_set_store_stride(4 * p->head);
    for (int strip = 0; 16 * strip < p->queries; strip++) {
        for (int part = 0; part < p->head / 32; part++)
            bwgmma_copy_in(BWGMMA_SHAPE(16, 32), TMEM_Q(strip) + part * OPERAND, BWGMMA_ADDRESS(p->q + 16 * strip * p->head + 32 * part));
        int reach = min(min(16 * strip + 16, p->queries) + diagonal, p->keys);
        if (reach < 1) reach = 1; /* One masked key makes the tile write this strip's zeros. */
        for (int first = 0; first < reach; first += BLOCK, count++) {
            const Step step = {strip, first, min(reach - first, BLOCK), reach - first <= BLOCK, TMEM_STATE(count)};
            score(p, &step, TMEM_SCORES(count));
            bwgmma_set_keys(step.keys);
            bwgmma_set_diagonal(-min(-min(16 * strip + diagonal - first, BLOCK), BLOCK));
            if (first) bwgmma_softmax_next(waiting.state, TMEM_SCORES(count), step.state);
            else bwgmma_softmax_first(TMEM_SCORES(count), step.state);
            if (waiting.keys) accumulate(p, &waiting);
            waiting = step;
        }
    }
    accumulate(p, &waiting);
    tcgen05_cp_wait();
}

#define ROOM(rows) (((rows) + 31) / 32 * 32 * HEAD)
_Static_assert(HEAD == 32 || HEAD == 64, "the buffers hold a head size of 32 or 64");
BWGMMA_ALIGNED uint8_t q[ROOM(QUERIES)], k[ROOM(KEYS)], v[ROOM(KEYS)];
BWGMMA_ALIGNED float out[ROOM(QUERIES)];

int main(void) {
    fill_with_noise(q, QUERIES * HEAD, 1);
    fill_with_noise(k, KEYS * HEAD, 2);
    fill_with_noise(v, KEYS * HEAD, 3);
    const Problem problem = {out, q, k, v, QUERIES, KEYS, HEAD, CAUSAL};
    attention(&problem, HEAD == 64 ? 0x3E000000 : 0x3E3504F3); /* 1 / sqrt(HEAD) */
    return 0;
}
