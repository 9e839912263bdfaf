/* Seeded damage to `image.bwg`. Every array is as small as it may be, so that the sanitisers see any stray access. */
#include <string.h>

#include "bwgmma_runtime.c"
#include "mock_tile.h"

#define MAX_BYTES (1 << 22)

static uint8_t original[MAX_BYTES] BWGMMA_ALIGNED;
static size_t size;
static bwgmma_network network;
static uint32_t seed = 1;

static uint32_t below(uint32_t limit) {
    seed ^= seed << 13, seed ^= seed >> 17, seed ^= seed << 5;
    return seed % limit;
}

static uint8_t *copy_of(size_t bytes) { return memcpy(malloc(bytes), original, bytes); }

/* All that a program would do with it. The mock tile computes nothing. */
static void use(void) {
    bwgmma_port port;
    uint32_t tokens[40];
    for (int is_after = 0; is_after < 2; is_after++) {
        for (uint32_t n = 0; !bwgmma_describe(&network, n, &port); n++) {
            if (port.bytes > MAX_BYTES || (n >= network.inputs) != is_after) continue;
            void *values = calloc(port.bytes, 1);
            for (uint32_t axis = 0; axis < port.rank; axis++) seed += !port.shape[axis];
            is_after ? bwgmma_get_output(&network, port.name, values, port.bytes)
                     : bwgmma_set_input(&network, port.name, values, port.bytes);
            free(values);
        }
        for (uint32_t n = 0; n < 40; n++) tokens[n] = below(network.vocabulary + !network.vocabulary);
        bwgmma_append(&network, tokens, is_after ? 1 : 1 + below(39));
        bwgmma_run(&network, BWGMMA_FOREVER);
    }
}

static int tried(uint8_t *image, size_t bytes, uint32_t options) {
    uint32_t work_bytes = bwgmma_work_bytes(image, bytes), starts = tile.starts;
    void *work = calloc(work_bytes = work_bytes < MAX_BYTES ? work_bytes : 16, 1);
    int cause = bwgmma_load(&network, image, bytes, work, work_bytes, options);
    CHECK(!cause || network.reason);
    use();
    CHECK(!cause || tile.starts == starts);
    free(work), free(image);
    return cause;
}

int main(void) {
    const header_row *header = (const header_row *)original;
    int cases = 0, accepted = 0;
    size = fread(original, 1, sizeof original, fopen("image.bwg", "rb"));
    bwgmma_hooks.translate = low_bits;
    CHECK(!tried(copy_of(size), size, 0) && tile.starts >= 2);

    for (uint32_t n = 0; n < 300; n++, cases++) {
        size_t bytes = n < 100 ? n + 1 : 1 + below(n < 200 ? header->data : size - 1);
        sprintf(situation, "Cut to %zu bytes.", bytes);
        CHECK(tried(copy_of(bytes), bytes, 0) == BWGMMA_IMAGE_CUT);
    }
    for (uint32_t n = 0; n < 8 * sizeof *header + 400; n++, cases++) {
        uint32_t bit = n < 8 * sizeof *header ? n : below(8 * (n % 2 ? size : header->data)), at = bit / 32;
        uint8_t *image = copy_of(size);
        image[bit / 8] ^= 1 << bit % 8;
        sprintf(situation, "Bit %u is flipped.", bit);
        int wanted = at < 2 ? BWGMMA_NOT_AN_IMAGE : at == 2 && bit > 64 ? BWGMMA_IMAGE_NEWER : BWGMMA_IMAGE_DAMAGED;
        CHECK(tried(image, size, 0) == wanted);
    }
    /* With the checksum made right again, it may load. */
    for (uint32_t n = 0; n < 2000; n++, cases++) {
        uint8_t *image = copy_of(size);
        const section_row *section = (const section_row *)(header + 1) + below(header->sections - 2);
        uint32_t in_section = section->offset / 4 + below(section->rows * section->row_bytes / 4 + 1);
        word *words = (word *)image, *at = words + (n % 5 ? in_section : 4 + below(5 + 4 * header->sections));
        const uint32_t values[] = {0, 1, *at + 1, *at - 1, *at + 16, 2 * *at, *at ^ 1u << below(32), ~0u, below(64)};
        *at = values[below(9)];
        sprintf(situation, "Word %u is %u.", (uint32_t)(at - words), *at);
        if (words[5] <= size && words[5] >= 16) words[3] = checksum(image + 16, image + words[5]);
        accepted += !tried(image, size, BWGMMA_TRUST_WEIGHTS);
    }
    CHECK(accepted > 100 && accepted < 1500);
    printf("%d\n", cases);
    return 0;
}
