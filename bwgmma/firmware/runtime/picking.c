/* The most likely token. The tile gives the largest logit of each run of them, so the CPU searches only a few runs. */

#define NAN_RANK INT32_MAX

typedef struct {
    int32_t rank;
    uint32_t token;
} choice;

/* FP32 numbers in the order of integers, with both zeros alike and every NaN on top. */
INLINE int32_t rank_of(uint32_t bits) {
    uint32_t size = bits & ~SIGN;
    return size > INFINITE ? NAN_RANK : bits & SIGN ? -(int32_t)size : (int32_t)size;
}

INLINE bool beats(const choice *best, int32_t rank, uint32_t token) {
    return rank > best->rank || (rank == best->rank && token < best->token);
}

/* As in transformers. It never raises a logit, so a run's maximum stays a bound. */
static uint32_t penalised(uint32_t logit, uint32_t penalty) {
    return (logit & INFINITE) == INFINITE ? logit : logit & SIGN ? times(logit, penalty) : over(logit, penalty);
}

SMALL void search(const bwgmma_network *net, uint32_t first, uint32_t count, choice *best) {
    const word *logits = (const word *)net->logits + first, *history = history_of(net);
    uint32_t penalty = ROW(text, TEXT, 0)->penalty;
    volatile bool is_in_text[BWGMMA_MAX_RUN];
    if (penalty != ONE) {
        for (uint32_t index = 0; index < count; index++) is_in_text[index] = false;
        for (const word *end = history + net->length; history < end; history++)
            if (*history - first < count) is_in_text[*history - first] = true;
    }
    for (uint32_t index = 0; index < count; index++) {
        int32_t rank = rank_of(logits[index]);
        if (rank < best->rank) continue;
        if (penalty != ONE && is_in_text[index]) rank = rank_of(penalised(logits[index], penalty));
        if (beats(best, rank, first + index)) best->rank = rank, best->token = first + index;
    }
}

SMALL int pick(bwgmma_network *net) {
    uint32_t length = ROW(text, TEXT, 0)->run, runs = net->vocabulary / length, top = 0;
    choice best;
    best.rank = INT32_MIN, best.token = 0;
    net->logits = (const float *)(const void *)result_at(net, ROW(array, RSLT, 0));
    if (runs) {
        const word *maxima = (const word *)result_at(net, ROW(array, RSLT, 1));
        for (uint32_t run = 1; run < runs; run++)
            if (rank_of(maxima[run]) > rank_of(maxima[top])) top = run;
        search(net, top * length, length, &best);
        for (uint32_t run = 0, first = 0; run < runs; run++, first += length)
            if (run != top && beats(&best, rank_of(maxima[run]), first)) search(net, first, length, &best);
    }
    if (runs * length < net->vocabulary) search(net, runs * length, net->vocabulary - runs * length, &best);
    REQUIRE(best.rank != NAN_RANK, NOT_A_NUMBER, "the logits are NaN: this model overflows FP32");
    net->token = best.token, net->is_end = false;
    for (uint32_t index = 0; index < ROWS(ENDS); index++) net->is_end |= ROW(end, ENDS, index)->token == best.token;
    return 0;
}
