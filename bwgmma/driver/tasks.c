/* Starting tasks, and hearing of their end. */

static bwgmma_task *volatile running;
static const bwgmma_task *volatile failed;
static volatile uint32_t failed_place;
static volatile int outcome;

/* Visits each task of a chain, and comes to an end even if that runs in a circle. */
static void for_each_task(bwgmma_task *first, void (*visit)(bwgmma_task *)) {
    const bwgmma_task *mark = NULL;
    uint32_t seen = 0;
    for (bwgmma_task *task = first; task && task != mark; task = task->next) {
        visit(task);
        seen++;
        if (!(seen & (seen - 1))) mark = task;
    }
}

/* Every record starts with these three words. */
INLINE void lead_to(uint32_t *record, const uint32_t *next, const uint32_t *program, uint32_t sizes) {
    record[GEMM_NEXT_RECORD] = on_bus(next), record[GEMM_NEXT_PROGRAM] = on_bus(program), record[GEMM_NEXT_SIZES] = sizes;
}

static void hand_over(bwgmma_task *task) {
    const bwgmma_task *next = task->next;
    uint32_t *last = task->record;
    for (uint32_t index = 0; index < task->later_count; last = task->later[index++])
        lead_to(last, task->later[index], quantize_program, BWGMMA_QUANTIZE_SIZES);
    if (next)
        lead_to(last, next->record, next->program, next->sizes);
    else
        last[GEMM_NEXT_RECORD] = last[GEMM_NEXT_PROGRAM] = last[GEMM_NEXT_SIZES] = 0;
    if (!bwgmma_hooks.clean) return;
    if (task->later_count) {
        bwgmma_hooks.clean(task->later, sizeof task->later);
        bwgmma_hooks.clean(quantize_program, sizeof quantize_program);
    }
    bwgmma_hooks.clean(task->record, sizeof task->record);
    bwgmma_hooks.clean(task->program, (task->sizes >> 16) * 16);
    for (int index = 0; index <= RESULT; index++) /* The result too, or a dirty line could later fall on it. */
        if (task->spans[index].start)
            bwgmma_hooks.clean(task->spans[index].start, extent(task, index));
    for (uint32_t index = 0; index < task->other_count; index++)
        bwgmma_hooks.clean(task->others[index].start, task->others[index].bytes);
}

static void take_back(bwgmma_task *task) {
    if (outcome && REGISTER(JOB_FAULT_RECORD) - on_bus(task) < sizeof *task) failed = task;
    if (!bwgmma_hooks.invalidate) return;
    if (task->spans[RESULT].start)
        bwgmma_hooks.invalidate((void *)(uintptr_t)task->spans[RESULT].start, extent(task, RESULT));
    for (uint32_t index = 0; index < task->other_count; index++)
        if (task->others[index].is_written)
            bwgmma_hooks.invalidate((void *)(uintptr_t)task->others[index].start, task->others[index].bytes);
}

int bwgmma_start(bwgmma_task *first) {
    if (running) return BWGMMA_RUNNING;
    for_each_task(first, hand_over);
    /* Behind a full queue of instructions the start would be kept waiting, so those finish first. */
    while (REGISTER(STATUS) & BWGMMA_BUSY) continue;
    REGISTER(CONTROL) = BWGMMA_ACKNOWLEDGE_JOB;
    REGISTER(JOB_RECORD) = on_bus(first->record);
    REGISTER(JOB_PROGRAM) = on_bus(first->program);
    running = first, failed = NULL, failed_place = 0;
    BWGMMA_FENCE();
    REGISTER(JOB_START) = first->sizes;
    return 0;
}

int bwgmma_poll(void) {
    bwgmma_task *first = running;
    if (!first) return outcome;
    if (!(REGISTER(STATUS) & BWGMMA_JOB_ENDED)) return BWGMMA_RUNNING;
    int fault = (int)REGISTER(JOB_FAULT);
    if (!running) return outcome; /* The interrupt's handler got here first. */
    outcome = fault;
    if (fault) failed_place = REGISTER(JOB_FAULT_PLACE);
    BWGMMA_FENCE();
    if (fault || bwgmma_hooks.invalidate) for_each_task(first, take_back);
    REGISTER(CONTROL) = BWGMMA_ACKNOWLEDGE_JOB;
    running = NULL;
    return fault;
}

int bwgmma_finish(void) {
    int result;
    while ((result = bwgmma_poll()) == BWGMMA_RUNNING) continue;
    return result;
}

int bwgmma_stop(void) {
    int result;
    /* Again and again, since a stop misses a job that is still on its way to the sequencer. */
    while ((result = bwgmma_poll()) == BWGMMA_RUNNING) REGISTER(CONTROL) = BWGMMA_STOP_JOB;
    return result;
}

const bwgmma_task *bwgmma_failed_task(uint32_t *place) {
    if (place) *place = failed_place;
    return failed;
}

void bwgmma_enable_interrupt(bool enabled) { REGISTER(INTERRUPTS) = enabled; }

uint32_t bwgmma_cycles(void) { return REGISTER(CYCLES); }

static int run(bwgmma_task *task) {
    if (running) return BWGMMA_RUNNING;
    uint32_t interrupts = REGISTER(INTERRUPTS);
    REGISTER(INTERRUPTS) = 0;
    bwgmma_start(task);
    while (!(REGISTER(STATUS) & BWGMMA_JOB_ENDED)) continue; /* The shortest loop sees the end soonest. */
    int result = bwgmma_finish();
    REGISTER(INTERRUPTS) = interrupts;
    failed = NULL; /* The task goes with this call's stack. */
    return result;
}
