/* Ends jobs and fires handlers at every point where that can make a difference: before each of the driver's accesses to
 * memory or to a register. The driver is compiled with -fsanitize=thread, whose calls arrive here. */
#include "bwgmma_driver.h"
#include "mock_tile.h"

enum { JOBS = 3, NEVER = -1, MOST_POINTS = 20000, LONGER_THAN_A_CALL = 70 };

static BWGMMA_ALIGNED float a[64], d[16];
static const bwgmma_gemm_job job = {.m = 1, .n = 16, .k = 16, .a = a, .b = a, .d = d};
static bwgmma_task tasks[JOBS];

static int now, irq_due = NEVER, latency, timer_due = NEVER, interrupts, invalidations;
static bool is_in_handler;
static void (*irq_handler)(void), (*timer_handler)(void);
static int main_job; /* The number of the one that no handler started. */
static uint32_t faults[JOBS + 1];

static void take(void (*handler)(void)) {
    is_in_handler = true;
    handler();
    is_in_handler = false;
}

/* An interrupt controller that latches `irq`, so the handler runs even if the line has fallen since. */
static void point(void) {
    CHECK(++now < MOST_POINTS);
    tick();
    while (!is_in_handler) {
        if (irq_due == NEVER && tile.has_ended && tile.interrupts) irq_due = now + latency;
        if (timer_due != NEVER && now >= timer_due) {
            timer_due = NEVER;
            take(timer_handler);
        } else if (irq_due != NEVER && now >= irq_due) {
            irq_due = NEVER, interrupts++;
            take(irq_handler);
        } else {
            return;
        }
    }
}

#define ACCESSES(size) \
    void __tsan_read##size(void *address) { point(); } \
    void __tsan_write##size(void *address) { point(); }
ACCESSES(1) ACCESSES(2) ACCESSES(4) ACCESSES(8) ACCESSES(16) ACCESSES(_range)
void __tsan_init(void) {}
void __tsan_func_entry(void *caller) {}
void __tsan_func_exit(void) {}

/* Each result is invalidated once, after its job's end and before that is acknowledged. */
static void invalidate(void *start, size_t bytes) {
    point();
    CHECK(tile.has_ended && ++invalidations == tile.starts);
}

static void on_acknowledge(void) {
    if (!bwgmma_hooks.invalidate) invalidations++;
    CHECK(invalidations == tile.starts);
    faults[tile.starts] = tile.fault;
}

static int later_duration;

static void on_start(void) {
    tile.duration = later_duration, tile.next_fault = tile.starts % 2 ? BWGMMA_FAULT_BUS : 0;
    if (!is_in_handler) main_job = tile.starts;
}

static void begin(int first_duration, bool enabled) {
    now = 0, irq_due = timer_due = NEVER;
    bwgmma_enable_interrupt(enabled);
    now = interrupts = invalidations = main_job = tile.starts = 0, tile.duration = first_duration;
}

static void settle(void) {
    bwgmma_finish();
    while (irq_due != NEVER) point();
    CHECK(!tile.is_busy && !tile.has_ended && invalidations == tile.starts);
}

static void start_the_next(void) {
    int result = bwgmma_poll();
    if (result == BWGMMA_RUNNING) return;
    CHECK(result == (int)faults[tile.starts]);
    CHECK(bwgmma_failed_task(NULL) == (result ? &tasks[tile.starts - 1] : NULL));
    if (tile.starts < JOBS) bwgmma_start(&tasks[tile.starts]);
}

static void poll_only(void) { bwgmma_poll(); }

static void look_at_the_fault(void) {
    uint32_t place;
    const bwgmma_task *task = bwgmma_failed_task(&place);
    CHECK(!task == !place);
}

static void finish(void) { bwgmma_finish(); }

static int a_handler_starts_each_next_job(void) {
    void (*const meanwhile[])(void) = {poll_only, finish, look_at_the_fault};
    int runs = 0;
    irq_handler = start_the_next;
    for (int kind = 0; kind < 3; kind++)
        for (latency = 0; latency < 4; latency++)
            for (int first = 0; first < LONGER_THAN_A_CALL; first++)
                for (later_duration = 0; later_duration < LONGER_THAN_A_CALL; later_duration++, runs++) {
                    sprintf(situation, "main %d, latency %d, durations %d, %d", kind, latency, first, later_duration);
                    begin(first, true);
                    CHECK(bwgmma_start(tasks) == 0);
                    while (interrupts < JOBS) meanwhile[kind]();
                    settle();
                    CHECK(tile.starts == JOBS && interrupts == JOBS && tile.interrupts);
                }
    return runs;
}

/* The handler may come too late to hear of an end, which main's poll has then heard of. */
static int an_interrupt_comes_late(void) {
    int runs = 0;
    irq_handler = start_the_next;
    for (latency = 4; latency < LONGER_THAN_A_CALL; latency++)
        for (int first = 0; first < 20; first++)
            for (later_duration = 0; later_duration < LONGER_THAN_A_CALL; later_duration++, runs++) {
                sprintf(situation, "latency %d, durations %d, %d", latency, first, later_duration);
                begin(first, true);
                CHECK(bwgmma_start(tasks) == 0);
                while (tile.is_busy || tile.has_ended || irq_due != NEVER) bwgmma_poll();
                settle();
                CHECK(interrupts <= 2 * tile.starts && tile.interrupts);
            }
    return runs;
}

static bool wants_interrupts;

static void enable(void) { bwgmma_enable_interrupt(wants_interrupts = true); }

static void disable(void) { bwgmma_enable_interrupt(wants_interrupts = false); }

static void start(void) {
    int before = tile.starts, result = bwgmma_start(&tasks[is_in_handler]);
    CHECK(result == 0 || result == BWGMMA_RUNNING);
    CHECK(!result == (is_in_handler ? tile.starts > before : main_job > 0));
}

static void stop(void) {
    bwgmma_stop();
    CHECK(!is_in_handler || !tile.is_busy);
}

static void blocking(void) {
    int before = tile.starts, result = bwgmma_gemm(&job);
    int number = !is_in_handler ? main_job : tile.starts > before ? tile.starts : 0;
    CHECK(result == (number ? (int)faults[number] : BWGMMA_RUNNING));
}

static void start_and_finish(void) { start(), finish(); }

static void start_and_stop(void) { start(), stop(); }

static int a_timer_calls_anything(void) {
    void (*const in_main[])(void) = {start_and_finish, start_and_stop, blocking};
    void (*const in_timer[])(void) = {poll_only, finish, stop, start, blocking, enable, disable};
    int runs = 0;
    irq_handler = poll_only, latency = 0;
    for (int kind = 0; kind < 3 * 7 * 2; kind++)
        for (later_duration = 0; later_duration < 40; later_duration += 3)
            for (int due = 1, has_fired = 1; has_fired; due++, runs++) {
                sprintf(situation, "kind %d, duration %d, the timer at %d", kind, later_duration, due);
                begin(later_duration, wants_interrupts = kind % 2);
                timer_handler = in_timer[kind / 2 % 7], timer_due = due;
                in_main[kind / 14]();
                has_fired = timer_due == NEVER, timer_due = NEVER;
                settle();
                CHECK(tile.interrupts == wants_interrupts && interrupts <= 2 * tile.starts);
            }
    return runs;
}

static int total;

/* Without hooks, a blocking call takes the short way. */
static void a_timer_meets_the_short_way(void) {
    bwgmma_hooks = (bwgmma_system_hooks){0};
    begin(0, false), blocking();
    CHECK(tile.program != tasks[0].program_address);
    total += a_timer_calls_anything();
}

int main(void) {
    bwgmma_hooks = (bwgmma_system_hooks){NULL, invalidate, low_bits};
    for (int n = 0; n < JOBS; n++) CHECK(bwgmma_prepare_gemm(&tasks[n], &job) == 0);
    tile.on_access = point, tile.on_start = on_start, tile.on_acknowledge = on_acknowledge;
    total = a_handler_starts_each_next_job() + an_interrupt_comes_late() + a_timer_calls_anything();
    on_low_stack(a_timer_meets_the_short_way);
    printf("%d\n", total);
}
