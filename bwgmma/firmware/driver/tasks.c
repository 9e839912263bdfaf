/* Starting tasks, and hearing of their end.
 *
 * Whoever starts or ends tasks holds a lock, and keeps `irq` low meanwhile. The lock needs no atomic instruction: a
 * handler that finds it free has given it back before the code that it interrupted goes on. */

typedef struct {
    uint32_t enabled, choices;
} interrupt_setting;

/* It fails in a handler that has interrupted the holder, who will restore the setting. */
INLINE bool lock(interrupt_setting *before) {
    before->choices = state.interrupt_choices;
    before->enabled = READ(INTERRUPTS);
    WRITE(INTERRUPTS, 0);
    /* The read waits for the write. An interrupt that was on its way arrives meanwhile, and finds the lock free. */
    if (RARELY(before->enabled)) (void)READ(INTERRUPTS);
    if (RARELY(state.is_locked)) return false;
    state.is_locked = true;
    return true;
}

/* A handler may choose another setting at any time, and its choice stands. */
INLINE void unlock(interrupt_setting before) {
    uint32_t choices = before.choices;
    state.is_locked = false;
    if (!RARELY(choices != state.interrupt_choices)) WRITE(INTERRUPTS, before.enabled);
    while (RARELY(choices != state.interrupt_choices)) {
        choices = state.interrupt_choices;
        WRITE(INTERRUPTS, state.wants_interrupt);
    }
}

void bwgmma_enable_interrupt(bool enabled) {
    state.wants_interrupt = enabled;
    state.interrupt_choices++;
    if (!state.is_locked) WRITE(INTERRUPTS, enabled);
}

bool bwgmma_is_interrupt_enabled(void) { return state.wants_interrupt; }

/* Visits the tasks of a chain until `visit` returns a cause. It comes to an end even if the chain runs in a circle. */
NOINLINE int for_each_task(bwgmma_task *first, int (*visit)(bwgmma_task *)) {
    const bwgmma_task *mark = NULL;
    uint32_t seen = 0;
    for (bwgmma_task *task = first; task && task != mark; task = task->next) {
        int cause = visit(task);
        if (cause) return state.failed = task, cause;
        seen++;
        if (!(seen & (seen - 1))) mark = task;
    }
    return 0;
}

/* Every record starts with these three words. */
INLINE void lead_to(uint32_t *record, uint32_t next, uint32_t program, uint32_t sizes) {
    record[GEMM_NEXT_RECORD] = next, record[GEMM_NEXT_PROGRAM] = program, record[GEMM_NEXT_SIZES] = sizes;
}

NOINLINE void clean_task(const bwgmma_task *task) {
    bwgmma_hooks.clean(task->records, task->record_count * sizeof task->records[0]);
    bwgmma_hooks.clean(task->program, (task->sizes >> 16) * 16);
    if (task->record_count > 1) bwgmma_hooks.clean(quantize_program, sizeof quantize_program);
    /* The results too, or a dirty line could later fall on one. */
    for (uint32_t index = 0; index < task->array_count; index++)
        bwgmma_hooks.clean(task->arrays[index].start, (size_t)extent(&task->arrays[index]));
}

INLINE int hand_over(bwgmma_task *task) {
    const bwgmma_task *next = task->next;
    REQUIRE(task->sizes, VALUE, "task");
    REQUIRE(on_bus(task->records) < BWGMMA_JOB_LIMIT - sizeof task->records, RANGE, "task");
    uint32_t *last = task->records[0];
    for (uint32_t index = 1; index < task->record_count; last = task->records[index++])
        lead_to(last, on_bus(task->records[index]), on_bus(quantize_program), BWGMMA_QUANTIZE_SIZES);
    if (next)
        lead_to(last, on_bus(next->records), next->program_address, next->sizes);
    else
        lead_to(last, 0, 0, 0);
    if (bwgmma_hooks.clean) clean_task(task);
    return 0;
}

static int hand_over_link(bwgmma_task *task) { return hand_over(task); }

INLINE void start_job(uint32_t record, uint32_t program, uint32_t sizes) {
    /* Behind a full queue of instructions the start would be kept waiting, so those finish first. */
    while (RARELY(READ(STATUS) & BWGMMA_BUSY)) continue;
    WRITE(CONTROL, BWGMMA_ACKNOWLEDGE_JOB);
    WRITE(JOB_RECORD, record);
    WRITE(JOB_PROGRAM, program);
    BWGMMA_FENCE();
    WRITE(JOB_START, sizes);
}

/* Needs the lock. */
INLINE void forget_outcome(void) {
    state.events++;
    if (RARELY(state.outcome)) state.failed = NULL, state.failed_place = 0, state.outcome = 0;
}

/* Needs the lock. */
INLINE int start_tasks(bwgmma_task *first) {
    if (RARELY(state.running)) return BWGMMA_RUNNING;
    forget_outcome();
    int cause = first ? for_each_task(first, hand_over_link) : refuse(BWGMMA_FAULT_VALUE, "task");
    state.outcome = cause ? cause : BWGMMA_RUNNING; /* So a caller who only looks at the end hears of a refusal too. */
    if (cause) return cause;
    state.running = first;
    start_job(on_bus(first->records), first->program_address, first->sizes);
    return 0;
}

static int has_faulted(bwgmma_task *task) {
    return READ(JOB_FAULT_RECORD) - on_bus(task->records) < sizeof task->records;
}

static int invalidate_results(bwgmma_task *task) {
    for_each_result_run(task, bwgmma_hooks.invalidate);
    return 0;
}

INLINE void note_fault(int fault) {
    state.failed_place = READ(JOB_FAULT_PLACE), state.refused_field = NULL, state.outcome = fault;
}

/* Needs the lock. The job may be one that this driver did not start. */
NOINLINE void end_tasks(uint32_t fault) {
    forget_outcome();
    if (RARELY(fault)) note_fault((int)fault), for_each_task(state.running, has_faulted);
    BWGMMA_FENCE();
    if (bwgmma_hooks.invalidate_all)
        bwgmma_hooks.invalidate_all();
    else if (bwgmma_hooks.invalidate)
        for_each_task(state.running, invalidate_results);
    WRITE(CONTROL, BWGMMA_ACKNOWLEDGE_JOB);
    state.running = NULL;
}

int bwgmma_start(bwgmma_task *first) {
    interrupt_setting before;
    if (!lock(&before)) return BWGMMA_RUNNING;
    int result = start_tasks(first);
    unlock(before);
    return result;
}

/* It takes the lock only once a job has ended, so that a loop of polls never keeps `irq` from the handler. */
int bwgmma_poll(void) {
    interrupt_setting before;
    uint32_t events = state.events;
    if (!(READ(STATUS) & BWGMMA_JOB_ENDED)) return state.is_locked ? BWGMMA_RUNNING : state.outcome;
    if (!lock(&before)) return BWGMMA_RUNNING;
    if (events == state.events) end_tasks(READ(JOB_FAULT)); /* Or else a handler has dealt with that end. */
    int result = state.outcome;
    unlock(before);
    return result;
}

int bwgmma_finish(void) {
    int result;
    while ((result = bwgmma_poll()) == BWGMMA_RUNNING && !state.is_locked) continue;
    return result;
}

int bwgmma_stop(void) {
    interrupt_setting before;
    bool has_lock = lock(&before);
    uint32_t status;
    BWGMMA_FENCE();
    /* Again and again, since a stop misses a job that is still on its way to the sequencer. */
    while ((status = READ(STATUS)) & BWGMMA_BUSY) WRITE(CONTROL, BWGMMA_STOP_JOB);
    if (!has_lock) return BWGMMA_RUNNING;
    if (status & BWGMMA_JOB_ENDED)
        end_tasks(READ(JOB_FAULT));
    else if (state.running) /* The tile was reset under them. */
        end_tasks(BWGMMA_FAULT_STOPPED);
    int result = state.outcome;
    unlock(before);
    return result;
}

/* It counts down, since the clock could pass a late deadline and wrap between two looks. */
INLINE bool has_time(uint32_t *left, uint32_t *before) {
    uint32_t passed = READ(CYCLES) - *before;
    if (passed >= *left) return false;
    *left -= passed, *before += passed;
    return true;
}

int bwgmma_finish_within(uint32_t cycles) {
    uint32_t before = READ(CYCLES);
    int result;
    while ((result = bwgmma_poll()) == BWGMMA_RUNNING && !state.is_locked)
        if (!has_time(&cycles, &before)) return BWGMMA_TIMED_OUT;
    return result;
}

int bwgmma_stop_within(uint32_t cycles) {
    uint32_t before = READ(CYCLES);
    BWGMMA_FENCE();
    while (READ(STATUS) & BWGMMA_BUSY) {
        WRITE(CONTROL, BWGMMA_STOP_JOB);
        if (!has_time(&cycles, &before)) return BWGMMA_TIMED_OUT;
    }
    return bwgmma_stop();
}

const bwgmma_task *bwgmma_failed_task(uint32_t *place) {
    const bwgmma_task *task;
    uint32_t events;
    do {
        events = state.events;
        task = state.failed;
        if (place) *place = state.failed_place;
    } while (events != state.events);
    return task;
}

uint32_t bwgmma_cycles(void) { return READ(CYCLES); }

uint32_t bwgmma_register(uint32_t offset) { return BWGMMA_READ(BWGMMA_REGISTER_BASE + offset); }
