/* SPDX-License-Identifier: Apache-2.0
 * The runtime of the bwgmma tile. It runs the images that `bwgmma build` writes, through the driver. It is C99 for a
 * little-endian CPU, with no libc, heap or floating point.
 *
 * A function returns 0 or a cause, which is one of the driver's or one of those below. The network's `reason` then says
 * more. The tile must be able to reach the image, the working memory and the `bwgmma_network`. */
#ifndef BWGMMA_RUNTIME_H
#define BWGMMA_RUNTIME_H

#include "bwgmma_driver.h"

#ifdef __cplusplus
extern "C" {
#endif

/* generated */

enum {
    BWGMMA_NOT_AN_IMAGE = 16,
    BWGMMA_IMAGE_CUT,
    BWGMMA_IMAGE_DAMAGED,
    BWGMMA_IMAGE_NEWER,
    BWGMMA_OTHER_TILE,
    BWGMMA_CONTEXT_FULL,
    BWGMMA_NOT_A_NUMBER /* A logit is NaN. */
};

#define BWGMMA_FOREVER UINT64_MAX /* As a limit on cycles. */
#define BWGMMA_TRUST_WEIGHTS 1u   /* For `bwgmma_load`, if something else has checked the image's data. */

/* A loaded image. It must stay in place. */
typedef struct {
    const char *reason;           /* Of the latest cause, as a sentence. */
    uint32_t inputs, outputs;     /* How many a network has. */
    uint32_t vocabulary, context; /* Of a language model, or 0. */
    uint32_t length;              /* Of its text so far, in tokens. */
    /* After a language model's run: */
    uint32_t token;      /* The most likely next one. */
    bool is_end;         /* It is one of the model's end tokens. */
    const float *logits; /* [vocabulary], until the next run. */
    uint64_t waited;     /* The cycles since loading in which the driver had one of its chains. */

    /* The rest is the runtime's. */
    volatile int outcome;
    bool is_loaded, is_in_head;
    const uint8_t *data;
    uint8_t *work;
    uint32_t data_bytes, work_bytes, bases[3];
    struct {
        const uint8_t *start;
        uint32_t rows, row_bytes;
    } sections[BWGMMA_SECTIONS];
    uint32_t inputs_set;                  /* A bit for each. */
    uint32_t cached, block, block_tokens; /* The tokens in the KV cache; the latest block's position and length. */
    uint32_t started_at;
    bwgmma_task task;
} bwgmma_network;

/* The working memory that an image needs. It is 0 if the bytes are too few, or not an image that this runtime knows. */
uint32_t bwgmma_work_bytes(const void *image, size_t image_bytes);

/* Checks an image and the tile, and prepares the working memory. Both start on multiples of 16 bytes, and the working
 * memory on a cache line if the hook `clean` is set. The image is used where it lies, and never changes. */
int bwgmma_load(bwgmma_network *net, const void *image, size_t image_bytes, void *work, size_t work_bytes,
                uint32_t options);

/* An input or an output, as the ONNX file declares it. Its elements lie in row-major order. */
typedef struct {
    const char *name; /* UTF-8 */
    uint32_t type;    /* BWGMMA_TYPE_FLOAT32 and so on, which are ONNX's numbers. */
    uint32_t rank;
    const uint32_t *shape;
    size_t bytes;
} bwgmma_port;

/* The inputs have the numbers from 0, and the outputs follow. */
int bwgmma_describe(bwgmma_network *net, uint32_t number, bwgmma_port *port);

/* These two copy. `bytes` must be the port's, and `values` aligned as its type. An input stays for later runs. */
int bwgmma_set_input(bwgmma_network *net, const char *name, const void *values, size_t bytes);
int bwgmma_get_output(bwgmma_network *net, const char *name, void *values, size_t bytes);

/* Adds tokens to a language model's text: a prompt, or the token that a run gave. The next run reads them. */
int bwgmma_append(bwgmma_network *net, const uint32_t *tokens, uint32_t count);

/* Keeps only so many tokens of the text, and their part of the KV cache. */
int bwgmma_rewind(bwgmma_network *net, uint32_t length);

/* `bwgmma_begin` and then `bwgmma_complete`. */
int bwgmma_run(bwgmma_network *net, uint64_t cycles);

/* Starts a run, which gives a network's outputs or a language model's next token. Until it has ended, start nothing
 * else through the driver. */
int bwgmma_begin(bwgmma_network *net);

/* If the tile has ended a chain, it starts the next or finishes the run. Returns BWGMMA_RUNNING, or the run's outcome.
 * After `bwgmma_enable_interrupt(true)` the handler of `irq` calls it, and nothing else may. */
int bwgmma_advance(bwgmma_network *net);

/* Returns the run's outcome, or BWGMMA_TIMED_OUT after so many of the tile's cycles. The run then goes on. */
int bwgmma_complete(bwgmma_network *net, uint64_t cycles);

/* Ends a run, which can then be begun again. Returns 0 once the tile is idle, or BWGMMA_TIMED_OUT if its bus hangs. */
int bwgmma_cancel(bwgmma_network *net, uint32_t cycles);

#ifdef __cplusplus
}
#endif

#endif
