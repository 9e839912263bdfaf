/* GEMM. */

/* With k = 0 it checks only c and d. */
static int gemm_record(bwgmma_task *task, const bwgmma_gemm_job *job) {
    uint32_t *record = task->record, built = REGISTER(OPERAND_FORMATS), batch = or_else(job->batch, 1);
    uint32_t m = job->m, n = job->n, k = job->k, a_format = job->a_format, b_format = job->b_format;
    bool has_integers = a_format == BWGMMA_INT8 || a_format == BWGMMA_UINT8, transposed = job->b_transposed;
    uint32_t d_format = or_else(job->d_format, has_integers ? BWGMMA_INT32 : BWGMMA_FP32);
    if (!has_format(built, a_format) || !has_format(built, b_format)) return BWGMMA_FAULT_FORMAT;
    if (!has_format(REGISTER(ACCUMULATOR_FORMATS), d_format)) return BWGMMA_FAULT_FORMAT;
    if (b_format == BWGMMA_E2M1 && !transposed) return BWGMMA_FAULT_FORMAT;
    if ((m | n | k | batch) >= SIZE_LIMIT || !m || !n) return BWGMMA_FAULT_VALUE;
    uint32_t a_log = bits_log[a_format], b_log = bits_log[b_format], d_log = bits_log[d_format];
    if (k % 2 && (a_log < 3 || b_log < 3)) return BWGMMA_FAULT_VALUE;

    flaws found = {0, false};
    task->next = NULL, task->program = gemm_program, task->sizes = BWGMMA_GEMM_SIZES;
    task->outer = 1, task->other_count = task->later_count = 0;
    record[GEMM_C] = record[GEMM_C_STRIDE] = record[GEMM_C_BATCH_STRIDE] = 0, task->spans[2].start = NULL;
    matrix(&found, task, RESULT, job->d, d_log, m, n, job->ldd);
    if (job->c) matrix(&found, task, 2, job->c, d_log, m, n, job->ldc);
    if (k) {
        matrix(&found, task, 0, job->a, a_log, m, k, job->lda);
        matrix(&found, task, 1, job->b, b_log, transposed ? n : k, transposed ? k : n, job->ldb);
    }
    if (batch > 1) {
        found = repeat(found, task, RESULT, INNER, batch, d_log, job->d_batch_stride);
        if (job->c) found = repeat(found, task, 2, INNER, batch, d_log, job->c_batch_stride);
        if (k) found = repeat(found, task, 0, INNER, batch, a_log, job->a_batch_stride);
        if (k) found = repeat(found, task, 1, INNER, batch, b_log, job->b_batch_stride);
    }
    record[GEMM_BATCH] = batch, record[GEMM_M] = m, record[GEMM_N] = n, record[GEMM_K] = k;
    record[GEMM_A_FORMAT] = a_format, record[GEMM_A_BITS_LOG] = a_log;
    record[GEMM_B_FORMAT] = b_format, record[GEMM_B_BITS_LOG] = b_log;
    record[GEMM_C_FORMAT] = d_format, record[GEMM_C_BITS_LOG] = d_log;
    record[GEMM_B_TRANSPOSED] = transposed, record[GEMM_SATURATE] = job->saturate;
    record[GEMM_SHORT_BURSTS] = job->short_bursts;
    record[GEMM_TMEM_BYTES] = REGISTER(TMEM_BYTES), record[GEMM_SMEM_BYTES] = REGISTER(SMEM_BYTES);
    record[GEMM_A_SCALES] = record[GEMM_B_SCALES] = record[GEMM_POSITIONS] = 0;
    return verdict(found);
}

INLINE bool needs_vector_unit(const bwgmma_gemm_job *job) {
    uintptr_t arrays = (uintptr_t)job->a_scales | (uintptr_t)job->b_scales | (uintptr_t)job->bias;
    uint32_t scale = bits_of(&job->scale), c_format = job->c_format, d_format = job->d_format;
    if (arrays | (uintptr_t)job->d_scales | (uintptr_t)job->angles | job->activation | job->d_recipe | job->pairing) return true;
    return d_format == BWGMMA_BF16 || (scale && scale != ONE) || (c_format && c_format != or_else(d_format, BWGMMA_FP32));
}

int bwgmma_prepare_gemm(bwgmma_task *task, const bwgmma_gemm_job *job) {
    if (!job->k) return BWGMMA_FAULT_VALUE;
    return needs_vector_unit(job) ? linear_record(task, job) : gemm_record(task, job);
}

int bwgmma_gemm(const bwgmma_gemm_job *job) {
    bwgmma_task task;
    if (!job->m || !job->n) return 0;
    bool is_plain = !needs_vector_unit(job);
    int fault = is_plain ? gemm_record(&task, job) : linear_record(&task, job);
    if (fault || job->k || !is_plain) return fault ? fault : run(&task);
    const uint32_t *record = task.record;
    for (uint32_t member = 0; member < record[GEMM_BATCH]; member++) {
        uint8_t *d = (uint8_t *)job->d + member * record[GEMM_D_BATCH_STRIDE];
        const uint8_t *c = job->c ? (const uint8_t *)job->c + member * record[GEMM_C_BATCH_STRIDE] : NULL;
        fill_rows(d, record[GEMM_D_STRIDE], c, record[GEMM_C_STRIDE], job->m, job->n << (record[GEMM_C_BITS_LOG] - 3));
    }
    return 0;
}
