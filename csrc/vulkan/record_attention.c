/* Chooses and sizes the kernels of an attention stage. */
#include "recorder.h"

#define ATTEND_ENOUGH_WORKGROUPS 128 /* to keep a large GPU busy */
#define ATTEND_MOST_HEADS 4          /* for a workgroup */
#define ATTEND_ONE_HEAD_TEAMS 32
#define ATTEND_MANY_HEADS_THREADS 128
#define ATTEND_LONGEST_UNSPLIT 256
#define ATTEND_LEAST_SPAN 128
#define ATTEND_MOST_SPANS 64
#define MANY_LEAST_ROWS 40 /* of a sequence, on average, for the matrix units to take over */
#define MANY_SUBGROUPS 8

/* Query heads of one KV head share its loads, but sharing leaves fewer workgroups, and takes registers. */
static uint32_t choose_block_heads(const pi_vk_kernel *kernel, uint32_t workgroups_for_each_head) {
    uint32_t sharing = kernel->HEADS / kernel->KV_HEADS,
             block = kernel->HEAD_DIM > 8 * kernel->TEAM ? 2 : ATTEND_MOST_HEADS;
    while (block > 1 &&
           (sharing % block || kernel->HEADS / block * workgroups_for_each_head < ATTEND_ENOUGH_WORKGROUPS))
        block--;
    return block;
}

static uint32_t choose_threads(const pi_vk_recorder *recorder, const pi_vk_kernel *kernel) {
    const pi_vk_traits *traits = recorder->traits;
    uint32_t subgroup_bytes = kernel->BLOCK_HEADS * (kernel->HEAD_DIM + 2) * sizeof(float) + traits->subgroup * 12;
    uint32_t fitting = traits->limits.maxComputeSharedMemorySize / subgroup_bytes * traits->subgroup;
    uint32_t wanted =
        PI_MIN(kernel->BLOCK_HEADS == 1 ? ATTEND_ONE_HEAD_TEAMS * kernel->TEAM : ATTEND_MANY_HEADS_THREADS,
               kernel->TEAM * ATTEND_LEAST_SPAN / kernel->DEPTH);
    return pi_vk_threads(recorder, PI_MAX(PI_MIN(wanted, fitting), traits->subgroup));
}

static void record_each_token(pi_vk_recorder *recorder, const pi_stage *stage, pi_vk_kernel kernel,
                              struct AttentionArguments *arguments) {
    uint32_t rows = arguments->count, longest = (uint32_t)recorder->shape->longest;
    if (kernel.WINDOW)
        longest = PI_MIN(longest, kernel.WINDOW + ATTEND_LEAST_SPAN); /* spans start a little before it */
    bool splits = longest > ATTEND_LONGEST_UNSPLIT && rows * kernel.KV_HEADS < ATTEND_ENOUGH_WORKGROUPS &&
                  pi_vk_may_use(recorder->traits, SHADER_merge);
    uint32_t most_spans = splits ? PI_MIN(MAX_PARTIAL_ROWS / rows, ATTEND_MOST_SPANS) : 1;
    arguments->span = PI_ROUND_UP(PI_CEIL_DIV(longest, most_spans), ATTEND_LEAST_SPAN);
    arguments->spans = PI_CEIL_DIV(longest, arguments->span);
    pi_vk_kernel merge = {
        .shader = SHADER_merge, .THREADS = kernel.THREADS, .HEAD_DIM = kernel.HEAD_DIM, .HEADS = kernel.HEADS};
    kernel.shader = SHADER_attend;
    kernel.ALONE = rows == 1;
    kernel.PARTIAL = arguments->spans > 1;
    kernel.BLOCK_HEADS = choose_block_heads(&kernel, rows * arguments->spans);
    kernel.DEPTH = PI_MAX((kernel.BLOCK_HEADS == 1 ? 2 : 4) / PI_CEIL_DIV(kernel.HEAD_DIM, 8 * kernel.TEAM) / 2 * 2, 1);
    kernel.THREADS = choose_threads(recorder, &kernel);
    if (kernel.PARTIAL || (kernel.HEAD_DIM % PI_GROUP == 0 && kernel.THREADS >= PI_GROUP))
        arguments->next = pi_vk_prepare_next(recorder, stage, kernel.PARTIAL ? &merge : &kernel);
    pi_vk_dispatch(recorder, kernel, arguments, sizeof *arguments,
                   (pi_vk_grid){kernel.HEADS / kernel.BLOCK_HEADS, rows, arguments->spans});
    if (kernel.PARTIAL)
        pi_vk_dispatch(recorder, merge, arguments, sizeof *arguments,
                       (pi_vk_grid){PI_CEIL_DIV(kernel.HEADS * kernel.HEAD_DIM, merge.THREADS), rows, 1});
}

/* Makes `kernel` the one on the matrix units, unless that doesn't suit the device or the step. */
static bool choose_many(const pi_vk_recorder *recorder, pi_vk_kernel *kernel) {
    const pi_vk_traits *traits = recorder->traits;
    uint32_t m = traits->matrix_m, n = traits->matrix_n, head_dim = kernel->HEAD_DIM;
    if (!pi_vk_may_use(traits, SHADER_attend_many) || recorder->shape->rows < MANY_LEAST_ROWS * recorder->shape->runs)
        return false;
    if (head_dim % 32 || traits->matrix_k != n || m * n > 8 * traits->subgroup || m * kernel->TEAM < traits->subgroup)
        return false;
    if (head_dim > 16 * n) return false; /* a subgroup's sums would not fit in its registers */
    for (uint32_t subgroups = MANY_SUBGROUPS; subgroups >= 4; subgroups /= 2) {
        uint32_t queries = subgroups * m, threads = subgroups * traits->subgroup, depth = subgroups * n / 2;
        uint32_t patches = traits->has_quartets ? 0 : 144 * queries;
        uint32_t bytes =
            PI_MAX(2 * depth, queries) * (2 * head_dim + 16) + patches + 4 * (m * n + queries) + 16 * depth;
        if (bytes > traits->limits.maxComputeSharedMemorySize || pi_vk_threads(recorder, threads) < threads) continue;
        kernel->shader = SHADER_attend_many;
        kernel->THREADS = threads;
        kernel->DEPTH = depth;
        pi_vk_use_matrices(recorder, kernel);
        return true;
    }
    return false;
}

static void record_many(pi_vk_recorder *recorder, pi_vk_kernel kernel, struct AttentionArguments *arguments) {
    uint32_t runs = (uint32_t)recorder->shape->runs,
             most_queries = (arguments->count - runs + 1) * kernel.HEADS / kernel.KV_HEADS;
    arguments->spans = PI_CEIL_DIV(most_queries, kernel.THREADS / recorder->traits->subgroup * kernel.MATRIX_M);
    pi_vk_dispatch(recorder, kernel, arguments, sizeof *arguments,
                   (pi_vk_grid){kernel.KV_HEADS, arguments->spans, runs});
}

void pi_vk_record_attention(pi_vk_recorder *recorder, const pi_stage *stage, uint32_t rows) {
    const pi_node *node = stage->node;
    pi_vk_kernel kernel = {.shader = SHADER_remember,
                           .THREADS = pi_vk_threads(recorder, 128),
                           .SCALE_BITS = pi_float_bits(node->scale),
                           .CAP_BITS = pi_float_bits(node->cap),
                           .GAINS = node->weight != NULL,
                           .HEAD_DIM = (uint32_t)node->head_dim,
                           .HEADS = (uint32_t)(node->width / node->head_dim),
                           .KV_HEADS = (uint32_t)pi_kv_heads(node),
                           .TEAM = 4,
                           .WINDOW = (uint32_t)node->window};
    while (kernel.TEAM * 8 < kernel.HEAD_DIM && kernel.TEAM < recorder->traits->subgroup) kernel.TEAM *= 2;
    struct AttentionArguments arguments = {.sinks = pi_vk_weight(recorder, node->weight),
                                           .result = pi_vk_value(recorder, node),
                                           .partials = recorder->program->partials.address,
                                           .rows = recorder->rows,
                                           .pages = recorder->pages,
                                           .count = rows,
                                           .layer_offset = pi_vk_layer_offset(recorder, node)};
    arguments.rotations = pi_vk_use_rope(recorder, stage->rope, &kernel);
    for (int i = 0; i < PI_MAX_INPUTS; i++) {
        const pi_node *norm = stage->head_norms[i];
        arguments.inputs[i] = pi_vk_value(recorder, stage->inputs[i]);
        if (!norm) continue;
        kernel.NORM |= 1U << i;
        kernel.EPSILON_BITS = pi_float_bits(norm->epsilon);
        if (i < PI_COUNT(arguments.gains)) arguments.gains[i] = pi_vk_weight(recorder, norm->weight);
    }

    /* A token that is alone of its sequence is the only one to need its key and value in this step. */
    bool alone = recorder->shape->runs == recorder->shape->rows, keeps = node->keeper == node;
    if (keeps && !alone)
        pi_vk_dispatch(recorder, kernel, &arguments, sizeof arguments,
                       (pi_vk_grid){PI_CEIL_DIV(rows * kernel.KV_HEADS * kernel.TEAM, kernel.THREADS), 1, 1});
    kernel.WRITES_CACHE = keeps && alone;
    if (choose_many(recorder, &kernel))
        record_many(recorder, kernel, &arguments);
    else
        record_each_token(recorder, stage, kernel, &arguments);
}
