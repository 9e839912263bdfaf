/* Quantisation, by itself or of a product's result. */

/* 1 / count in FP32, by long division. No tie is possible. */
static uint32_t inverse_of(uint32_t count) {
    uint32_t left = 1, exponent = ONE, quotient = 0;
    for (; left < count; left <<= 1) exponent -= SMALLEST_NORMAL;
    for (; quotient < 2 * SMALLEST_NORMAL; left <<= 1) {
        quotient <<= 1;
        if (left >= count) left -= count, quotient++;
    }
    return exponent - SMALLEST_NORMAL + (quotient + 1) / 2;
}

INLINE bool can_quantize_to(uint32_t format) { return has_format(REGISTER(CONVERT_TARGETS) & FP8_FORMATS, format); }

/* For FP32 rows without a norm. The caller adds x and the codes. */
static void begin_quantizing(flaws *found, bwgmma_task *task, uint32_t *record, uint32_t rows, uint32_t columns,
                             uint32_t format, uint32_t recipe, const float *scales, uint32_t ld_scales) {
    bool has_blocks = recipe == BWGMMA_BLOCK128 && columns > BWGMMA_BLOCK;
    quantize_defaults(record);
    record[QUANTIZE_ROWS] = rows, record[QUANTIZE_COLUMNS] = columns;
    record[QUANTIZE_GROUP] = has_blocks ? BWGMMA_BLOCK : columns;
    record[QUANTIZE_FORMAT] = format, record[QUANTIZE_INVERSE_LARGEST] = inverse_largest[format];
    record[QUANTIZE_TMEM_BYTES] = REGISTER(TMEM_BYTES);
    other_rows(found, task, &record[QUANTIZE_SCALES], &record[QUANTIZE_SCALES_STRIDE], scales, FP32_LOG,
               has_blocks ? blocks_in(columns) : 1, rows, ld_scales, true);
}

/* For one scale in all, the record's job only finds each row's, and a further job starts from the largest of those. */
static void share_scales(bwgmma_task *task, uint32_t *record) {
    volatile uint32_t *second = task->later[task->later_count++]; /* Or the loop could become a call of `memcpy`. */
    for (uint32_t n = 0; n < BWGMMA_RECORD_WORDS; n++) second[n] = record[n];
    second[QUANTIZE_SHARED] = record[QUANTIZE_SCALES], record[QUANTIZE_CODES] = 0;
}

int bwgmma_prepare_quantize(bwgmma_task *task, const bwgmma_quantize_job *job) {
    uint32_t *record = task->record, rows = job->rows, columns = job->columns, rounding = job->rounding;
    uint32_t x_format = or_else(job->x_format, BWGMMA_FP32), epsilon = bits_of(&job->epsilon);
    bool is_random = rounding == BWGMMA_ROUND_STOCHASTIC;
    if (!has_vector_unit() || !is_wide(x_format) || !can_quantize_to(job->format)) return BWGMMA_FAULT_FORMAT;
    if (is_random && !(REGISTER(FEATURES) & GENERATOR)) return BWGMMA_FAULT_FORMAT;
    if (!rows || !columns || (rows | columns) >= SIZE_LIMIT || job->recipe > BWGMMA_BLOCK128) return BWGMMA_FAULT_VALUE;
    if (rounding > BWGMMA_ROUND_STOCHASTIC || job->offset % 32) return BWGMMA_FAULT_VALUE;
    if (is_random && columns > BWGMMA_LONGEST_RANDOM_ROW) return BWGMMA_FAULT_VALUE;
    if (job->norm_weight ? epsilon >= INFINITE : job->norm_bias || epsilon) return BWGMMA_FAULT_VALUE;
    if (REGISTER(TMEM_BYTES) < (job->norm_weight ? 32 * KIB : 8 * KIB)) return BWGMMA_FAULT_RANGE;

    flaws found = {0, false};
    begin_task(task, quantize_program, BWGMMA_QUANTIZE_SIZES);
    begin_quantizing(&found, task, record, rows, columns, job->format, job->recipe, job->scales, job->ld_scales);
    other_rows(&found, task, &record[QUANTIZE_X], &record[QUANTIZE_X_STRIDE], job->x, bits_log[x_format], rows, columns,
               job->ldx, false);
    other_rows(&found, task, &record[QUANTIZE_CODES], &record[QUANTIZE_CODES_STRIDE], job->codes, FP8_LOG, rows, columns,
               job->ld_codes, true);
    record[QUANTIZE_X_BF16] = x_format == BWGMMA_BF16, record[QUANTIZE_ROUNDING] = rounding;
    record[QUANTIZE_SEED] = job->seed, record[QUANTIZE_RANDOM_ROW] = job->offset / 32;
    if (job->norm_weight) {
        record[QUANTIZE_WEIGHT] = other(&found, task, job->norm_weight, 4 * columns, false);
        if (job->norm_bias) record[QUANTIZE_BIAS] = other(&found, task, job->norm_bias, 4 * columns, false);
        record[QUANTIZE_EPSILON] = epsilon, record[QUANTIZE_INVERSE_COLUMNS] = inverse_of(columns);
    }
    if (job->recipe == BWGMMA_TENSOR) share_scales(task, record);
    return verdict(found);
}

int bwgmma_quantize(const bwgmma_quantize_job *job) {
    bwgmma_task task;
    if (!job->rows) return 0;
    int fault = bwgmma_prepare_quantize(&task, job);
    return fault ? fault : run(&task);
}
