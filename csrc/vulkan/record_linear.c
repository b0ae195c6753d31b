/* Chooses and sizes the kernels of a linear stage, from the device's traits and the shapes. */
#include "recorder.h"

#define MATVEC_TOKENS 8 /* the most for a workgroup */

static bool uses_matvec(const pi_vk_recorder *recorder, uint32_t rows) {
    return rows <= 16 || recorder->traits->description.tier < PI_VULKAN_MATRIX;
}

static Address gains_of(const pi_vk_recorder *recorder, const pi_stage *stage) {
    return pi_vk_weight_of(recorder, stage->norm ? stage->norm->weight : NULL)->address;
}

static NextOperand write_operand_of(const pi_vk_recorder *recorder, const pi_stage *linear, int buffer,
                                    pi_vk_kernel *kernel) {
    for (int s = 0; s < linear->segment_count; s++)
        kernel->NEXT_FORMS |= linear->segments[s]->weight->format->family & PI_FLOAT ? OPERAND_FLOATS : OPERAND_CODES;
    kernel->NEXT_NORM = linear->norm != NULL;
    return (NextOperand){recorder->program->operands[buffer].address, gains_of(recorder, linear)};
}

NextOperand pi_vk_prepare_next(pi_vk_recorder *recorder, const pi_stage *stage, pi_vk_kernel *kernel) {
    const pi_plan *plan = recorder->program->base.plan;
    const pi_stage *next = stage + 1, *end = plan->stages + plan->stage_count;
    while (next < end && (next->aside || pi_vk_rows_of(recorder, next) == 0)) next++;
    if (stage->aside || stage->outputs[1] || next == end || next->op != PI_OP_LINEAR ||
        next->inputs[0] != stage->outputs[0] || !uses_matvec(recorder, pi_vk_rows_of(recorder, next)))
        return (NextOperand){0};
    recorder->prepared = next;
    recorder->operand ^= 1;
    return write_operand_of(recorder, next, recorder->operand, kernel);
}

/* Workgroups along the rows, when each takes `block_rows` of a result. */
static uint32_t count_blocks(const pi_stage *stage, uint32_t block_rows) {
    uint32_t blocks = 0;
    for (int s = 0; s < PI_MAX_SEGMENTS && stage->outputs[s]; s++)
        blocks += PI_CEIL_DIV((uint32_t)stage->outputs[s]->width, block_rows);
    return blocks;
}

static void record_operand(pi_vk_recorder *recorder, const pi_stage *stage, uint32_t rows, int buffer) {
    pi_vk_kernel kernel = {.shader = SHADER_rows,
                           .THREADS = pi_vk_threads(recorder, 256),
                           .OP = PI_OP_LINEAR,
                           .COLUMNS = (uint32_t)stage->inputs[0]->width,
                           .HEAD_DIM = 1};
    struct RowArguments arguments = {.inputs = {pi_vk_value(recorder, stage->inputs[0])}};
    arguments.next = write_operand_of(recorder, stage, buffer, &kernel);
    pi_vk_dispatch(recorder, kernel, &arguments, sizeof arguments,
                   (pi_vk_grid){PI_CEIL_DIV(kernel.COLUMNS, kernel.THREADS), rows, 1});
}

static void record_matvec(pi_vk_recorder *recorder, const pi_stage *stage, pi_vk_kernel kernel,
                          struct LinearArguments *arguments) {
    uint32_t rows = arguments->count, tiles = count_blocks(stage, TILE_ROWS);
    kernel.shader = recorder->traits->description.tier >= PI_VULKAN_DOT ? SHADER_matvec_dot : SHADER_matvec;
    uint32_t wanted = tiles <= 256 ? 512 : tiles <= 1024 ? 256 : 128;
    for (kernel.TOKENS = 1; kernel.TOKENS < PI_MIN(rows, MATVEC_TOKENS);) kernel.TOKENS *= 2;
    uint32_t fitting = recorder->traits->limits.maxComputeSharedMemorySize / 8 / kernel.TOKENS;
    kernel.THREADS = pi_vk_threads(recorder, PI_MAX(PI_MIN(wanted, fitting), kernel.TOKENS * TILE_ROWS));
    kernel.TOKENS = PI_MIN(kernel.TOKENS, kernel.THREADS / TILE_ROWS);
    arguments->next = pi_vk_prepare_next(recorder, stage, &kernel);
    pi_vk_dispatch(recorder, kernel, arguments, sizeof *arguments,
                   (pi_vk_grid){tiles, PI_CEIL_DIV(rows, kernel.TOKENS), 1});
}

static void record_matmul(pi_vk_recorder *recorder, const pi_stage *stage, pi_vk_kernel kernel,
                          struct LinearArguments *arguments) {
    const pi_vk_traits *traits = recorder->traits;
    uint32_t rows = arguments->count;
    pi_vk_kernel halves = {.shader = SHADER_halves,
                           .THREADS = pi_vk_threads(recorder, 512),
                           .COLUMNS = kernel.COLUMNS,
                           .NORM = kernel.NORM};
    struct RowArguments input = {.inputs = {pi_vk_value(recorder, stage->inputs[0])},
                                 .next = {arguments->operand, gains_of(recorder, stage)},
                                 .number = arguments->epsilon};
    pi_vk_dispatch(recorder, halves, &input, sizeof input, (pi_vk_grid){rows, 1, 1});

    kernel.shader = SHADER_matmul;
    kernel.MATRIX_M = traits->matrix_m;
    kernel.MATRIX_N = traits->matrix_n;
    kernel.MATRIX_K = traits->matrix_k;
    bool large = rows > 64 && traits->limits.maxComputeSharedMemorySize >= 49152;
    kernel.BLOCK_ROWS = large ? 128 : 64;
    kernel.TOKENS = large ? 128 : 64;
    kernel.DEPTH = 4 * traits->matrix_k;
    kernel.PART_ROWS = 64;
    kernel.PART_TOKENS = large ? 32 : traits->matrix_m;
    kernel.THREADS = kernel.BLOCK_ROWS / kernel.PART_ROWS * (kernel.TOKENS / kernel.PART_TOKENS) * traits->subgroup;
    uint32_t blocks = count_blocks(stage, kernel.OP == PI_OP_GLU ? kernel.BLOCK_ROWS / 2 : kernel.BLOCK_ROWS);
    pi_vk_dispatch(recorder, kernel, arguments, sizeof *arguments,
                   (pi_vk_grid){PI_CEIL_DIV(rows, kernel.TOKENS), blocks, 1});
}

void pi_vk_record_linear(pi_vk_recorder *recorder, const pi_stage *stage, uint32_t rows) {
    int buffer = stage->aside ? OPERAND_ASIDE : recorder->operand;
    pi_vk_kernel kernel = {.OP = stage->tail ? stage->tail->op : PI_OP_LINEAR,
                           .COLUMNS = (uint32_t)stage->inputs[0]->width,
                           .NORM = stage->norm != NULL};
    struct LinearArguments arguments = {.operand = recorder->program->operands[buffer].address,
                                        .residual = pi_vk_value(recorder, stage->inputs[1]),
                                        .count = rows,
                                        .epsilon = stage->norm ? stage->norm->epsilon : 0,
                                        .scale = stage->tail ? stage->tail->scale : 1};
    uint32_t *families[] = {&kernel.FAMILY_0, &kernel.FAMILY_1, &kernel.FAMILY_2};
    uint32_t *widths[] = {&kernel.WIDTH_0, &kernel.WIDTH_1, &kernel.WIDTH_2};
    for (int s = 0; s < stage->segment_count; s++) {
        const pi_node *node = stage->segments[s];
        *families[s] = (uint32_t)node->weight->format->family;
        *widths[s] = (uint32_t)node->width;
        kernel.BIASES |= (node->bias ? 1U : 0U) << s;
        arguments.weights[s] = pi_vk_weight_of(recorder, node->weight)->address;
        arguments.half_gains[s] = pi_vk_weight_of(recorder, node->weight)->half_gain;
        arguments.biases[s] = pi_vk_weight_of(recorder, node->bias)->address;
        arguments.results[s] = pi_vk_value(recorder, stage->outputs[s]);
    }
    if (!uses_matvec(recorder, rows)) {
        record_matmul(recorder, stage, kernel, &arguments);
        return;
    }
    if (recorder->prepared != stage) record_operand(recorder, stage, rows, buffer);
    record_matvec(recorder, stage, kernel, &arguments);
}
