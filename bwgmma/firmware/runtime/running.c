/* A network's run is one chain. A language model's is a chain for each block of unread tokens, and then the head. */

SMALL int end_run(bwgmma_network *net, int outcome, const char *reason) {
    if (reason) net->reason = reason;
    if (outcome && net->cached > net->block) net->cached = net->block; /* Its job may have spoilt those rows. */
    BARRIER();
    owner = NULL;
    return net->outcome = outcome;
}

/* A handler may advance the run at once, so whoever calls this does nothing more to it. */
SMALL int start_chain(bwgmma_network *net, const chain_row *chain, uint32_t position) {
    for (uint32_t index = 0; index < chain->moves; index++) {
        const move_row *move = ROW(move, MOVE, chain->first_move + index);
        clean(write_word(net, move->place, move->value + position * move->step), sizeof(word));
    }
    for (uint32_t index = 0; bwgmma_hooks.clean && index < ROWS(SRCS); index++)
        clean(net->work + offset_of(ROW(array, SRCS, index)->place), bytes_of(ROW(array, SRCS, index)));
    uint32_t *operands = net->task.records[0] + 3;
    operands[0] = net->bases[BWGMMA_BASE_WORK] + chain->record;
    operands[1] = net->bases[BWGMMA_BASE_DATA] + chain->program;
    operands[2] = chain->sizes;
    net->started_at = bwgmma_cycles();
    BARRIER();
    owner = net, net->outcome = BWGMMA_RUNNING;
    int cause = bwgmma_start(&net->task);
    if (cause) end_run(net, BWGMMA_FAULT_STOPPED, "the driver did not start the tile");
    return cause;
}

/* The last token fills up a block. One at the context's end starts earlier, and gives those tokens the same bits. */
SMALL int start_block(bwgmma_network *net) {
    uint32_t number = 1;
    while (number + 1 < ROWS(RUNS) && ROW(chain, RUNS, number)->tokens < net->length - net->cached) number++;
    const chain_row *chain = ROW(chain, RUNS, number);
    net->block = net->cached < chain->positions ? net->cached : chain->positions - 1;
    net->block_tokens = chain->tokens, net->is_in_head = false;
    for (uint32_t row = 0; row < chain->tokens; row++) {
        uint32_t token = history_of(net)[net->block + row < net->length ? net->block + row : net->length - 1];
        if (token >= net->vocabulary) return end_run(net, BWGMMA_FAULT_VALUE, "the working memory has changed");
        embed(net, row, token);
    }
    return start_chain(net, chain, net->block);
}

FOR_SIZE int bwgmma_append(bwgmma_network *net, const uint32_t *tokens, uint32_t count) {
    int cause = check_ready(net);
    if (cause) return cause;
    REQUIRE(net->context, FAULT_VALUE, "the image is not a language model's");
    REQUIRE(tokens || !count, FAULT_VALUE, "the tokens are missing");
    REQUIRE(count <= net->context - net->length, CONTEXT_FULL, "the text would be longer than the image's context");
    for (uint32_t index = 0; index < count; index++) {
        REQUIRE(tokens[index] < net->vocabulary, FAULT_VALUE, "a token is not in the vocabulary");
        history_of(net)[net->length + index] = tokens[index];
    }
    net->length += count;
    return 0;
}

FOR_SIZE int bwgmma_rewind(bwgmma_network *net, uint32_t length) {
    int cause = check_ready(net);
    if (cause) return cause;
    REQUIRE(net->context && length <= net->length, FAULT_VALUE, "the text is not that long");
    net->length = length;
    if (net->cached > length) net->cached = length;
    return 0;
}

FOR_SIZE int bwgmma_begin(bwgmma_network *net) {
    int cause = check_ready(net);
    if (cause) return cause;
    if (net->context) {
        REQUIRE(net->length, FAULT_VALUE, "the text has no tokens");
        if (net->cached == net->length) net->cached--; /* The head needs the last token's row. */
        return start_block(net);
    }
    for (uint32_t index = 0; index < net->inputs; index++)
        REQUIRE(net->inputs_set >> index & 1, FAULT_VALUE, "an input has not been set");
    return start_chain(net, ROW(chain, RUNS, 0), 0);
}

static int finish(bwgmma_network *net) {
    for (uint32_t index = 0; bwgmma_hooks.invalidate && index < ROWS(RSLT); index++) {
        const array_row *array = ROW(array, RSLT, index);
        if (base_of(array->place) == BWGMMA_BASE_WORK)
            bwgmma_hooks.invalidate(net->work + offset_of(array->place), bytes_of(array));
    }
    return net->context ? pick(net) : 0;
}

FOR_SIZE int bwgmma_advance(bwgmma_network *net) {
    int outcome = bwgmma_poll(); /* It lowers `irq`, also for a run that was cancelled. */
    if (outcome == BWGMMA_RUNNING || net->outcome != BWGMMA_RUNNING) return net->outcome;
    net->waited += bwgmma_cycles() - net->started_at;
    if (outcome)
        return end_run(net, outcome, outcome == BWGMMA_FAULT_STOPPED ? "the run was stopped" : "a job faulted");
    if (!net->context || net->is_in_head) return end_run(net, finish(net), NULL);
    uint32_t end = net->block + net->block_tokens;
    net->cached = end < net->length ? end : net->length, net->is_in_head = end >= net->length;
    if (net->is_in_head)
        start_chain(net, ROW(chain, RUNS, 0), net->length - 1 - net->block);
    else
        start_block(net);
    return net->outcome;
}

FOR_SIZE int bwgmma_complete(bwgmma_network *net, uint64_t cycles) {
    REQUIRE(net->is_loaded, FAULT_VALUE, "no image is loaded");
    bool has_handler = bwgmma_is_interrupt_enabled();
    uint32_t before = bwgmma_cycles();
    while ((has_handler ? net->outcome : bwgmma_advance(net)) == BWGMMA_RUNNING) {
        uint32_t now = bwgmma_cycles();
        REQUIRE(now - before < cycles, TIMED_OUT, "the run has not ended in time");
        if (cycles != BWGMMA_FOREVER) cycles -= now - before;
        before = now;
    }
    BARRIER();
    return net->outcome;
}

FOR_SIZE int bwgmma_run(bwgmma_network *net, uint64_t cycles) {
    int cause = bwgmma_begin(net);
    return cause ? cause : bwgmma_complete(net, cycles);
}

FOR_SIZE int bwgmma_cancel(bwgmma_network *net, uint32_t cycles) {
    if (net->outcome == BWGMMA_RUNNING) {
        net->outcome = BWGMMA_FAULT_STOPPED; /* From here on, a handler leaves the run alone. */
        BARRIER();
        end_run(net, BWGMMA_FAULT_STOPPED, "the run was stopped");
    }
    int outcome = bwgmma_stop_within(cycles);
    REQUIRE(outcome != BWGMMA_TIMED_OUT, TIMED_OUT, "the tile does not stop, so its bus hangs");
    REQUIRE(outcome != BWGMMA_RUNNING, RUNNING, "the driver was interrupted");
    return 0;
}
