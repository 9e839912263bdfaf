/* The firmware behind `--cpu`. runner/images.py loads an image and fills `order`, and the runtime does the rest. */
#include "bwgmma_runtime.h"

#define PATIENCE (1u << 31) /* Cycles for a run, which are half a day of simulation. */

typedef struct {
    uint32_t token, cycles, waited;
} step;

struct {
    const void *image;
    uint32_t image_bytes;
    void *work;
    uint32_t work_bytes;
    void **ports; /* A network's inputs, and then its outputs. */
    const uint32_t *prompt;
    uint32_t prompt_length, new_tokens;
    const uint32_t *stops;
    uint32_t stop_count;
    uint32_t *logits; /* Unless it is null, it gets each step's. */
    step *steps;
    /* What comes back. */
    uint32_t step_count, load_cycles;
    const char *reason;
} order;

static bwgmma_network net;

static int infer(void) {
    bwgmma_port port;
    int cause = 0;
    for (uint32_t number = 0; !cause && number < net.inputs; number++) {
        bwgmma_describe(&net, number, &port);
        cause = bwgmma_set_input(&net, port.name, order.ports[number], port.bytes);
    }
    if (!cause) cause = bwgmma_run(&net, PATIENCE);
    for (uint32_t number = net.inputs; !cause && !bwgmma_describe(&net, number, &port); number++)
        cause = bwgmma_get_output(&net, port.name, order.ports[number], port.bytes);
    return cause;
}

static int next_token(void) {
    int cause = bwgmma_append(&net, net.length ? &net.token : order.prompt, net.length ? 1 : order.prompt_length);
    return cause ? cause : bwgmma_run(&net, PATIENCE);
}

static int timed(int (*work)(void)) {
    uint32_t waited = (uint32_t)net.waited, began = bwgmma_cycles();
    int cause = work();
    uint32_t cycles = bwgmma_cycles() - began;
    order.steps[order.step_count++] = (step){net.token, cycles, (uint32_t)net.waited - waited};
    return cause;
}

static int generate(void) {
    while (order.step_count < order.new_tokens) {
        int cause = timed(next_token);
        if (cause) return cause;
        for (uint32_t index = 0; order.logits && index < net.vocabulary; index++)
            __builtin_memcpy(order.logits++, net.logits + index, sizeof(float));
        for (uint32_t index = 0; index < order.stop_count; index++)
            if (order.stops[index] == net.token) return 0;
    }
    return 0;
}

int main(void) {
    /* Python has checked the weights, which a simulated CPU would need hours for. */
    int cause = bwgmma_load(&net, order.image, order.image_bytes, order.work, order.work_bytes, BWGMMA_TRUST_WEIGHTS);
    order.load_cycles = bwgmma_cycles();
    if (!cause) cause = net.context ? generate() : timed(infer);
    order.reason = net.reason;
    return cause;
}
