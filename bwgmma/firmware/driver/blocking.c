/* The steps of a blocking call. It holds the lock throughout, so no handler sees `state` between them.
 *
 * The tile is idle before the start and after the end, so whatever can wait is done in between. */

INLINE bool lock_while_idle(interrupt_setting *before) {
    if (RARELY(!lock(before))) return false;
    if (!RARELY(state.running)) return true;
    unlock(*before);
    return false;
}

/* Returns 0 or the cause of a fault. Its loop reads only a register, so that the tile has the memory to itself. */
INLINE int await_end(void) {
    while (!(READ(STATUS) & BWGMMA_JOB_ENDED)) continue;
    int fault = (int)READ(JOB_FAULT);
    if (RARELY(fault)) note_fault(fault);
    BWGMMA_FENCE();
    return fault;
}

INLINE void acknowledge_and_unlock(interrupt_setting before) {
    WRITE(CONTROL, BWGMMA_ACKNOWLEDGE_JOB);
    unlock(before);
}

/* The task is on the caller's stack. This function has a frame of its own, so that the task's margins lie between all
 * that changes while the tile works and a result that is further up the stack. */
NOINLINE int run(bwgmma_task *task) {
    interrupt_setting before;
    if (!lock_while_idle(&before)) return BWGMMA_RUNNING;
    int refusal = hand_over(task);
    if (!RARELY(refusal)) start_job(on_bus(task->records), task->program_address, task->sizes);
    forget_outcome();
    if (RARELY(refusal)) {
        state.outcome = refusal;
        unlock(before);
        return refusal;
    }
    uint32_t bytes = 0;
    void *only_run = bwgmma_hooks.invalidate ? only_result_run(task, &bytes) : NULL;
    int fault = await_end();
    if (bwgmma_hooks.invalidate_all)
        bwgmma_hooks.invalidate_all();
    else if (only_run)
        bwgmma_hooks.invalidate(only_run, bytes);
    else if (bwgmma_hooks.invalidate)
        invalidate_results(task);
    acknowledge_and_unlock(before);
    return fault;
}
