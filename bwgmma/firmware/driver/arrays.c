/* A task's arrays: noting where they lie, checking that, and walking over their bytes.
 *
 * `add_array` describes an array's first row. `add_rows` and `add_axis` then repeat all that it has so far. */

#define STRIDE_LIMIT (1u << 30) /* In elements of up to 32 bits. */

enum { OPERAND, RESULT };

/* A small CPU takes several cycles for an instruction and dozens for a product, and the tile is idle meanwhile. So a
 * draft only gathers bounds, and the arrays are checked one by one if those leave a doubt. */
typedef struct {
    bwgmma_task *task;
    uint32_t array_count;
    const char *bad_field;               /* One whose value makes no sense. */
    uint32_t addresses, strides, counts; /* Each has all of them, or-ed together. */
    uint32_t longest_row;                /* At least. */
    /* Of the array that is being described: */
    struct bwgmma_array *array;
    uint32_t log, columns, axis_count;
    uint32_t outer_stride, outer_count; /* Their product is the next axis's dense stride. */
} draft;

INLINE void expect(draft *plan, bool is_sensible, const char *field) {
    if (RARELY(!is_sensible)) plan->bad_field = field;
}

INLINE void begin_draft(draft *plan, bwgmma_task *task) {
    plan->task = task, plan->bad_field = NULL;
    plan->array_count = plan->addresses = plan->strides = plan->longest_row = 0, plan->counts = 1;
    task->next = NULL, task->sizes = 0, task->record_count = 1;
}

/* An odd count of FP4 gives an odd number, so that it is found misaligned. */
INLINE uint32_t in_bytes(uint32_t elements, uint32_t log) {
    return RARELY(log < FP8_LOG) ? elements / 2 | elements % 2 : elements << (log - FP8_LOG);
}

/* An element has `1 << log` bits. Returns the array's address on the bus. */
INLINE uint32_t add_array(draft *plan, int role, const char *field, const void *start, uint32_t log, uint32_t columns) {
    struct bwgmma_array *array = plan->array_count++ ? plan->array + 1 : plan->task->arrays;
    uint32_t address = RARELY(!start) ? 0 : on_bus(start), bytes = in_bytes(columns, log);
    expect(plan, start, field);
    array->start = start, array->field = field, array->row_bytes = bytes;
    array->is_result = role == RESULT, array->axis_count = 0;
    plan->addresses |= address, plan->longest_row |= bytes;
    plan->array = array, plan->log = log, plan->columns = columns, plan->axis_count = 0;
    plan->outer_stride = bytes, plan->outer_count = 1;
    return address;
}

/* One that overflows comes out longer than global memory. */
INLINE uint32_t dense_stride(const draft *plan) {
    if (plan->outer_count == 1) return plan->outer_stride;
    uint64_t stride = (uint64_t)plan->outer_stride * plan->outer_count;
    return RARELY(stride >> 32) ? 0xFFFFFFF0u : (uint32_t)stride;
}

/* `given` is the job's stride. Returns the one for the record, in bytes. */
INLINE uint32_t add_axis(draft *plan, const char *field, uint32_t count, uint32_t given) {
    if (RARELY(given == BWGMMA_SHARED)) {
        expect(plan, count == 1 || !plan->array->is_result, field);
        return 0;
    }
    if (given) expect(plan, given < (plan->log > FP32_LOG ? STRIDE_LIMIT / 2 : STRIDE_LIMIT), field);
    uint32_t stride = given ? in_bytes(given, plan->log) : dense_stride(plan);
    plan->outer_stride = stride, plan->outer_count = count;
    if (RARELY(count == 1)) return 0;
    struct bwgmma_axis *axis = &plan->array->axes[plan->axis_count];
    axis->field = field, axis->count = count, axis->stride = stride;
    plan->array->axis_count = (uint8_t)++plan->axis_count;
    plan->strides |= stride, plan->counts |= count;
    return stride;
}

INLINE uint32_t add_rows(draft *plan, const char *field, uint32_t rows, uint32_t given) {
    if (given) expect(plan, given >= plan->columns && given != BWGMMA_SHARED, field);
    return add_axis(plan, field, rows, given);
}

static const uint8_t zeros[16] BWGMMA_ALIGNED = {0};

INLINE uint32_t add_zeros(draft *plan) { return add_array(plan, OPERAND, "program", zeros, FP8_LOG, sizeof zeros); }

/* In a record, 0 stands for an array that is left out. So one that lies at 0 gets 1, which schedules round down. */
INLINE uint32_t optional(uint32_t address) { return or_else(address, 1); }

/* The bytes from an array's start to the end of its last row. */
static uint64_t extent(const struct bwgmma_array *array) {
    uint64_t bytes = array->row_bytes;
    for (uint32_t n = 0; n < array->axis_count; n++)
        bytes += (uint64_t)array->axes[n].stride * (array->axes[n].count - 1);
    return bytes;
}

NOINLINE int check_arrays(const bwgmma_task *task) {
    const struct bwgmma_array *array = task->arrays;
    for (uint32_t left = task->array_count; left; left--, array++) {
        uint32_t address = on_bus(array->start);
        REQUIRE(address < BWGMMA_MEMORY_LIMIT, RANGE, array->field);
        REQUIRE(address % 16 == 0, MISALIGNED, array->field);
        for (uint32_t n = 0; n < array->axis_count; n++)
            REQUIRE(array->axes[n].stride % 16 == 0, MISALIGNED, array->axes[n].field);
        REQUIRE(address + extent(array) <= BWGMMA_MEMORY_LIMIT, RANGE, array->field);
    }
    return 0;
}

/* Returns why the job is refused, or else makes the task ready to start. */
INLINE int end_draft(const draft *plan, const uint32_t *program, uint32_t sizes) {
    bwgmma_task *task = plan->task;
    task->array_count = plan->array_count;
    REQUIRE(!plan->bad_field, VALUE, plan->bad_field);
    uint64_t longest_axis = (uint64_t)(plan->strides | plan->longest_row) * plan->counts;
    bool is_aligned = (plan->addresses | plan->strides) % 16 == 0;
    if (RARELY(!is_aligned || plan->addresses + 4 * longest_axis > BWGMMA_MEMORY_LIMIT)) { /* A row and three axes. */
        int cause = check_arrays(task);
        if (cause) return cause;
    }
    task->program = program, task->program_address = on_bus(program);
    REQUIRE(task->program_address < BWGMMA_JOB_LIMIT, RANGE, "program");
    task->sizes = sizes;
    return 0;
}

typedef void run_visitor(void *start, size_t bytes);

/* Visits the runs of `bytes` that start along the axes from `innermost` up to `end`. */
static void for_each_run(uintptr_t start, uint32_t bytes, const struct bwgmma_axis *innermost,
                         const struct bwgmma_axis *end, run_visitor *visit) {
    if (innermost == end) {
        visit((void *)start, bytes);
        return;
    }
    const struct bwgmma_axis *outermost = end - 1;
    for (uint32_t left = outermost->count; left; left--, start += outermost->stride)
        for_each_run(start, bytes, innermost, outermost, visit);
}

/* Rows without a gap between them are one run. Gives its length, and returns the first axis along which it repeats. */
INLINE const struct bwgmma_axis *join_rows(const struct bwgmma_array *array, uint32_t *bytes) {
    const struct bwgmma_axis *axis = array->axes, *end = axis + array->axis_count;
    for (*bytes = array->row_bytes; axis != end && axis->stride == *bytes; axis++) *bytes *= axis->count;
    return axis;
}

/* Visits the bytes of the results and no others. */
static void for_each_result_run(const bwgmma_task *task, run_visitor *visit) {
    const struct bwgmma_array *array = task->arrays;
    for (uint32_t left = task->array_count, bytes; left; left--, array++) {
        if (!array->is_result) continue;
        const struct bwgmma_axis *axis = join_rows(array, &bytes);
        for_each_run((uintptr_t)array->start, bytes, axis, array->axes + array->axis_count, visit);
    }
}

/* Where the results start if they are all one run, and otherwise null. */
INLINE void *only_result_run(const bwgmma_task *task, uint32_t *bytes) {
    const struct bwgmma_array *array = task->arrays;
    const void *start = NULL;
    for (uint32_t left = task->array_count; left; left--, array++) {
        if (!array->is_result) continue;
        if (start || join_rows(array, bytes) != array->axes + array->axis_count) return NULL;
        start = array->start;
    }
    return (void *)(uintptr_t)start;
}

/* For a sum of nothing, which leaves the tile nothing to compute. `volatile` keeps it from becoming a `memset`. */
static void fill_with_zeros(void *start, size_t bytes) {
    for (volatile uint8_t *byte = start; bytes; bytes--) *byte++ = 0;
}
