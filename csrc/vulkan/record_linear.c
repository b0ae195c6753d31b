/* Chooses and sizes the kernels of a matrix stage, from the device's traits and the shapes. */
#include "recorder.h"

#define MATVEC_MOST_ROWS 4 /* beyond which the matrix units take over */
#define MATVEC_MOST_EXPERT_ROWS 12
#define MATVEC_TOKENS 4 /* the most for a workgroup */
#define MATVEC_FEW_TILES 256
#define MATVEC_FEW_THREADS 512 /* with few tiles, each needs many threads to keep the memory busy */
#define MATVEC_MANY_THREADS 256
#define MATMUL_SUBGROUPS 4
#define MATMUL_LEAST_TOKENS 16
#define MATMUL_MOST_TOKENS 64
#define MATMUL_STAGED_HALVES 4096
#define SLICE_LEAST_UNITS 2
#define MOST_SLICES 16
#define LOOK_AHEAD 6 /* stages within which a value's operand is written in advance */

/* SHADER_matvec stands for either mat-vec. */
static pi_vk_shader choose_shader(const pi_vk_recorder *recorder, const pi_stage *stage) {
    uint32_t rows = pi_vk_rows_of(recorder, stage);
    if (rows <= (stage->op == PI_OP_EXPERTS ? MATVEC_MOST_EXPERT_ROWS : MATVEC_MOST_ROWS)) return SHADER_matvec;
    return pi_vk_may_use(recorder->traits, SHADER_matmul) ? SHADER_matmul : SHADER_matvec;
}

size_t pi_vk_operand_bytes(const pi_vk_traits *traits, const pi_stage *stage, int rows) {
    size_t groups = (size_t)PI_ROUND_UP(stage->node->weight->columns, PI_GROUP * UNIT_GROUPS) / PI_GROUP;
    size_t inputs = (size_t)PI_ROUND_UP(rows, MATMUL_MOST_TOKENS) * pi_slots(stage) / pi_slots_sharing(stage);
    /* The mat-vec's form is the larger, but beside matrix units it has few rows. */
    return FACTOR_BYTES + inputs * groups * (pi_vk_may_use(traits, SHADER_matmul) ? PI_GROUP * 2 : OPERAND_GROUP_BYTES);
}

static uint32_t norm_kind(const pi_node *norm) { return !norm ? 0 : norm->weight ? NORM_WITH_GAINS : NORM_PLAIN; }

static Address gains_of(const pi_vk_recorder *recorder, const pi_node *norm) {
    return pi_vk_weight(recorder, norm ? norm->weight : NULL);
}

static pi_vk_operand operand_of(const pi_stage *stage) {
    pi_vk_operand operand = {stage->inputs[0], stage->norm, 0};
    for (int s = 0; s < stage->segment_count; s++)
        operand.forms |= stage->segments[s]->weight->format->family & PI_FLOAT ? OPERAND_FLOATS : OPERAND_CODES;
    return operand;
}

/* Takes the oldest buffer that the current stage isn't reading. */
static int claim_buffer(pi_vk_recorder *recorder, const pi_stage *stage, pi_vk_operand operand) {
    if (stage->aside) return OPERAND_ASIDE;
    do recorder->newest_operand = (recorder->newest_operand + 1) % OPERAND_ASIDE;
    while (recorder->newest_operand == recorder->operand_in_use);
    recorder->operands[recorder->newest_operand] = operand;
    return recorder->newest_operand;
}

static NextOperand write_operand(const pi_vk_recorder *recorder, pi_vk_operand operand, int buffer,
                                 pi_vk_kernel *kernel) {
    kernel->NEXT_FORMS = operand.forms;
    kernel->NEXT_NORM = norm_kind(operand.norm);
    return (NextOperand){recorder->program->operands[buffer].address, gains_of(recorder, operand.norm)};
}

NextOperand pi_vk_prepare_next(pi_vk_recorder *recorder, const pi_stage *stage, pi_vk_kernel *kernel) {
    const pi_plan *plan = recorder->program->base.plan;
    const pi_node *value = stage->outputs[0];
    pi_vk_operand wanted = {0};
    int left = stage->aside || stage->outputs[1] ? 0 : LOOK_AHEAD;
    for (const pi_stage *next = stage + 1; left && next < plan->stages + recorder->shape->end_stage; next++) {
        if (next->aside || pi_vk_rows_of(recorder, next) == 0) continue;
        left = next->op == PI_OP_KEEP_ROWS ? 0 : left - 1;
        if (!pi_multiplies(next->op) || next->inputs[0] != value || choose_shader(recorder, next) != SHADER_matvec)
            continue;
        if (next->node->weight->columns * pi_slots(stage) != value->width ||
            (wanted.value && wanted.norm != next->norm))
            continue;
        wanted = (pi_vk_operand){value, next->norm, wanted.forms | operand_of(next).forms};
    }
    return wanted.value ? write_operand(recorder, wanted, claim_buffer(recorder, stage, wanted), kernel)
                        : (NextOperand){0};
}

/* The buffer with the stage's operand, which takes a dispatch of its own if no earlier kernel wrote it. */
static int find_operand(pi_vk_recorder *recorder, const pi_stage *stage, uint32_t columns, uint32_t input_rows) {
    pi_vk_operand wanted = operand_of(stage);
    for (int buffer = 0; !stage->aside && buffer < OPERAND_ASIDE; buffer++) {
        const pi_vk_operand *held = &recorder->operands[buffer];
        if (held->value == wanted.value && held->norm == wanted.norm && !(wanted.forms & ~held->forms)) return buffer;
    }
    int buffer = claim_buffer(recorder, stage, wanted);
    pi_vk_kernel kernel = {.shader = SHADER_rows,
                           .THREADS = pi_vk_threads(recorder, 256),
                           .OP = PI_OP_LINEAR,
                           .COLUMNS = columns,
                           .WIDTH_0 = columns,
                           .HEAD_DIM = 1};
    struct RowArguments arguments = {.inputs = {pi_vk_value(recorder, wanted.value)}};
    arguments.next = write_operand(recorder, wanted, buffer, &kernel);
    pi_vk_dispatch(recorder, kernel, &arguments, sizeof arguments,
                   (pi_vk_grid){PI_CEIL_DIV(columns, kernel.THREADS), input_rows, 1});
    return buffer;
}

/* Workgroups along the rows, when each takes `block_rows` of a result. */
static uint32_t count_blocks(const pi_stage *stage, uint32_t block_rows) {
    uint32_t blocks = 0;
    for (int s = 0; s < PI_MAX_SEGMENTS && stage->outputs[s]; s++)
        blocks += PI_CEIL_DIV((uint32_t)(stage->outputs[s]->width / pi_slots(stage)), block_rows);
    return blocks;
}

/* The operand's form, if it has only one and that fits in shared memory beside the mat-vec's own arrays; or 0. */
static uint32_t shared_form(const pi_vk_recorder *recorder, const pi_stage *stage, const pi_vk_kernel *kernel) {
    uint32_t forms = operand_of(stage).forms, group_bytes = 16 * (forms == OPERAND_CODES ? 3 : 9);
    uint32_t own_bytes = kernel->TOKENS * (5 * kernel->THREADS + 12 * TILE_ROWS) + 512;
    uint32_t bytes = own_bytes + kernel->TOKENS * PI_CEIL_DIV(kernel->COLUMNS, PI_GROUP) * group_bytes;
    return forms != (OPERAND_CODES | OPERAND_FLOATS) && bytes <= recorder->traits->limits.maxComputeSharedMemorySize
               ? forms
               : 0;
}

static void record_matvec(pi_vk_recorder *recorder, const pi_stage *stage, pi_vk_kernel kernel,
                          struct LinearArguments *arguments) {
    uint32_t slots = arguments->count, tiles = count_blocks(stage, TILE_ROWS);
    int buffer = find_operand(recorder, stage, kernel.COLUMNS, slots / kernel.SHARING);
    if (!stage->aside) recorder->operand_in_use = buffer;
    arguments->operand = recorder->program->operands[buffer].address;
    if (pi_vk_may_use(recorder->traits, SHADER_matvec_dot)) kernel.shader = SHADER_matvec_dot;
    for (kernel.TOKENS = 1; !kernel.EXPERTS && kernel.TOKENS < PI_MIN(slots, MATVEC_TOKENS);) kernel.TOKENS *= 2;
    uint32_t wanted =
        tiles * kernel.SLOTS <= MATVEC_FEW_TILES || kernel.TOKENS > 1 ? MATVEC_FEW_THREADS : MATVEC_MANY_THREADS;
    bool of_floats = operand_of(stage).forms == OPERAND_FLOATS; /* a thread then has fewer bytes on their way */
    if (of_floats && slots == 1 && tiles <= MATVEC_FEW_TILES / 2) wanted *= 2;
    uint32_t fitting = recorder->traits->limits.maxComputeSharedMemorySize / 8 / kernel.TOKENS;
    kernel.THREADS = pi_vk_threads(recorder, PI_MAX(PI_MIN(wanted, fitting), kernel.TOKENS * TILE_ROWS));
    kernel.TOKENS = PI_MIN(kernel.TOKENS, kernel.THREADS / TILE_ROWS);
    kernel.FORMS = shared_form(recorder, stage, &kernel);
    arguments->next = pi_vk_prepare_next(recorder, stage, &kernel);
    pi_vk_dispatch(recorder, kernel, arguments, sizeof *arguments,
                   (pi_vk_grid){tiles, PI_CEIL_DIV(slots, kernel.TOKENS), 1});
}

static void record_halves(pi_vk_recorder *recorder, const pi_stage *stage, const pi_vk_kernel *product,
                          const struct LinearArguments *arguments) {
    pi_vk_kernel kernel = {.shader = SHADER_halves,
                           .THREADS = pi_vk_threads(recorder, product->COLUMNS > 4096   ? 512
                                                              : product->COLUMNS > 2048 ? 256
                                                                                        : 128),
                           .COLUMNS = product->COLUMNS,
                           .NORM = product->NORM,
                           .EPSILON_BITS = product->EPSILON_BITS};
    struct RowArguments input = {.inputs = {pi_vk_value(recorder, stage->inputs[0])},
                                 .next = {arguments->operand, gains_of(recorder, stage->norm)}};
    pi_vk_dispatch(recorder, kernel, &input, sizeof input, (pi_vk_grid){arguments->count / product->SHARING, 1, 1});
}

/* Returns the most shares that the slots can make. */
static uint32_t record_sort(pi_vk_recorder *recorder, const pi_stage *stage, const pi_vk_kernel *product,
                            const struct LinearArguments *arguments) {
    uint32_t shares = PI_MIN(arguments->count, arguments->count / product->TOKENS + product->EXPERTS);
    pi_vk_kernel kernel = {.shader = SHADER_sort,
                           .THREADS = pi_vk_threads(recorder, 512),
                           .EXPERTS = product->EXPERTS,
                           .SLOTS = product->SLOTS,
                           .TOKENS = product->TOKENS};
    struct RowArguments input = {
        .inputs = {arguments->second}, .result = arguments->next.operand, .count = arguments->count, .first = shares};
    if (recorder->sorted_route != stage->inputs[1] || recorder->share_tokens != product->TOKENS)
        pi_vk_dispatch(recorder, kernel, &input, sizeof input, (pi_vk_grid){1, 1, 1});
    recorder->sorted_route = stage->inputs[1];
    recorder->share_tokens = product->TOKENS;
    return shares;
}

/* Enough slices to give each core a few workgroups: the more, the fewer tokens they have. */
static uint32_t count_slices(const pi_vk_recorder *recorder, const pi_vk_kernel *kernel, uint32_t blocks) {
    const pi_vk_traits *traits = recorder->traits;
    size_t block_bytes = sizeof(float) * kernel->TOKENS * MATMUL_SUBGROUPS * kernel->PART_ROWS;
    uint32_t fitting = (uint32_t)((recorder->model->slice_sums.size - SLICE_SUMS_AT) / block_bytes);
    uint32_t wanted = traits->cores * (kernel->TOKENS == MATMUL_LEAST_TOKENS ? 4 : 2);
    uint32_t slices = PI_MIN(PI_MIN(wanted, fitting), SLICE_SUMS_AT / sizeof(uint32_t)) / blocks;
    slices = PI_MIN(slices, kernel->COLUMNS / (SLICE_LEAST_UNITS * UNIT_GROUPS * PI_GROUP));
    return PI_MAX(PI_MIN(slices, PI_MIN(traits->limits.maxComputeWorkGroupCount[2], MOST_SLICES)), 1);
}

static void record_matmul(pi_vk_recorder *recorder, const pi_stage *stage, pi_vk_kernel kernel,
                          struct LinearArguments *arguments) {
    pi_vk_use_matrices(recorder, &kernel);
    arguments->operand = recorder->program->operands[claim_buffer(recorder, stage, (pi_vk_operand){0})].address;
    record_halves(recorder, stage, &kernel, arguments);
    arguments->next = (NextOperand){recorder->program->sorted.address, recorder->model->slice_sums.address};
    uint32_t tokens =
        PI_MIN(arguments->count / PI_MAX(kernel.EXPERTS, 1), PI_MIN(4 * kernel.MATRIX_M, MATMUL_MOST_TOKENS));
    for (kernel.TOKENS = MATMUL_LEAST_TOKENS; kernel.TOKENS < tokens;) kernel.TOKENS *= 2;
    kernel.PART_ROWS = PI_MAX(2 * kernel.MATRIX_N, recorder->traits->subgroup / 2);
    kernel.DEPTH = PI_MIN(MATMUL_STAGED_HALVES / kernel.TOKENS, UNIT_GROUPS * PI_GROUP);
    kernel.THREADS = MATMUL_SUBGROUPS * recorder->traits->subgroup;
    pi_vk_grid grid = {PI_CEIL_DIV(arguments->count, kernel.TOKENS),
                       count_blocks(stage, MATMUL_SUBGROUPS * kernel.PART_ROWS / (kernel.TAIL == PI_OP_GLU ? 2 : 1)),
                       1};
    if (kernel.EXPERTS)
        grid.x = record_sort(recorder, stage, &kernel, arguments);
    else
        grid.z = count_slices(recorder, &kernel, grid.x * grid.y);
    pi_vk_dispatch(recorder, kernel, arguments, sizeof *arguments, grid);
}

void pi_vk_record_linear(pi_vk_recorder *recorder, const pi_stage *stage, uint32_t rows) {
    const pi_node *tail = stage->tail;
    pi_vk_kernel kernel = {.shader = choose_shader(recorder, stage),
                           .COLUMNS = (uint32_t)stage->node->weight->columns,
                           .NORM = norm_kind(stage->norm),
                           .EPSILON_BITS = stage->norm ? pi_float_bits(stage->norm->epsilon) : 0,
                           .EXPERTS = stage->op == PI_OP_EXPERTS ? (uint32_t)stage->node->weight->matrices : 0,
                           .SLOTS = (uint32_t)pi_slots(stage),
                           .SHARING = (uint32_t)pi_slots_sharing(stage)};
    if (tail) {
        kernel.TAIL = tail->op;
        kernel.ACTIVATION = (uint32_t)tail->activation;
        kernel.SCALE_BITS = pi_float_bits(tail->scale);
        kernel.CAP_BITS = pi_float_bits(tail->cap);
    }
    struct LinearArguments arguments = {.second = pi_vk_value(recorder, stage->inputs[1]),
                                        .count = rows * kernel.SLOTS};
    uint32_t *families[] = {&kernel.FAMILY_0, &kernel.FAMILY_1, &kernel.FAMILY_2};
    uint32_t *widths[] = {&kernel.WIDTH_0, &kernel.WIDTH_1, &kernel.WIDTH_2};
    for (int s = 0; s < stage->segment_count; s++) {
        const pi_node *node = stage->segments[s];
        *families[s] = (uint32_t)node->weight->format->family;
        *widths[s] = (uint32_t)node->width / kernel.SLOTS;
        kernel.PIECE_BYTES |= pi_vk_piece_bytes(recorder->model, node->weight);
        kernel.BIASES |= (node->bias ? 1U : 0U) << s;
        arguments.weights[s] = pi_vk_weight(recorder, node->weight);
        arguments.biases[s] = pi_vk_weight(recorder, node->bias);
        arguments.scales[s] = node->scale;
        arguments.results[s] = pi_vk_value(recorder, stage->outputs[s]);
    }
    (kernel.shader == SHADER_matvec ? record_matvec : record_matmul)(recorder, stage, kernel, &arguments);
}
