/* Attention. */

/* 0 unless the division leaves nothing over. Some CPUs would need a library for `/`. */
static uint32_t exact_quotient(uint32_t total, uint32_t part) {
    uint32_t quotient = 0, step = 1;
    for (; part <= total / 2; part <<= 1) step <<= 1;
    for (; step; step >>= 1, part >>= 1)
        if (total >= part) total -= part, quotient += step;
    return total ? 0 : quotient;
}

static flaws attention_bias(flaws found, bwgmma_task *task, const bwgmma_attention_job *job) {
    uint32_t *record = task->record, dense = 4 * job->keys, bytes = dense;
    for (uint32_t axis = 0; axis < 3; axis++) {
        uint32_t given = axis == 0 ? job->bias_strides.row : axis == 1 ? job->bias_strides.head : job->bias_strides.batch;
        uint32_t count = record[axis == 0 ? ATTENTION_QUERIES : axis == 1 ? ATTENTION_HEADS : ATTENTION_BATCH];
        uint32_t stride = given == BWGMMA_SHARED ? 0 : given ? 4 * given : dense;
        found.is_senseless |= given && given != BWGMMA_SHARED && (given >= STRIDE_LIMIT || (!axis && given < job->keys));
        if (stride) dense = stride * count;
        if (count == 1) stride = 0;
        record[BIASED_ATTENTION_BIAS_STRIDE + axis] = stride;
        found.addresses |= stride, bytes += stride * (count - 1);
    }
    if (job->keys > record[ATTENTION_BLOCK]) found.addresses |= 4 * record[ATTENTION_BLOCK];
    record[BIASED_ATTENTION_BIAS] = other(&found, task, job->bias, bytes, false);
    task->program = biased_attention_program, task->sizes = BWGMMA_BIASED_ATTENTION_SIZES;
    return found;
}

/* With no keys it checks only q and out. */
static int attention_record(bwgmma_task *task, const bwgmma_attention_job *job) {
    uint32_t *record = task->record, built = REGISTER(OPERAND_FORMATS) & FP8_FORMATS;
    uint32_t heads = or_else(job->heads, 1), batch = or_else(job->batch, 1);
    uint32_t queries = job->queries, keys = job->keys, size = job->head_size;
    uint32_t value_size = or_else(job->value_size, size), block = or_else(job->block, USUAL_BLOCK);
    uint32_t out_format = or_else(job->out_format, BWGMMA_FP32), scale = bits_of(&job->scale), group = 1;
    uint32_t out_log = out_format == BWGMMA_BF16 ? BF16_LOG : FP32_LOG, key_heads = or_else(job->key_heads, heads);
    block = block < keys ? block : keys;
    if (!has_format(built, job->q_format) || !has_format(built, job->k_format) || !has_format(built, job->v_format))
        return BWGMMA_FAULT_FORMAT;
    if (!is_wide(out_format)) return BWGMMA_FAULT_FORMAT;
    if ((out_format == BWGMMA_BF16 || job->bias) && !has_vector_unit()) return BWGMMA_FAULT_FORMAT;
    if (!size || size > BWGMMA_WIDEST_HEAD || value_size > BWGMMA_WIDEST_HEAD) return BWGMMA_FAULT_VALUE;
    if (!queries || (queries | heads | batch) >= SIZE_LIMIT) return BWGMMA_FAULT_VALUE;
    if (keys > BWGMMA_MOST_KEYS_IN_ALL || block > BWGMMA_MOST_BLOCK) return BWGMMA_FAULT_VALUE;
    if (scale && scale - SMALLEST_NORMAL >= INFINITE - SMALLEST_NORMAL) return BWGMMA_FAULT_VALUE;
    if (key_heads != heads && !(group = exact_quotient(heads, key_heads))) return BWGMMA_FAULT_VALUE;
    if (job->k_strides.head == BWGMMA_SHARED && job->v_strides.head == BWGMMA_SHARED) group = heads, key_heads = 1;

    flaws found = {0, false};
    task->next = NULL, task->program = attention_program, task->sizes = BWGMMA_ATTENTION_SIZES;
    task->outer = batch, task->other_count = task->later_count = 0;
    record[ATTENTION_Q_BATCH_STRIDE] = record[ATTENTION_K_BATCH_STRIDE] = 0;
    record[ATTENTION_V_BATCH_STRIDE] = record[ATTENTION_OUT_BATCH_STRIDE] = 0;
    matrix(&found, task, RESULT, job->out, out_log, queries, value_size, job->out_strides.row);
    matrix(&found, task, 0, job->q, FP8_LOG, queries, size, job->q_strides.row);
    if (keys) {
        matrix(&found, task, 1, job->k, FP8_LOG, keys, size, job->k_strides.row);
        matrix(&found, task, 2, job->v, FP8_LOG, keys, value_size, job->v_strides.row);
    }
    for (int index = 0; (heads | batch) > 1 && index <= RESULT; index++) {
        const bwgmma_strides *given = index == 0   ? &job->q_strides
                                      : index == 1 ? &job->k_strides
                                      : index == 2 ? &job->v_strides
                                                   : &job->out_strides;
        uint32_t log = index == RESULT ? out_log : FP8_LOG;
        bool is_cache = index == 1 || index == 2;
        if (!keys && is_cache) continue;
        found = repeat(found, task, index, INNER, is_cache ? key_heads : heads, log, given->head);
        found = repeat(found, task, index, OUTER, batch, log, given->batch);
    }
    record[ATTENTION_BATCH] = batch, record[ATTENTION_HEADS] = heads;
    record[ATTENTION_QUERIES] = queries, record[ATTENTION_KEYS] = keys;
    record[ATTENTION_HEAD_SIZE] = size, record[ATTENTION_VALUE_SIZE] = value_size;
    record[ATTENTION_Q_FORMAT] = job->q_format, record[ATTENTION_K_FORMAT] = job->k_format;
    record[ATTENTION_V_FORMAT] = job->v_format, record[ATTENTION_BLOCK] = block;
    record[ATTENTION_SCALE] = or_else(scale, usual_scales[size - 1]);
    record[ATTENTION_DIAGONAL] = keys - (job->causal || job->window ? queries : 0);
    record[ATTENTION_WINDOW] = job->window < keys ? job->window : 0;
    record[ATTENTION_TMEM_BYTES] = REGISTER(TMEM_BYTES), record[ATTENTION_SMEM_BYTES] = REGISTER(SMEM_BYTES);
    record[ATTENTION_GROUP] = group, record[ATTENTION_IN_GROUP] = 0, record[ATTENTION_OUT_BF16] = FP32_LOG - out_log;
    return verdict(job->bias && keys ? attention_bias(found, task, job) : found);
}

int bwgmma_prepare_attention(bwgmma_task *task, const bwgmma_attention_job *job) {
    return job->keys ? attention_record(task, job) : (int)BWGMMA_FAULT_VALUE;
}

int bwgmma_attention(const bwgmma_attention_job *job) {
    bwgmma_task task;
    if (!job->queries) return 0;
    int fault = attention_record(&task, job);
    if (fault || job->keys) return fault ? fault : run(&task);
    const uint32_t *record = task.record;
    for (uint32_t member = 0; member < record[ATTENTION_BATCH]; member++)
        for (uint32_t head = 0; head < record[ATTENTION_HEADS]; head++) {
            uint32_t offset = member * record[ATTENTION_OUT_BATCH_STRIDE] + head * record[ATTENTION_OUT_HEAD_STRIDE];
            uint32_t bytes = task.spans[RESULT].row_bytes;
            fill_rows((uint8_t *)job->out + offset, record[ATTENTION_OUT_STRIDE], NULL, 0, job->queries, bytes);
        }
    return 0;
}
