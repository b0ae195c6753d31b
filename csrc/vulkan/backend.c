/* The back-end interface over Vulkan: a step is a copy of its inputs, and the replay of a recorded command buffer. */
#include <stdlib.h>

#include "model.h"

#define FIRST_PAGE_SLOTS 64
#define SLICE_BYTES_FOR_A_CORE ((size_t)64 << 10)

typedef struct {
    pi_page base;
    pi_vk_buffer buffer;
} vk_page;

/* As shaders/cache.glsl lays it out. */
static size_t head_bytes(const pi_device *device, int head_dim) {
    return ((size_t)head_dim * sizeof(uint16_t) + sizeof(float)) * 2 * PI_PAGE_TOKENS;
}

static bool create_zeros(pi_vk_model *model, size_t size, pi_vk_buffer *buffer, pi_call *call) {
    if (!pi_vk_create_buffer(&model->gpu, size, false, buffer, call) ||
        !pi_vk_begin_commands(&model->gpu, &model->clearing, call))
        return false;
    pi_vk.CmdFillBuffer(model->clearing, buffer->handle, 0, VK_WHOLE_SIZE, 0);
    pi_vk_barrier(model->clearing, VK_PIPELINE_STAGE_TRANSFER_BIT, VK_PIPELINE_STAGE_COMPUTE_SHADER_BIT);
    return VK_TRY(call, EndCommandBuffer, model->clearing) && pi_vk_submit(&model->gpu, model->clearing, call) &&
           pi_vk_wait(&model->gpu, 0, call);
}

static bool load(pi_device *device, const pi_graph *graph, pi_call *call) {
    pi_vk_model *model = (pi_vk_model *)device;
    model->graph = graph;
    model->weights = pi_alloc((size_t)graph->tensor_count, sizeof *model->weights, call);
    model->cache_offsets = pi_alloc((size_t)graph->node_count, sizeof *model->cache_offsets, call);
    if (!model->weights || !model->cache_offsets) return false;
    pi_lay_out_pages(graph, head_bytes, device, model->cache_offsets, model->page_bytes);
    for (int kind = 0; kind < PI_PAGE_KINDS; kind++)
        if (model->page_bytes[kind] > UINT32_MAX)
            return pi_fail(call, PI_DEVICE_FAILED, "a page of the cache would pass 4 GiB");
    const pi_vk_traits *traits = &model->gpu.traits;
    size_t slice_bytes = PI_MIN(SLICE_SUMS_AT + traits->cores * SLICE_BYTES_FOR_A_CORE, traits->largest_allocation);
    if (pi_vk_may_use(traits, SHADER_matmul) && !create_zeros(model, slice_bytes, &model->slice_sums, call))
        return false;
    return pi_vk_upload_weights(model, call);
}

static void close_device(pi_device *device) {
    pi_vk_model *model = (pi_vk_model *)device;
    for (int i = 0; i < model->slab_count; i++) pi_vk_destroy_buffer(&model->gpu, &model->slabs[i]);
    pi_vk_destroy_buffer(&model->gpu, &model->slice_sums);
    pi_vk_close_gpu(&model->gpu);
    free(model->slabs);
    free(model->weights);
    free(model->cache_offsets);
    free(model);
}

static void discard(pi_device *device, pi_program *base) {
    pi_vk_gpu *gpu = &((pi_vk_model *)device)->gpu;
    pi_vk_program *program = (pi_vk_program *)base;
    for (pi_vk_recording *recording = program->recordings; recording < program->recordings + RECORDINGS; recording++) {
        for (int i = 0; i < recording->allocated; i++) pi_vk_free_commands(gpu, recording->commands[i]);
        free((void *)recording->commands);
    }
    for (int i = 0; i < PI_ARENA_COUNT; i++) pi_vk_destroy_buffer(gpu, &program->arenas[i]);
    for (int i = 0; i < OPERAND_COUNT; i++) pi_vk_destroy_buffer(gpu, &program->operands[i]);
    pi_vk_destroy_buffer(gpu, &program->partials);
    pi_vk_destroy_buffer(gpu, &program->sorted);
    pi_vk_destroy_buffer(gpu, &program->logits);
    pi_vk_destroy_buffer(gpu, &program->maxima);
    pi_vk_destroy_buffer(gpu, &program->host_maxima);
    pi_vk_destroy_buffer(gpu, &program->host_step);
    pi_vk_destroy_buffer(gpu, &program->device_step);
    if (program->timestamps && !pi_vk_forked()) pi_vk.DestroyQueryPool(gpu->handle, program->timestamps, NULL);
    free(program);
}

static bool create_buffers(pi_vk_model *model, const pi_plan *plan, pi_vk_program *program, pi_call *call) {
    pi_vk_gpu *gpu = &model->gpu;
    size_t operand_bytes[OPERAND_COUNT] = {0}, partial_floats = 0;
    for (const pi_stage *stage = plan->stages; stage < plan->stages + plan->stage_count; stage++) {
        const pi_node *node = stage->node;
        if (stage->part != model->base.part) continue;
        if (stage->op == PI_OP_ATTENTION)
            partial_floats = PI_MAX(partial_floats, (size_t)(node->width + 2 * node->width / node->head_dim));
        if (!pi_multiplies(stage->op)) continue;
        size_t *bytes = &operand_bytes[stage->aside ? OPERAND_ASIDE : 0];
        *bytes = PI_MAX(*bytes, pi_vk_operand_bytes(&gpu->traits, stage, plan->max_rows));
    }
    for (int i = 1; i < OPERAND_ASIDE; i++) operand_bytes[i] = operand_bytes[0];
    size_t sorted_bytes = ORDER_AT + (size_t)plan->max_rows * PI_MAX_CHOSEN * sizeof(uint32_t);
    if (!pi_vk_create_buffer(gpu, sorted_bytes, false, &program->sorted, call)) return false;
    for (int i = 0; i < OPERAND_COUNT; i++)
        if (!pi_vk_create_buffer(gpu, operand_bytes[i], false, &program->operands[i], call)) return false;
    for (int i = 0; i < PI_ARENA_COUNT; i++)
        if (!pi_vk_create_buffer(gpu, plan->arena_floats[i] * sizeof(float), i == PI_EXPORTED, &program->arenas[i],
                                 call))
            return false;
    return pi_vk_create_buffer(gpu, partial_floats * MAX_PARTIAL_ROWS * sizeof(float), false, &program->partials, call);
}

static pi_program *compile(pi_device *device, const pi_plan *plan, pi_call *call) {
    pi_vk_program *program = pi_alloc(1, sizeof *program, call);
    if (!program) return NULL;
    if (!create_buffers((pi_vk_model *)device, plan, program, call)) {
        discard(device, &program->base);
        return NULL;
    }
    program->base = (pi_program){plan, (float *)program->arenas[PI_EXPORTED].mapped};
    return &program->base;
}

static void destroy_page(pi_device *device, pi_page *page) {
    pi_vk_destroy_buffer(&((pi_vk_model *)device)->gpu, &((vk_page *)page)->buffer);
    free(page);
}

static pi_page *create_page(pi_device *device, int kind, pi_call *call) {
    pi_vk_model *model = (pi_vk_model *)device;
    vk_page *page = pi_alloc(1, sizeof *page, call);
    if (!page) return NULL;
    if (create_zeros(model, model->page_bytes[kind], &page->buffer, call)) return &page->base;
    destroy_page(device, &page->base);
    return NULL;
}

static pi_vk_shape shape_of(const pi_step *step) {
    pi_vk_shape shape = {.rows = step->row_count,
                         .runs = step->run_count,
                         .kept = step->kept_count,
                         .first_stage = step->first_stage,
                         .end_stage = step->end_stage,
                         .page_slots = FIRST_PAGE_SLOTS,
                         .timed = step->seconds != NULL};
    for (int i = 0; i < step->row_count; i++)
        shape.longest = PI_MAX(shape.longest, PI_ROUND_UP(step->rows[i].position + 1, PI_PAGE_TOKENS));
    while (shape.page_slots < step->page_count) shape.page_slots *= 2;
    return shape;
}

static bool can_sieve(const pi_vk_model *model, const pi_plan *plan, const pi_vk_shape *shape) {
    return shape->kept && pi_multiplies(plan->stages[shape->end_stage - 1].op) &&
           pi_vk_may_use(&model->gpu.traits, SHADER_sieve);
}

/* Recordings hold the buffer's address, so growing it voids them all. */
static bool reserve(pi_vk_gpu *gpu, pi_vk_program *program, size_t size, bool on_host, pi_vk_buffer *buffer,
                    pi_call *call) {
    if (size <= buffer->size) return true;
    for (int i = 0; i < RECORDINGS; i++) program->recordings[i].shape.rows = 0;
    pi_vk_destroy_buffer(gpu, buffer);
    return pi_vk_create_buffer(gpu, size, on_host, buffer, call);
}

static bool reserve_step_buffers(pi_vk_model *model, pi_vk_program *program, const pi_vk_shape *shape, pi_call *call) {
    pi_vk_gpu *gpu = &model->gpu;
    pi_vk_shape largest = {.rows = program->base.plan->max_rows, .page_slots = shape->page_slots};
    size_t size = pi_vk_lay_out_step(model->graph, &largest).size, width = (size_t)pi_logits_node(model->graph)->width;
    size_t column_bytes = shape->sieved ? PI_ROUND_UP((size_t)shape->kept, 8) * sizeof(float) : 0;
    size_t maxima = column_bytes * PI_CEIL_DIV(width, PI_SIEVE_BLOCK);
    return reserve(gpu, program, size, true, &program->host_step, call) &&
           reserve(gpu, program, size, false, &program->device_step, call) &&
           reserve(gpu, program, column_bytes * width, false, &program->logits, call) &&
           reserve(gpu, program, maxima, false, &program->maxima, call) &&
           reserve(gpu, program, maxima, true, &program->host_maxima, call);
}

static void write_step(const pi_graph *graph, const pi_step *step, const pi_vk_shape *shape, uint8_t *out) {
    pi_vk_step_layout layout = pi_vk_lay_out_step(graph, shape);
    memcpy(out + layout.rows, step->rows, (size_t)step->row_count * sizeof *step->rows);
    memcpy(out + layout.runs, step->runs, (size_t)step->run_count * sizeof *step->runs);
    memcpy(out + layout.kept, step->kept, (size_t)step->kept_count * sizeof *step->kept);
    memcpy(out + layout.rotations, step->rotations, (size_t)step->row_count * graph->rotation_width * sizeof(float));
    for (int i = 0; i < step->page_count; i++)
        ((Address *)(out + layout.pages))[i] = step->pages[i] ? ((vk_page *)step->pages[i])->buffer.address : 0;
}

/* Finds the shape's recording, or records it over the one that has gone unused the longest. */
static pi_vk_recording *recording_for(pi_vk_model *model, pi_vk_program *program, const pi_vk_shape *shape,
                                      pi_call *call) {
    pi_vk_recording *oldest = program->recordings;
    for (pi_vk_recording *recording = oldest; recording < program->recordings + RECORDINGS; recording++) {
        if (memcmp(&recording->shape, shape, sizeof *shape) == 0) return recording;
        if (recording->last_used < oldest->last_used) oldest = recording;
    }
    oldest->shape.rows = 0;
    if (!pi_vk_record(model, program, shape, oldest, call)) return NULL;
    oldest->shape = *shape;
    return oldest;
}

static bool create_timestamps(const pi_vk_gpu *gpu, pi_vk_program *program, pi_call *call) {
    if (!gpu->traits.limits.timestampComputeAndGraphics)
        return pi_fail(call, PI_DEVICE_FAILED, "the device has no timer");
    VkQueryPoolCreateInfo info = {.sType = VK_STRUCTURE_TYPE_QUERY_POOL_CREATE_INFO,
                                  .queryType = VK_QUERY_TYPE_TIMESTAMP,
                                  .queryCount = (uint32_t)program->base.plan->stage_count + 1};
    return program->timestamps || VK_TRY(call, CreateQueryPool, gpu->handle, &info, NULL, &program->timestamps);
}

static bool add_times(const pi_vk_gpu *gpu, const pi_vk_program *program, const pi_step *step, pi_call *call) {
    for (int s = step->first_stage; s < step->end_stage; s++) {
        uint32_t ticks[2]; /* the low bits wrap harmlessly */
        if (!VK_TRY(call, GetQueryPoolResults, gpu->handle, program->timestamps, (uint32_t)s, 2, sizeof ticks, ticks,
                    sizeof *ticks, VK_QUERY_RESULT_WAIT_BIT))
            return false;
        step->seconds[s] += 1e-9 * (ticks[1] - ticks[0]) * gpu->traits.limits.timestampPeriod;
    }
    return true;
}

static bool run(pi_device *device, pi_program *base, const pi_step *step, pi_call *call) {
    pi_vk_model *model = (pi_vk_model *)device;
    pi_vk_program *program = (pi_vk_program *)base;
    pi_vk_shape shape = shape_of(step);
    shape.sieved = step->sieved && can_sieve(model, base->plan, &shape);
    if (!pi_vk_refuse_if_forked(call) || !reserve_step_buffers(model, program, &shape, call)) return false;
    if (step->seconds && !create_timestamps(&model->gpu, program, call)) return false;
    pi_vk_recording *recording = recording_for(model, program, &shape, call);
    if (!recording) return false;
    recording->last_used = ++program->runs;
    base->block_maxima = shape.sieved ? (const float *)program->host_maxima.mapped : NULL;
    write_step(model->graph, step, &shape, program->host_step.mapped);
    for (int i = 0; i < recording->command_count && call->status == PI_OK && pi_keep_going(call, 0); i++)
        pi_vk_submit(&model->gpu, recording->commands[i], call);
    return pi_vk_wait(&model->gpu, 0, call) && call->status == PI_OK &&
           (!step->seconds || add_times(&model->gpu, program, step, call));
}

/* Records a step without running it, to learn which pipelines it lacks. */
static void rehearse(pi_vk_model *model, pi_vk_program *program, int rows, int kept, pi_call *call) {
    static const int pages[] = {1, 2, 4, 32};
    const pi_plan *plan = program->base.plan;
    if (rows == 0 || rows > plan->max_rows || kept > PI_MIN(rows, plan->max_kept_rows)) return;
    pi_vk_shape shape = {.rows = rows,
                         .runs = PI_MAX(kept, 1),
                         .kept = kept,
                         .end_stage = plan->stage_count,
                         .page_slots = FIRST_PAGE_SLOTS};
    shape.sieved = can_sieve(model, plan, &shape);
    program->recordings->shape.rows = 0;
    for (int i = 0; i < PI_COUNT(pages) && call->status == PI_OK; i++) {
        shape.longest = pages[i] * PI_PAGE_TOKENS;
        if (reserve_step_buffers(model, program, &shape, call))
            pi_vk_try_recording(model, program, &shape, program->recordings, call);
    }
}

/* The counts lie on both sides of each size at which another kernel is chosen. The middle of a prompt keeps no row. */
static bool compile_ahead(pi_device *device, pi_program *program, pi_call *call) {
    static const int counts[] = {0, 1, 2, 3, 4, 5, 8, 13, 17, 33, 64, 128, 256, 512};
    pi_vk_model *model = (pi_vk_model *)device;
    if (!pi_vk_refuse_if_forked(call)) return false;
    for (int r = 0; r < PI_COUNT(counts); r++)
        for (int k = 0; k < PI_COUNT(counts); k++)
            rehearse(model, (pi_vk_program *)program, counts[r], counts[k], call);
    return pi_vk_make_pipelines(&model->gpu, model->threads, call);
}

static const pi_backend backend = {load,        close_device, compile, discard,
                                   create_page, destroy_page, run,     .compile_ahead = compile_ahead};

pi_device *pi_vulkan_open(const pi_vulkan_options *options, pi_call *call) {
    pi_vk_model *model = pi_alloc(1, sizeof *model, call);
    if (!model) return NULL;
    model->base.backend = &backend;
    model->threads = options->threads;
    if (pi_vk_open_gpu(&model->gpu, options, call)) return &model->base;
    close_device(&model->base);
    return NULL;
}

void *pi_vulkan_save_pipelines(pi_device *device, size_t *size) {
    return device->backend == &backend ? pi_vk_save_pipelines(&((pi_vk_model *)device)->gpu, size) : NULL;
}
