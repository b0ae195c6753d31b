/* The kernels of the stages with no matrix and no attention. */
#include "recorder.h"

#define ROW_THREADS 256
#define DELTA_THREADS 128
#define SIEVE_LOGITS 16 /* that a thread may send */

static uint32_t width_of(const pi_node *node) { return node ? (uint32_t)node->width : 0; }

void pi_vk_record_rows(pi_vk_recorder *recorder, const pi_stage *stage, uint32_t rows) {
    const pi_node *node = stage->node, *tail = stage->tail;
    pi_vk_kernel kernel = {.shader = SHADER_rows,
                           .THREADS = pi_vk_threads(recorder, ROW_THREADS),
                           .OP = stage->op,
                           .COLUMNS = width_of(node),
                           .HEAD_DIM = 1};
    struct RowArguments arguments = {.rows = recorder->kept, .count = rows};
    pi_vk_grid grid = {PI_CEIL_DIV(kernel.COLUMNS, kernel.THREADS), 1, 1};
    for (int i = 0; i < PI_MAX_INPUTS; i++) arguments.inputs[i] = pi_vk_value(recorder, stage->inputs[i]);
    if (stage->op == PI_OP_KEEP_ROWS) {
        pi_vk_dispatch(recorder, kernel, &arguments, sizeof arguments, grid);
        return;
    }
    kernel.TAIL = tail ? tail->op : 0;
    kernel.ACTIVATION = (uint32_t)(tail ? tail : node)->activation;
    kernel.EPSILON_BITS = pi_float_bits(node->epsilon);
    kernel.CAP_BITS = pi_float_bits(node->cap);
    kernel.WIDTH_0 = width_of(stage->inputs[0]);
    kernel.WIDTH_1 = width_of(stage->inputs[1]);
    kernel.WIDTH_2 = width_of(stage->inputs[2]);
    kernel.HEAD_DIM = (uint32_t)PI_MAX(node->head_dim, 1);
    kernel.GAINS = node->weight ? (uint32_t)node->weight->columns : 0;
    arguments.result = pi_vk_value(recorder, stage->outputs[0]);
    arguments.weight = pi_vk_weight(recorder, node->weight);
    arguments.rows = recorder->rows;
    arguments.first = (uint32_t)node->first;
    arguments.scale = node->scale;
    arguments.tail_scale = tail ? tail->scale : 1;
    grid.y = rows;
    if (stage->op == PI_OP_EMBED) {
        kernel.FAMILY_0 = (uint32_t)node->weight->format->family;
        kernel.PIECE_BYTES = pi_vk_piece_bytes(recorder->model, node->weight);
    }
    if (stage->op == PI_OP_ROPE) arguments.rotations = pi_vk_use_rope(recorder, node, &kernel);
    if (stage->op == PI_OP_MIX) kernel.SLOTS = (uint32_t)pi_chosen(node->inputs[1]);
    if (stage->op == PI_OP_ROUTE) {
        kernel.shader = SHADER_route;
        kernel.EXPERTS = kernel.WIDTH_0;
        kernel.SLOTS = (uint32_t)pi_chosen(node);
        grid = (pi_vk_grid){rows, 1, 1};
    } else {
        arguments.next = pi_vk_prepare_next(recorder, stage, &kernel);
    }
    pi_vk_dispatch(recorder, kernel, &arguments, sizeof arguments, grid);
}

void pi_vk_record_recurrent(pi_vk_recorder *recorder, const pi_stage *stage) {
    const pi_node *node = stage->node;
    pi_vk_kernel kernel = {
        .shader = SHADER_conv, .THREADS = pi_vk_threads(recorder, DELTA_THREADS), .COLUMNS = width_of(node), .TEAM = 1};
    if (stage->op == PI_OP_CONV) {
        kernel.DEPTH = (uint32_t)(node->weight->columns / node->width);
    } else {
        kernel.shader = SHADER_delta;
        kernel.EPSILON_BITS = pi_float_bits(node->epsilon);
        kernel.HEAD_DIM = (uint32_t)node->head_dim;
        kernel.HEADS = kernel.COLUMNS / kernel.HEAD_DIM;
        kernel.KV_HEADS = (width_of(node->inputs[0]) - kernel.COLUMNS) / 2 / kernel.HEAD_DIM;
        kernel.TEAM = kernel.HEAD_DIM % 32 == 0 && recorder->traits->subgroup >= 8 ? 8 : 4;
    }
    struct RecurrentArguments arguments = {.weight = pi_vk_weight(recorder, node->weight),
                                           .bias = pi_vk_weight(recorder, node->bias),
                                           .result = pi_vk_value(recorder, node),
                                           .rows = recorder->rows,
                                           .runs = recorder->runs,
                                           .pages = recorder->pages,
                                           .layer_offset = pi_vk_layer_offset(recorder, node)};
    for (int i = 0; i < PI_MAX_INPUTS; i++) arguments.inputs[i] = pi_vk_value(recorder, stage->inputs[i]);
    pi_vk_grid grid = {PI_CEIL_DIV(kernel.COLUMNS * kernel.TEAM, kernel.THREADS), (uint32_t)recorder->shape->runs, 1};
    pi_vk_dispatch(recorder, kernel, &arguments, sizeof arguments, grid);
}

void pi_vk_record_sieve(pi_vk_recorder *recorder) {
    const pi_vk_program *program = recorder->program;
    const pi_node *logits = pi_logits_node(recorder->model->graph);
    pi_vk_kernel kernel = {.shader = SHADER_sieve,
                           .THREADS = pi_vk_threads(recorder, ROW_THREADS),
                           .COLUMNS = width_of(logits),
                           .DEPTH = SIEVE_LOGITS};
    struct RowArguments arguments = {.inputs = {program->logits.address, program->maxima.address},
                                     .result = pi_vk_planned_value(program, logits),
                                     .weight = program->host_maxima.address};
    for (int pass = 0; pass < 2; pass++) {
        kernel.PARTIAL = pass == 0;
        uint32_t each = kernel.THREADS * (kernel.PARTIAL ? PI_SIEVE_BLOCK : SIEVE_LOGITS);
        pi_vk_dispatch(recorder, kernel, &arguments, sizeof arguments,
                       (pi_vk_grid){PI_CEIL_DIV(kernel.COLUMNS, each), (uint32_t)recorder->shape->kept, 1});
    }
}
