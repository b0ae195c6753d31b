/* Chooses and sizes the kernels of an attention stage. */
#include "recorder.h"

#define ENOUGH_WORKGROUPS 128 /* to keep a large GPU busy */

/* Query heads of one KV head share its loads, but sharing leaves fewer workgroups. */
static uint32_t choose_block_heads(const pi_vk_kernel *kernel, uint32_t workgroups_for_each_head) {
    uint32_t sharing = kernel->HEADS / kernel->KV_HEADS, block = 4;
    while (block > 1 && (sharing % block || kernel->HEADS / block * workgroups_for_each_head < ENOUGH_WORKGROUPS))
        block--;
    return block;
}

static uint32_t choose_threads(const pi_vk_recorder *recorder, const pi_vk_kernel *kernel) {
    const pi_vk_traits *traits = recorder->traits;
    uint32_t subgroup_bytes = kernel->BLOCK_HEADS * (kernel->HEAD_DIM + 2) * sizeof(float) + traits->subgroup * 12;
    uint32_t fitting = traits->limits.maxComputeSharedMemorySize / subgroup_bytes * traits->subgroup;
    uint32_t wanted = PI_MIN(kernel->BLOCK_HEADS == 1 ? 512 : 256, kernel->TEAM * PI_PAGE_TOKENS / 4);
    return pi_vk_threads(recorder, PI_MAX(PI_MIN(wanted, fitting), PI_MAX(traits->subgroup, PI_GROUP)));
}

void pi_vk_record_attention(pi_vk_recorder *recorder, const pi_stage *stage, uint32_t rows) {
    const pi_node *node = stage->node;
    uint32_t head_dim = (uint32_t)node->head_dim, longest = (uint32_t)recorder->shape->longest;
    pi_vk_kernel kernel = {.shader = SHADER_remember,
                           .THREADS = pi_vk_threads(recorder, 128),
                           .HEAD_DIM = head_dim,
                           .HEADS = (uint32_t)node->width / head_dim,
                           .KV_HEADS = (uint32_t)stage->inputs[1]->width / head_dim,
                           .TEAM = 4};
    while (kernel.TEAM * 8 < head_dim && kernel.TEAM < recorder->traits->subgroup) kernel.TEAM *= 2;
    struct AttentionArguments arguments = {
        .queries = pi_vk_value(recorder, stage->inputs[0]),
        .keys = pi_vk_value(recorder, stage->inputs[1]),
        .values = pi_vk_value(recorder, stage->inputs[2]),
        .result = pi_vk_value(recorder, node),
        .partials = recorder->program->partials.address,
        .rows = recorder->rows,
        .pages = recorder->pages,
        .count = rows,
        .layer_offset = recorder->model->cache_offsets[pi_node_index(recorder->model->graph, node)],
        .scale = node->scale};
    arguments.rotations = pi_vk_use_rope(recorder, stage->rope, &kernel);
    if (!recorder->shape->decoding)
        pi_vk_dispatch(recorder, kernel, &arguments, sizeof arguments,
                       (pi_vk_grid){PI_CEIL_DIV(rows * kernel.KV_HEADS * kernel.TEAM, kernel.THREADS), 1, 1});

    bool splits = longest > 512 && rows * kernel.KV_HEADS < ENOUGH_WORKGROUPS;
    uint32_t most_spans = splits ? PI_MIN(MAX_PARTIAL_ROWS / rows, 64) : 1;
    arguments.span = PI_ROUND_UP(PI_CEIL_DIV(longest, most_spans), PI_PAGE_TOKENS);
    arguments.spans = PI_CEIL_DIV(longest, arguments.span);
    pi_vk_kernel merge = {
        .shader = SHADER_merge, .THREADS = kernel.THREADS, .HEAD_DIM = head_dim, .HEADS = kernel.HEADS};
    kernel.shader = SHADER_attend;
    kernel.WRITES_CACHE = (uint32_t)recorder->shape->decoding;
    kernel.PARTIAL = arguments.spans > 1;
    kernel.BLOCK_HEADS = choose_block_heads(&kernel, rows * arguments.spans);
    kernel.THREADS = choose_threads(recorder, &kernel);
    if (kernel.PARTIAL || head_dim % PI_GROUP == 0)
        arguments.next = pi_vk_prepare_next(recorder, stage, kernel.PARTIAL ? &merge : &kernel);
    pi_vk_dispatch(recorder, kernel, &arguments, sizeof arguments,
                   (pi_vk_grid){kernel.HEADS / kernel.BLOCK_HEADS, rows, arguments.spans});
    if (kernel.PARTIAL)
        pi_vk_dispatch(recorder, merge, &arguments, sizeof arguments,
                       (pi_vk_grid){PI_CEIL_DIV((uint32_t)node->width, merge.THREADS), rows, 1});
}
