/* Attention. */

#define USUAL_BLOCK 128u

/* 0 unless the division leaves nothing over. Some CPUs would need a library for `/`. */
static uint32_t exact_quotient(uint32_t total, uint32_t part) {
    uint32_t quotient = 0, step = 1;
    for (; part <= total / 2; part <<= 1) step <<= 1;
    for (; step; step >>= 1, part >>= 1)
        if (total >= part) total -= part, quotient += step;
    return total ? 0 : quotient;
}

/* Q, K, V, the result and the bias are all [batch][heads][rows][columns]. */
typedef struct {
    const char *name, *row_field, *head_field, *batch_field;
    uint8_t role, address, row_stride, head_stride, batch_stride; /* The last four are places in the record. */
} attention_array;

#define ATTENTION_ARRAY(name, role, place)                                            \
    {#name, #name "_strides.row", #name "_strides.head", #name "_strides.batch", role, \
     place, place##_STRIDE, place##_HEAD_STRIDE, place##_BATCH_STRIDE}

static const attention_array q_array = ATTENTION_ARRAY(q, OPERAND, ATTENTION_Q);
static const attention_array k_array = ATTENTION_ARRAY(k, OPERAND, ATTENTION_K);
static const attention_array v_array = ATTENTION_ARRAY(v, OPERAND, ATTENTION_V);
static const attention_array out_array = ATTENTION_ARRAY(out, RESULT, ATTENTION_OUT);
static const attention_array bias_array = ATTENTION_ARRAY(bias, OPERAND, BIASED_ATTENTION_BIAS);

INLINE void add_heads(draft *plan, const attention_array *kind, const void *start, const bwgmma_strides *given,
                      uint32_t log, uint32_t batch, uint32_t heads, uint32_t rows, uint32_t columns) {
    uint32_t *record = plan->task->records[0];
    bool shares_rows = kind == &bias_array && given->row == BWGMMA_SHARED;
    record[kind->address] = add_array(plan, kind->role, kind->name, start, log, columns);
    record[kind->row_stride] = shares_rows ? 0 : add_rows(plan, kind->row_field, rows, given->row);
    record[kind->head_stride] = record[kind->batch_stride] = 0;
    if (RARELY((heads | batch) > 1)) {
        record[kind->head_stride] = add_axis(plan, kind->head_field, heads, given->head);
        if (batch > 1) record[kind->batch_stride] = add_axis(plan, kind->batch_field, batch, given->batch);
    }
}

/* With no keys it checks only q and out. */
static int prepare_attention(bwgmma_task *task, const bwgmma_attention_job *job) {
    draft storage, *plan = &storage;
    begin_draft(plan, task);
    uint32_t *record = task->records[0], built = READ(OPERAND_FORMATS) & FP8_FORMATS;
    uint32_t heads = or_else(job->heads, 1), key_heads = or_else(job->key_heads, heads), batch = or_else(job->batch, 1);
    uint32_t queries = job->queries, keys = job->keys, size = job->head_size;
    uint32_t q_format = code_of(job->q_format, BWGMMA_E4M3), k_format = code_of(job->k_format, BWGMMA_E4M3);
    uint32_t v_format = code_of(job->v_format, BWGMMA_E4M3), out_format = code_of(job->out_format, BWGMMA_FP32);
    uint32_t group = RARELY(key_heads != heads) ? exact_quotient(heads, key_heads) : 1, scale = bits_of(&job->scale);
    uint32_t value_size = or_else(job->value_size, size), block = or_else(job->block, USUAL_BLOCK);
    bool is_narrow = out_format == BWGMMA_BF16, has_bias = job->bias && keys;
    if (block > keys) block = keys;
    REQUIRE(has_format(built, q_format), FORMAT, "q_format");
    REQUIRE(has_format(built, k_format), FORMAT, "k_format");
    REQUIRE(has_format(built, v_format), FORMAT, "v_format");
    REQUIRE(out_format == BWGMMA_FP32 || (is_narrow && has_vector_unit()), FORMAT, "out_format");
    REQUIRE(!job->bias || has_vector_unit(), FORMAT, "bias");
    REQUIRE(size && size <= BWGMMA_WIDEST_HEAD, VALUE, "head_size");
    REQUIRE(value_size <= BWGMMA_WIDEST_HEAD, VALUE, "value_size");
    REQUIRE(is_size(queries), VALUE, "queries");
    REQUIRE(is_size(heads), VALUE, "heads");
    REQUIRE(is_size(batch), VALUE, "batch");
    REQUIRE(keys <= BWGMMA_MAX_KEYS, VALUE, "keys");
    REQUIRE(block <= BWGMMA_MAX_BLOCK, VALUE, "block");
    REQUIRE(!scale || (scale >= SMALLEST_NORMAL && scale < INFINITE), VALUE, "scale");
    REQUIRE(group, VALUE, "key_heads");
    REQUIRE(!has_bias || block == keys || block % 4 == 0, MISALIGNED, "block");
    if (job->k_strides.head == BWGMMA_SHARED && job->v_strides.head == BWGMMA_SHARED) group = heads, key_heads = 1;

    if (RARELY(has_bias))
        biased_attention_defaults(record);
    else
        attention_defaults(record);
    record[ATTENTION_BATCH] = batch, record[ATTENTION_KEY_HEADS] = key_heads, record[ATTENTION_GROUP] = group;
    record[ATTENTION_QUERIES] = queries, record[ATTENTION_KEYS] = keys, record[ATTENTION_BLOCK] = block;
    record[ATTENTION_HEAD_SIZE] = size, record[ATTENTION_VALUE_SIZE] = value_size;
    record[ATTENTION_Q_FORMAT] = q_format, record[ATTENTION_K_FORMAT] = k_format;
    record[ATTENTION_V_FORMAT] = v_format, record[ATTENTION_OUT_BF16] = is_narrow;
    record[ATTENTION_SCALE] = or_else(scale, usual_scales[size - 1]);
    record[ATTENTION_DIAGONAL] = keys - (job->causal || job->window ? queries : 0);
    record[ATTENTION_WINDOW] = job->window < keys ? job->window : 0;
    record[ATTENTION_TMEM_BYTES] = READ(TMEM_BYTES), record[ATTENTION_SMEM_BYTES] = READ(SMEM_BYTES);
    add_heads(plan, &q_array, job->q, &job->q_strides, FP8_LOG, batch, heads, queries, size);
    if (keys) {
        add_heads(plan, &k_array, job->k, &job->k_strides, FP8_LOG, batch, key_heads, keys, size);
        add_heads(plan, &v_array, job->v, &job->v_strides, FP8_LOG, batch, key_heads, keys, value_size);
    }
    add_heads(plan, &out_array, job->out, &job->out_strides, log_of(out_format), batch, heads, queries, value_size);
    if (!RARELY(has_bias)) return end_draft(plan, attention_program, BWGMMA_ATTENTION_SIZES);
    add_heads(plan, &bias_array, job->bias, &job->bias_strides, FP32_LOG, batch, heads, queries, keys);
    return end_draft(plan, biased_attention_program, BWGMMA_BIASED_ATTENTION_SIZES);
}

int bwgmma_prepare_attention(bwgmma_task *task, const bwgmma_attention_job *job) {
    task->sizes = 0;
    REQUIRE(job->keys, VALUE, "keys");
    return prepare_attention(task, job);
}

int bwgmma_attention(const bwgmma_attention_job *job) {
    bwgmma_task task;
    if (!job->queries) return 0;
    int cause = prepare_attention(&task, job);
    if (cause) return cause;
    if (job->keys) return run(&task);
    for_each_result_run(&task, fill_with_zeros);
    return 0;
}
