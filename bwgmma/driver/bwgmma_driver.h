/* SPDX-License-Identifier: Apache-2.0
 * The driver of the bwgmma tile: C99 for any 32-bit CPU, with no custom opcode, libc, heap or floating point.
 *
 * A field that is left at zero means what the Python function does by default. Every row starts on a multiple of 16
 * bytes. A result must not overlap an operand, except that `c` may be `d`. The tile reads the operands, the tasks and
 * the driver's constants through `m_axi`. The driver is for one thread, and for an interrupt handler that polls. */
#ifndef BWGMMA_DRIVER_H
#define BWGMMA_DRIVER_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/* generated */

#define BWGMMA_ALIGNED __attribute__((aligned(16)))
#define BWGMMA_RUNNING (-1)       /* The tasks that were started last have yet to be polled to their end. */
#define BWGMMA_SHARED 0xFFFFFFFFu /* As an operand's batch or head stride: all of them use the same one. */

/* What shares an FP32 scale: all elements, a row, or each 128 along a row; or FP8 has no scales, and saturates. */
enum { BWGMMA_TENSOR = 1, BWGMMA_ROWWISE, BWGMMA_BLOCK128, BWGMMA_UNSCALED };

/* d = activation(scales (a b) + c + bias). Strides count elements, and 0 is dense. */
typedef struct {
    uint32_t m, n, k;
    const void *a, *b; /* Row-major; b is [n][k] if b_transposed, which FP4 must be. FP4 needs an even k. */
    void *d;
    uint32_t lda, ldb, ldd; /* From one row to the next. */
    bool b_transposed;
    const void *c; /* In the format of d, unless `c_format` says otherwise. */
    uint32_t ldc;
    uint8_t a_format, b_format; /* BWGMMA_E4M3 by default. */
    uint8_t d_format;           /* BWGMMA_FP32 by default, or BWGMMA_INT32 for integers. */
    bool saturate;              /* Integers wrap without it. */
    uint32_t batch;
    uint32_t a_batch_stride, b_batch_stride, c_batch_stride, d_batch_stride;
    bool short_bursts; /* Set it if memory is as quick with those as with long ones, as SRAM is. */

    /* The rest needs the vector unit, FP8 operands and no batch, as a `d_format` of BWGMMA_BF16 does. */
    float scale;                      /* Any finite number, and 1 by default. */
    const float *a_scales, *b_scales; /* [m] and [n], either of which may be left out. */
    const float *bias;                /* [n] */
    uint8_t activation;               /* BWGMMA_RELU, BWGMMA_SILU, BWGMMA_GELU or BWGMMA_GELU_TANH. */
    uint8_t c_format;                 /* BWGMMA_FP32 or BWGMMA_BF16. It is the first by default if d is FP8. */
    /* BWGMMA_ROWWISE by default. With BWGMMA_BLOCK128 both scales have a row for each 128 of k: they are [blocks][m],
     * and [blocks][ceil(n / 128)] or, with `b_scales_per_column`, [blocks][n]. A k up to 128 needs the latter. */
    uint8_t recipe;
    bool b_scales_per_column;
    uint32_t ld_a_scales, ld_b_scales;

    /* With `d_scales` or `d_recipe`, d is FP8: BWGMMA_E4M3 by default, in the operands' recipe by default. */
    uint8_t d_recipe;
    float *d_scales; /* As `bwgmma_quantize` writes them, which is as the next product takes its `a_scales`. */
    uint32_t ld_d_scales;
    float *workspace; /* `d_scales` need it: m rows, each of d's columns up to a multiple of 4. */

    /* It joins the halves, p and q, of each 64 columns, so n is a multiple of 64. With BWGMMA_GATED they become d's 32
     * columns activation(p) q. With BWGMMA_ROTARY, which takes no c, they become p cos - q sin and q cos + p sin. */
    uint8_t pairing;
    const void *angles;     /* BF16 [m][angle_columns]: 32 cosines, then 32 sines, and so on. They repeat along n. */
    uint32_t angle_columns; /* A multiple of 64, and 64 by default. */
    uint32_t ld_angles;
    uint32_t rotated; /* The columns from this multiple of 64 on stay as they are. It is n by default. */
} bwgmma_gemm_job;

/* x, after any norm, is about codes * scales. It needs the vector unit. */
typedef struct {
    uint32_t rows, columns;
    const void *x;
    void *codes;
    float *scales; /* [rows], even if they are all the same; with BWGMMA_BLOCK128, [ceil(columns / 128)][rows]. */
    uint32_t ldx, ld_codes, ld_scales;
    uint8_t x_format;      /* BWGMMA_FP32 by default, or BWGMMA_BF16. */
    uint8_t format;        /* Of the codes, FP8: BWGMMA_E4M3 by default. */
    uint8_t recipe;        /* BWGMMA_ROWWISE by default, BWGMMA_TENSOR or BWGMMA_BLOCK128. */
    uint8_t rounding;      /* BWGMMA_ROUND_NEAREST_EVEN by default, _TOWARD_ZERO or _STOCHASTIC. */
    uint32_t seed, offset; /* Indices count from `offset` along rows, both taken in multiples of 32. */
    const float *norm_weight, *norm_bias; /* [columns]. A weight asks for RMSNorm, and with a bias for LayerNorm. */
    float epsilon;
} bwgmma_quantize_job;

/* The strides of one operand of attention. By default it is [batch][heads][rows][size]. */
typedef struct {
    uint32_t row, head, batch;
} bwgmma_strides;

/* out = softmax(scale q k^T + bias) v, from FP8. Where only `window` or `bias` hides a key, its K and V must be finite. */
typedef struct {
    uint32_t queries, keys, head_size;
    const void *q, *k, *v;
    void *out;
    bool causal;         /* The last query sees the last key. */
    uint32_t value_size; /* `head_size` by default. */
    uint32_t heads, batch;
    bwgmma_strides q_strides, k_strides, v_strides, out_strides;
    uint8_t q_format, k_format, v_format; /* BWGMMA_E4M3 by default. */
    float scale;                          /* 1 / sqrt(head_size) by default. */
    uint32_t block;                       /* Keys at a time: 128 by default, and at most 256. */
    uint32_t key_heads;                   /* Of k and v, `heads` by default. Head h uses h / (heads / key_heads). */
    uint32_t window;                      /* A query sees only so many keys, up to its own. It implies `causal`. */
    const float *bias;                    /* [batch][heads][queries][keys]. It needs a `block` that 4 divides. */
    bwgmma_strides bias_strides;          /* Even its rows may be BWGMMA_SHARED. */
    uint8_t out_format;                   /* BWGMMA_FP32 by default, or BWGMMA_BF16. */
} bwgmma_attention_job;

/* Each returns 0 once the result is in memory, or the cause of a fault. A job that is refused writes nothing;
 * after BWGMMA_FAULT_BUS or BWGMMA_FAULT_RANGE, which the tile finds on its way, the result is undefined. */
int bwgmma_gemm(const bwgmma_gemm_job *job);
int bwgmma_quantize(const bwgmma_quantize_job *job);
int bwgmma_attention(const bwgmma_attention_job *job);

/* A job that is ready to start, as often as you like. It must stay in place while it runs. */
typedef struct bwgmma_task {
    uint32_t record[BWGMMA_RECORD_WORDS] BWGMMA_ALIGNED;
    struct bwgmma_task *next; /* Set it, and the tile goes on to that task by itself. The rest is the driver's. */
    const uint32_t *program;
    uint32_t sizes, outer, other_count, later_count;
    struct {
        const void *start;
        uint32_t rows, row_bytes, pitch, inner;
    } spans[4];
    struct {
        const void *start;
        uint32_t bytes;
        bool is_written;
    } others[9];
    uint32_t later[2][BWGMMA_RECORD_WORDS] BWGMMA_ALIGNED; /* Jobs that quantise what `record` has left. */
} bwgmma_task;

/* Each returns 0, or why the job is refused. Unlike the calls above, they refuse a size of 0. */
int bwgmma_prepare_gemm(bwgmma_task *task, const bwgmma_gemm_job *job);
int bwgmma_prepare_quantize(bwgmma_task *task, const bwgmma_quantize_job *job);
int bwgmma_prepare_attention(bwgmma_task *task, const bwgmma_attention_job *job);

/* Starts a task and those that follow it. Returns 0, or BWGMMA_RUNNING. */
int bwgmma_start(bwgmma_task *first);

/* Returns BWGMMA_RUNNING, or else 0 or the cause of a fault. The call that finds the end also takes back `irq`. */
int bwgmma_poll(void);

/* Polls until the end. */
int bwgmma_finish(void);

/* Ends the tasks early, and returns as `bwgmma_finish` does. The results of the unfinished ones are undefined. */
int bwgmma_stop(void);

/* After a fault: the task that had it, and in `place`, if that is given, the word of its program. */
const bwgmma_task *bwgmma_failed_task(uint32_t *place);

/* Whether the end of the tasks raises `irq`. The blocking calls never do. */
void bwgmma_enable_interrupt(bool enabled);

/* The tile's clock. It wraps around. */
uint32_t bwgmma_cycles(void);

/* Each may be left null. */
typedef struct {
    void (*clean)(const void *start, size_t bytes); /* Writes the cache's lines back, before the tile starts. */
    void (*invalidate)(void *start, size_t bytes);  /* Drops a result's lines, once the tile has ended. */
    uint32_t (*translate)(const void *start);       /* The address on `m_axi`, where each operand is in one piece. */
} bwgmma_system_hooks;

extern bwgmma_system_hooks bwgmma_hooks;

#ifdef __cplusplus
}
#endif

#endif
