/* A GEMM that the vector unit finishes. */

static const uint8_t zeros[16] BWGMMA_ALIGNED = {0};

static void linear_operands(flaws *found, bwgmma_task *task, const bwgmma_gemm_job *job) {
    uint32_t *record = task->record, m = job->m, n = job->n, k = job->k;
    bool transposed = job->b_transposed, has_blocks = job->recipe == BWGMMA_BLOCK128;
    record[LINEAR_M] = m, record[LINEAR_N] = n, record[LINEAR_K] = or_else(k, 1);
    record[LINEAR_A_FORMAT] = job->a_format, record[LINEAR_B_FORMAT] = job->b_format;
    record[LINEAR_B_TRANSPOSED] = transposed || !k;
    if (!k) { /* One product of zeros stands for the sum of nothing. */
        record[LINEAR_A] = record[LINEAR_B] = other(found, task, zeros, sizeof zeros, false);
        record[LINEAR_A_STRIDE] = record[LINEAR_B_STRIDE] = 0;
        return;
    }
    other_rows(found, task, &record[LINEAR_A], &record[LINEAR_A_STRIDE], job->a, FP8_LOG, m, k, job->lda, false);
    other_rows(found, task, &record[LINEAR_B], &record[LINEAR_B_STRIDE], job->b, FP8_LOG, transposed ? n : k,
               transposed ? k : n, job->ldb, false);

    uint32_t blocks = has_blocks ? blocks_in(k) : 1;
    bool is_coarse = has_blocks && !job->b_scales_per_column && n > 1;
    found->is_senseless |= has_blocks && (!job->a_scales || !job->b_scales || (is_coarse && blocks == 1));
    record[LINEAR_IS_BLOCKED] = blocks > 1, record[LINEAR_IS_COARSE] = is_coarse;
    if (job->a_scales)
        other_rows(found, task, &record[LINEAR_A_SCALES], &record[LINEAR_A_SCALES_STRIDE], job->a_scales, FP32_LOG,
                   blocks, m, job->ld_a_scales, false);
    if (job->b_scales)
        other_rows(found, task, &record[LINEAR_B_SCALES], &record[LINEAR_B_SCALES_STRIDE], job->b_scales, FP32_LOG,
                   blocks, is_coarse ? blocks_in(n) : n, job->ld_b_scales, false);
}

static void linear_angles(flaws *found, bwgmma_task *task, const bwgmma_gemm_job *job) {
    uint32_t *record = task->record, columns = or_else(job->angle_columns, BWGMMA_PAIR);
    uint32_t rotated = or_else(job->rotated, job->n);
    found->is_senseless |= job->c || (columns | rotated) % BWGMMA_PAIR || columns >= SIZE_LIMIT || rotated > job->n;
    record[LINEAR_C_BF16] = 1, record[LINEAR_ANGLE_COLUMNS] = columns, record[LINEAR_ROTATED] = rotated;
    other_rows(found, task, &record[LINEAR_C], &record[LINEAR_C_STRIDE], job->angles, BF16_LOG, job->m, columns,
               job->ld_angles, false);
}

/* The product's FP32 result goes to the workspace, and from there to d. */
static void quantize_result(flaws *found, bwgmma_task *task, const bwgmma_gemm_job *job, uint32_t columns) {
    uint32_t *first = task->record, *record = task->later[task->later_count++];
    uint32_t recipe = job->a_scales || job->b_scales ? or_else(job->recipe, BWGMMA_ROWWISE) : BWGMMA_TENSOR;
    recipe = or_else(job->d_recipe, recipe);
    begin_quantizing(found, task, record, job->m, columns, job->d_format, recipe, job->d_scales, job->ld_d_scales);
    record[QUANTIZE_CODES] = first[LINEAR_D], record[QUANTIZE_CODES_STRIDE] = first[LINEAR_D_STRIDE];
    other_rows(found, task, &first[LINEAR_D], &first[LINEAR_D_STRIDE], job->workspace, FP32_LOG, job->m, columns,
               (columns + 3) / 4 * 4, true);
    record[QUANTIZE_X] = first[LINEAR_D], record[QUANTIZE_X_STRIDE] = first[LINEAR_D_STRIDE];
    first[LINEAR_D_FORMAT] = BWGMMA_FP32;
    if (recipe == BWGMMA_TENSOR) share_scales(task, record);
}

static int linear_record(bwgmma_task *task, const bwgmma_gemm_job *job) {
    uint32_t *record = task->record, built = REGISTER(OPERAND_FORMATS) & FP8_FORMATS, m = job->m, n = job->n;
    uint32_t pairing = job->pairing, columns = pairing == BWGMMA_GATED ? n / 2 : n;
    uint32_t scale = or_else(bits_of(&job->scale), ONE), tmem = REGISTER(TMEM_BYTES), smem = REGISTER(SMEM_BYTES);
    bool is_fp8 = job->d_scales || job->d_recipe, is_unscaled = job->d_recipe == BWGMMA_UNSCALED;
    uint32_t d_format = is_fp8 ? job->d_format : or_else(job->d_format, BWGMMA_FP32);
    uint32_t c_format = or_else(job->c_format, is_fp8 ? BWGMMA_FP32 : d_format);
    if (!has_vector_unit() || !has_format(built, job->a_format) || !has_format(built, job->b_format))
        return BWGMMA_FAULT_FORMAT;
    if (!(is_fp8 ? can_quantize_to(d_format) : is_wide(d_format)) || !is_wide(c_format)) return BWGMMA_FAULT_FORMAT;
    if ((m | n | job->k) >= SIZE_LIMIT || !m || !n || job->batch > 1) return BWGMMA_FAULT_VALUE;
    if ((scale & INFINITE) == INFINITE || job->activation > BWGMMA_LAST_ACTIVATION) return BWGMMA_FAULT_VALUE;
    if (job->recipe > BWGMMA_BLOCK128 || job->d_recipe > BWGMMA_UNSCALED) return BWGMMA_FAULT_VALUE;
    if (job->recipe == BWGMMA_TENSOR && (job->a_scales || job->b_scales)) return BWGMMA_FAULT_VALUE;
    if (pairing > BWGMMA_ROTARY || (pairing && n % BWGMMA_PAIR)) return BWGMMA_FAULT_VALUE;
    if ((is_unscaled && job->d_scales) || (job->angles && pairing != BWGMMA_ROTARY)) return BWGMMA_FAULT_VALUE;
    if (pairing || is_unscaled ? tmem < 32 * KIB || smem < 8 * KIB : tmem < 8 * KIB || smem < 2 * KIB)
        return BWGMMA_FAULT_RANGE;

    flaws found = {0, false};
    begin_task(task, linear_program, BWGMMA_LINEAR_SIZES);
    linear_defaults(record);
    record[LINEAR_SCALE] = scale, record[LINEAR_ACTIVATION] = job->activation, record[LINEAR_PAIRING] = pairing;
    record[LINEAR_D_FORMAT] = d_format, record[LINEAR_TMEM_BYTES] = tmem, record[LINEAR_SMEM_BYTES] = smem;
    linear_operands(&found, task, job);
    other_rows(&found, task, &record[LINEAR_D], &record[LINEAR_D_STRIDE], job->d, bits_log[d_format], m, columns,
               job->ldd, true);
    if (job->bias) record[LINEAR_BIAS] = other(&found, task, job->bias, 4 * n, false);
    if (pairing == BWGMMA_ROTARY) {
        linear_angles(&found, task, job);
    } else if (job->c) {
        record[LINEAR_C_BF16] = c_format == BWGMMA_BF16;
        other_rows(&found, task, &record[LINEAR_C], &record[LINEAR_C_STRIDE], job->c, bits_log[c_format], m, n, job->ldc,
                   false);
    }
    if (is_fp8 && !is_unscaled) quantize_result(&found, task, job, columns);
    return verdict(found);
}
