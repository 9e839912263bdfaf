/* One Llama layer in the recipe `rowwise`, as one chain of jobs: the CPU starts it and does no arithmetic.
 * They are the steps of a prompt in `bwgmma generate`. Noise stands in for a checkpoint. It runs on any CPU. */
#include "bwgmma_driver.h"
#include "noise.h"

enum { TOKENS = 20, WIDTH = 128, HEADS = 2, KEY_HEADS = 1, HEAD = 64, HIDDEN = 96 };
enum { K_AT = HEADS * HEAD, V_AT = K_AT + KEY_HEADS * HEAD, QKV = V_AT + KEY_HEADS * HEAD, KV = QKV - K_AT };

/* E4M3 weights [outputs][inputs], with a scale for each output. The rows of the gate and of the up projection take
 * turns, 32 at a time. Q, K and V are stored without scales, so any fixed ones belong in `qkv_scales`. */
BWGMMA_ALIGNED uint8_t qkv_weights[QKV][WIDTH], out_weights[WIDTH][K_AT];
BWGMMA_ALIGNED uint8_t gate_up_weights[2 * HIDDEN][WIDTH], down_weights[WIDTH][HIDDEN];
BWGMMA_ALIGNED float qkv_scales[QKV], out_scales[WIDTH], gate_up_scales[2 * HIDDEN], down_scales[WIDTH];
BWGMMA_ALIGNED float norms[2][WIDTH];
BWGMMA_ALIGNED uint16_t angles[TOKENS][HEAD]; /* BF16: each position's 32 cosines, and then its sines. */

BWGMMA_ALIGNED uint16_t x[TOKENS][WIDTH], y[TOKENS][WIDTH]; /* BF16: the layer's input and its output. */
BWGMMA_ALIGNED uint8_t cache[TOKENS][KV];                   /* Each token's K and V, which later tokens need too. */
uint32_t cycles;

static BWGMMA_ALIGNED uint8_t codes[TOKENS][WIDTH], queries[TOKENS][K_AT];
static BWGMMA_ALIGNED uint16_t attended[TOKENS][K_AT], hidden[TOKENS][HIDDEN];
static BWGMMA_ALIGNED float scales[TOKENS], maxima[TOKENS];

#define QUANTIZE(from, count) \
    .rows = TOKENS, .columns = count, .x = from, .x_format = BWGMMA_BF16, .codes = codes, .scales = scales
#define LINEAR(name, outputs, inputs) \
    .m = TOKENS, .n = outputs, .k = inputs, .a = codes, .b = name##_weights, .b_transposed = true, \
    .a_scales = scales, .b_scales = name##_scales

static const bwgmma_quantize_job first_norm = {QUANTIZE(x, WIDTH), .norm_weight = norms[0], .epsilon = 1e-5f};
static const bwgmma_gemm_job project = {
    LINEAR(qkv, QKV, WIDTH), .pairing = BWGMMA_ROTARY, .angles = angles, .rotated = V_AT,
    .d = queries, .second_d = cache, .split = K_AT, .d_recipe = BWGMMA_UNSCALED,
};
static const bwgmma_attention_job attend = {
    .queries = TOKENS, .keys = TOKENS, .head_size = HEAD, .heads = HEADS, .key_heads = KEY_HEADS, .causal = true,
    .q = queries, .k = cache, .v = &cache[0][V_AT - K_AT], .out = attended, .out_format = BWGMMA_BF16,
    .q_strides = {K_AT, HEAD, 0}, .k_strides = {KV, HEAD, 0}, .v_strides = {KV, HEAD, 0},
    .out_strides = {K_AT, HEAD, 0},
};
static const bwgmma_quantize_job narrow = {QUANTIZE(attended, K_AT)};

/* Each of the next two products finds the maxima that the quantisation behind it needs. */
static const bwgmma_gemm_job mix = {
    LINEAR(out, WIDTH, K_AT), .c = x, .d = y, .d_format = BWGMMA_BF16, .maxima = maxima, .maxima_weights = norms[1],
};
static const bwgmma_quantize_job second_norm = {
    QUANTIZE(y, WIDTH), .norm_weight = norms[1], .epsilon = 1e-5f, .maxima = maxima,
};
static const bwgmma_gemm_job up = {
    LINEAR(gate_up, 2 * HIDDEN, WIDTH), .pairing = BWGMMA_GATED, .activation = BWGMMA_SILU,
    .d = hidden, .d_format = BWGMMA_BF16, .maxima = maxima,
};
static const bwgmma_quantize_job narrow_hidden = {QUANTIZE(hidden, HIDDEN), .maxima = maxima};
static const bwgmma_gemm_job down = {LINEAR(down, WIDTH, HIDDEN), .c = y, .d = y, .d_format = BWGMMA_BF16};

/* Noise in the bits `varied`, beside the bits `fixed`. */
static void fill(void *data, uint32_t bytes, uint32_t varied, uint32_t fixed) {
    static uint32_t seed;
    fill_with_noise(data, bytes, ++seed);
    for (uint32_t *word = data; bytes; bytes -= 4, word++) *word = (*word & varied) | fixed;
}
#define FILL_LAYER(name, seed) \
    fill_with_noise(name##_weights, sizeof name##_weights, seed), \
    fill(name##_scales, sizeof name##_scales, 0x007FFFFF, 0x3D800000) /* From 1/16 to 1/8. */

int main(void) {
    FILL_LAYER(qkv, 101), FILL_LAYER(out, 102), FILL_LAYER(gate_up, 103), FILL_LAYER(down, 104);
    fill(norms, sizeof norms, 0x007FFFFF, 0x3F800000);
    fill(angles, sizeof angles, 0x807F807F, 0x3F003F00);
    fill(x, sizeof x, 0x81FF81FF, 0x3E003E00);

    static bwgmma_task tasks[9];
    int fault = bwgmma_prepare_quantize(&tasks[0], &first_norm);
    if (!fault) fault = bwgmma_prepare_gemm(&tasks[1], &project);
    if (!fault) fault = bwgmma_prepare_attention(&tasks[2], &attend);
    if (!fault) fault = bwgmma_prepare_quantize(&tasks[3], &narrow);
    if (!fault) fault = bwgmma_prepare_gemm(&tasks[4], &mix);
    if (!fault) fault = bwgmma_prepare_quantize(&tasks[5], &second_norm);
    if (!fault) fault = bwgmma_prepare_gemm(&tasks[6], &up);
    if (!fault) fault = bwgmma_prepare_quantize(&tasks[7], &narrow_hidden);
    if (!fault) fault = bwgmma_prepare_gemm(&tasks[8], &down);
    if (fault) return fault;
    for (int n = 0; n < 8; n++) tasks[n].next = &tasks[n + 1];

    uint32_t start = bwgmma_cycles();
    bwgmma_start(tasks);
    fault = bwgmma_finish();
    cycles = bwgmma_cycles() - start;
    return fault;
}
