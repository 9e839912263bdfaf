/* Each request sends its own replies, unless it fails. Between requests, only the image stays. */

#define LOOK_CYCLES (1u << 14) /* Between two looks at the serial port during a run. */
#define MAX_CHAIN_SECONDS 300
#define MALFORMED "the request makes no sense to this firmware"

static uint32_t cycles_a_second;

typedef struct {
    word low, high;
} cycle_count;

static cycle_count since(uint64_t start) {
    uint64_t cycles = now() - start;
    return (cycle_count){(uint32_t)cycles, (uint32_t)(cycles >> 32)};
}

static const char *greet(void) {
    uint32_t facts[] = {BWGMMA_VERSION, cycles_a_second};
    reply(WELCOME, facts, sizeof facts);
    return NULL;
}

static const char *done(const char *failure) {
    if (!failure) reply(DONE, NULL, 0);
    return failure;
}

static const char *open_image(const word *payload, uint32_t bytes) {
    FIL file;
    if (bytes != sizeof(image_header)) return MALFORMED;
    image_header wanted = *(const image_header *)payload;
    if (held && is_same_image(held, &wanted)) return done(NULL);
    drop_image();
    const char *failure = check_room(&wanted);
    if (failure) return failure;
    const char *absence = find_on_card(&wanted, &file);
    if (!absence) return done(load_from_card(&wanted, &file));
    reply_text(ABSENT, absence);
    return NULL;
}

static const char *run_tile(void) {
    uint64_t chain_start = now(), waited = net->waited;
    const char *failure = NULL;
    int outcome = bwgmma_begin(net);
    if (outcome) return net->reason;
    while (!failure && (outcome = bwgmma_complete(net, LOOK_CYCLES)) == BWGMMA_TIMED_OUT) {
        if (waited != net->waited) waited = net->waited, chain_start = now();
        bool is_late = now() - chain_start > (uint64_t)MAX_CHAIN_SECONDS * cycles_a_second;
        failure = is_late ? "the tile has not ended its jobs in time" : interruption();
    }
    if (!failure) return outcome ? net->reason : NULL;
    return bwgmma_cancel(net, cycles_a_second) ? net->reason : failure;
}

/* The inputs follow each other, each from a multiple of 4 bytes. The outputs then take their place. */
static const char *infer(word *payload, uint32_t bytes) {
    uint64_t start = now();
    uint32_t at = 0, number = 0;
    bwgmma_port port;
    for (; number < net->inputs && !bwgmma_describe(net, number, &port); number++) {
        if (round_up(port.bytes, 4) > bytes - at) return MALFORMED;
        if (bwgmma_set_input(net, port.name, payload + at / 4, port.bytes)) return net->reason;
        at += round_up(port.bytes, 4);
    }
    const char *failure = at == bytes ? run_tile() : MALFORMED;
    if (failure) return failure;
    for (at = sizeof(cycle_count); !bwgmma_describe(net, number, &port); number++) {
        if (port.bytes > spare_bytes() - at) return "the outputs do not fit the board's memory";
        if (bwgmma_get_output(net, port.name, payload + at / 4, port.bytes)) return net->reason;
        at += round_up(port.bytes, 4);
    }
    *(cycle_count *)payload = since(start);
    reply(DONE, payload, at);
    return NULL;
}

typedef struct {
    word new_tokens, wants_checksums, prompt_length;
    word tokens[]; /* The prompt, and then those that end the text. */
} generation;

static bool is_among(uint32_t token, const word *first, const word *end) {
    while (first < end && *first != token) first++;
    return first < end;
}

static const char *generate(const word *payload, uint32_t bytes) {
    const generation *order = (const generation *)payload;
    if (bytes < sizeof *order || order->prompt_length > (bytes - sizeof *order) / 4) return MALFORMED;
    if (bwgmma_rewind(net, 0) || bwgmma_append(net, order->tokens, order->prompt_length)) return net->reason;
    for (uint32_t count = 0; count < order->new_tokens; count++) {
        uint64_t start = now();
        if (count && bwgmma_append(net, &net->token, 1)) return net->reason;
        const char *failure = interruption();
        if (failure || (failure = run_tile())) return failure;
        cycle_count cycles = since(start);
        uint32_t of_logits = order->wants_checksums ? checksum(0, net->logits, net->vocabulary * sizeof(float)) : 0;
        uint32_t step[] = {net->token, of_logits, cycles.low, cycles.high};
        reply(TOKEN, step, sizeof step);
        if (is_among(net->token, order->tokens + order->prompt_length, payload + bytes / 4)) break;
    }
    return done(NULL);
}

static const char *answer(frame *request, uint32_t bytes) {
    switch (request->kind) {
    case HELLO: return greet();
    case OPEN: return open_image(request->payload, bytes);
    case UPLOAD: return held ? MALFORMED : done(load_image(bytes)); /* The frame's checksum has covered it. */
    case INFER: return held ? infer(request->payload, bytes) : "no image is loaded";
    case GENERATE: return held ? generate(request->payload, bytes) : "no image is loaded";
    default: return MALFORMED;
    }
}

void server_run(uint8_t *memory, uint32_t bytes, uint32_t clock_hz) {
    net = (bwgmma_network *)memory;
    memory_end = memory + bytes;
    cycles_a_second = clock_hz;
    drop_image();
    for (;;) {
        frame *request = (frame *)spare - 1;
        const char *failure = answer(request, receive(request, sizeof *request + spare_bytes()));
        if (failure) reply_text(FAILED, failure);
    }
}

void server_refuse(const char *reason) {
    for (word request[16];;) {
        receive((frame *)request, sizeof request);
        reply_text(FAILED, reason);
    }
}
