/* Firmware that classifies a photo. Compile it in the folder that has resnet18.bwg and photo.bin. */
#include "bwgmma_runtime.h"

enum { CLASSES = 1000, WORK_BYTES = 4 << 20 }; /* At least the working memory that `bwgmma build` reports. */

#ifndef LOAD_FLAGS
#define LOAD_FLAGS 0
#endif

/* The bytes of a file, from `name` up to `name_end`. */
#define EMBED(name, file) \
    __asm__(".pushsection .rodata; .balign 16; " #name ": .incbin \"" file "\"; " #name "_end: .popsection"); \
    extern const uint8_t name[], name##_end[]

EMBED(image, "resnet18.bwg");
EMBED(photo, "photo.bin");

BWGMMA_ALIGNED static uint8_t work[WORK_BYTES];
static bwgmma_network net;
float logits[CLASSES];
uint32_t best, run_cycles;

int main(void) {
    int fault = bwgmma_load(&net, image, image_end - image, work, sizeof work, LOAD_FLAGS);
    if (!fault) fault = bwgmma_set_input(&net, "photo", photo, photo_end - photo);
    uint32_t start = bwgmma_cycles();
    if (!fault) fault = bwgmma_run(&net, BWGMMA_FOREVER);
    run_cycles = bwgmma_cycles() - start;
    if (!fault) fault = bwgmma_get_output(&net, "logits", logits, sizeof logits);
    if (fault) return fault; /* net.reason says why. */

    for (uint32_t n = 1; n < CLASSES; n++) {
        if (logits[n] > logits[best]) best = n;
    }
    return 0;
}
