/* Chooses and sizes the kernels of a matrix stage, from the device's traits and the shapes. */
#include "recorder.h"

#define MATVEC_MOST_ROWS 4 /* beyond which the matrix units take over */
#define MATVEC_MOST_EXPERT_ROWS 16
#define MATVEC_TOKENS 4 /* the most for a workgroup */
#define MATVEC_FEW_TILES 256
#define MATVEC_FEW_THREADS 512 /* with few tiles, each needs many threads to keep the memory busy */
#define MATVEC_MANY_THREADS 256
#define MATMUL_FEW_ROWS 96 /* up to which a workgroup splits the columns rather than the rows */
#define MATMUL_ROWS 128
#define MATMUL_TOKENS 128
#define MATMUL_PART_TOKENS 64
#define MATMUL_ENOUGH_WORKGROUPS 80 /* with fewer, smaller ones do better */
#define MATMUL_STEPS 4              /* matrix products along the columns, between two barriers */
#define LOOK_AHEAD 6                /* stages within which a value's operand is written in advance */

static bool suits_few(const pi_vk_traits *traits, const pi_stage *stage, uint32_t rows) {
    bool has_own_rows = traits->subgroup >= traits->matrix_n && traits->subgroup <= TILE_ROWS;
    bool is_uniform = !pi_has_tail(stage, PI_OP_GLU) || /* or barriers would diverge */
                      stage->segments[0]->weight->format->family == stage->segments[1]->weight->format->family;
    return stage->op == PI_OP_LINEAR && rows <= MATMUL_FEW_ROWS && has_own_rows && is_uniform;
}

/* SHADER_matvec stands for either mat-vec. */
static pi_vk_shader choose_shader(const pi_vk_recorder *recorder, const pi_stage *stage) {
    uint32_t rows = pi_vk_rows_of(recorder, stage);
    if (rows <= (stage->op == PI_OP_EXPERTS ? MATVEC_MOST_EXPERT_ROWS : MATVEC_MOST_ROWS)) return SHADER_matvec;
    pi_vk_shader fastest = suits_few(recorder->traits, stage, rows) ? SHADER_matmul_few : SHADER_matmul;
    return pi_vk_may_use(recorder->traits, fastest) ? fastest : SHADER_matvec;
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
    uint32_t wanted = tiles * kernel.SLOTS <= MATVEC_FEW_TILES ? MATVEC_FEW_THREADS : MATVEC_MANY_THREADS;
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
                           .THREADS = pi_vk_threads(recorder, product->COLUMNS > 1024 ? 512 : 128),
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

static void record_few(pi_vk_recorder *recorder, const pi_stage *stage, pi_vk_kernel kernel,
                       const struct LinearArguments *arguments) {
    uint32_t tiles = count_blocks(stage, TILE_ROWS), fitting = recorder->traits->limits.maxComputeSharedMemorySize / 81;
    kernel.TOKENS = kernel.MATRIX_M * (arguments->count > kernel.MATRIX_M ? 2 : 1);
    kernel.THREADS =
        pi_vk_threads(recorder, PI_MIN(tiles <= MATVEC_FEW_TILES ? MATVEC_FEW_THREADS : MATVEC_MANY_THREADS, fitting));
    pi_vk_dispatch(recorder, kernel, arguments, sizeof *arguments,
                   (pi_vk_grid){PI_CEIL_DIV(arguments->count, kernel.TOKENS), tiles, 1});
}

static void record_matmul(pi_vk_recorder *recorder, const pi_stage *stage, pi_vk_kernel kernel,
                          struct LinearArguments *arguments) {
    const pi_vk_traits *traits = recorder->traits;
    pi_vk_use_matrices(recorder, &kernel);
    arguments->operand = recorder->program->operands[claim_buffer(recorder, stage, (pi_vk_operand){0})].address;
    record_halves(recorder, stage, &kernel, arguments);
    if (kernel.shader == SHADER_matmul_few) {
        record_few(recorder, stage, kernel, arguments);
        return;
    }
    arguments->next.operand = recorder->program->sorted.address;
    uint32_t gated = kernel.TAIL == PI_OP_GLU ? 2 : 1;
    bool tall = arguments->count / PI_MAX(kernel.EXPERTS, 1) > 64 && traits->limits.maxComputeSharedMemorySize >= 49152;
    bool large = tall && count_blocks(stage, MATMUL_ROWS / gated) * PI_CEIL_DIV(arguments->count, MATMUL_TOKENS) >=
                             MATMUL_ENOUGH_WORKGROUPS;
    kernel.BLOCK_ROWS = tall ? MATMUL_ROWS : 64;
    kernel.TOKENS = large ? MATMUL_TOKENS : 64;
    kernel.DEPTH = MATMUL_STEPS * traits->matrix_k;
    kernel.PART_ROWS = 64;
    kernel.PART_TOKENS = large ? MATMUL_PART_TOKENS : traits->matrix_m;
    kernel.THREADS = kernel.BLOCK_ROWS / kernel.PART_ROWS * (kernel.TOKENS / kernel.PART_TOKENS) * traits->subgroup;
    uint32_t shares = kernel.EXPERTS ? record_sort(recorder, stage, &kernel, arguments)
                                     : PI_CEIL_DIV(arguments->count, kernel.TOKENS);
    uint32_t blocks = count_blocks(stage, kernel.BLOCK_ROWS / gated);
    pi_vk_dispatch(recorder, kernel, arguments, sizeof *arguments, (pi_vk_grid){shares, blocks, 1});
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
